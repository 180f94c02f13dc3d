"""A draft is a case that is being drawn. NumPy runs each new step, and may reject it."""

import math
from dataclasses import dataclass, replace
from functools import cache

import numpy as np
from hypothesis import strategies as st

from tenjit.dialect.types import DTYPES, FLOATS
from tests.fuzz import frontends, oracle
from tests.fuzz.cases import ELEMENTS, LAYOUTS, Case, Input, Step

#: Around the widths of vectors and tiles, and long enough to be cut into tasks.
SIZES = (2, 1, 3, 4, 5, 8, 9, 16, 17, 1, 2, 3, 7, 13, 32, 33, 48, 64, 67, 130, 0, 300, 1030, 20000)
TYPES = ("float32",) * 9 + ("float64", "int32", "int64") + tuple(dtype.name for dtype in DTYPES)
REALS = ("float32",) * 5 + tuple(dtype.name for dtype in FLOATS)


class Misfit(Exception):
    """What was drawn does not apply to the values at hand."""


@dataclass(frozen=True)
class Value:
    """An input or a step's result, which later steps may use."""

    name: str
    #: An *extent* for each axis: its size in each call.
    shape: tuple[tuple[int, ...], ...]
    dtype: np.dtype
    is_constant: bool

    @property
    def rank(self):
        return len(self.shape)


@cache
def _below(count):
    return st.sampled_from(range(count))


class Draft:
    """The inputs and steps so far, with their values in one scope for each call."""

    def __init__(self, draw, calls, target, frontend, weights):
        self.draw, self.target, self.frontend, self.weights = draw, target, frontend, weights
        #: The most elements in a value. Emulated threads are slow.
        self.room = 12_000 if target == "cuda" else 70_000
        self.scopes = [{} for _ in range(calls)]
        self.inputs, self.steps, self.values = [], [], []
        #: Values that must be results, so that no pass moves a scale across them.
        self.kept = ()

    # Drawing

    def pick(self, choices):
        """One of `choices`. A failing case shrinks toward the first."""
        if not choices:
            raise Misfit
        return choices[self.draw(_below(len(choices)))] if len(choices) > 1 else choices[0]

    def one_in(self, count):
        return self.pick(range(count)) == count - 1

    def shuffled(self, items):
        left = list(items)
        return tuple(left.pop(self.pick(range(len(left)))) for _ in items)

    def fixed(self, size):
        return (size,) * len(self.scopes)

    def extent(self, most=math.inf, sizes=SIZES):
        sizes = [size for size in sizes if size <= most] or [1]
        first = self.pick(sizes)
        if len(self.scopes) == 1 or self.one_in(2):
            return self.fixed(first)
        second = self.pick([1, 0, *sizes])
        # PyTorch traces again for a size of 0 or 1.
        is_retraced = self.frontend in ("export", "backend") and min(first, second) < 2
        return self.fixed(first) if is_retraced else (first, second)

    def shape(self, rank, room=None):
        room, extents = room or self.room, []
        for _ in range(rank):
            extents.append(self.extent(room))
            room //= max(*extents[-1], 1)
        return self.shuffled(extents)

    # Operands

    def input(self, shape, dtype, constant=False):
        """Add an input. It becomes a constant only if `constant` is set and its shape is fixed."""
        shapes = tuple(tuple(extent[n] for extent in shape) for n in range(len(self.scopes)))
        self._check_room(shapes)
        name, dtype = f"x{len(self.inputs)}", np.dtype(dtype)
        twins = [x for x in self.inputs if (x.shapes, x.dtype) == (shapes, dtype.name)]
        twins = [x for x in twins if x.layout in LAYOUTS]
        if constant and len(set(shapes)) == 1:
            layout, family = "constant", "n"
        elif twins and self.one_in(4):
            layout, family = twins[0].name, twins[0].family
        else:
            layout, family = self.pick(["rows"] * 16 + list(LAYOUTS)), self.pick("nnnnm")
        elements = self.pick([*ELEMENTS[:1] * 3, *ELEMENTS[:3], *ELEMENTS])
        self.inputs.append(Input(name, shapes, dtype.name, elements, layout, family))
        for call, scope in enumerate(self.scopes):
            oracle.add_input(self.inputs[-1], call, scope)
        return self._remember(name, layout == "constant")

    def value(self, fits=lambda x: True):
        """An earlier value that `fits`: most often the latest, so that programs are deep."""
        fitting = [x for x in reversed(self.values) if fits(x)]
        return self.pick(fitting) if self.one_in(4) else self.pick(fitting[:1])

    def array(self, least=1):
        return self.value(lambda x: x.rank >= least)

    def real(self, least=0):
        x = self.array(least)
        return x if x.dtype in FLOATS else self.cast(x, self.pick(REALS))

    def shaped(self, shape, dtype, constant=False):
        """An earlier value that has as many elements, or else a new input."""

        def sizes(shape):
            return [math.prod(n[call] for n in shape) for call in range(len(self.scopes))]

        earlier = [x for x in self.values if sizes(x.shape) == sizes(shape)]
        earlier = [x for x in earlier if x.shape == shape or sorted(x.shape) == sorted(shape)]
        if constant or not earlier or self.one_in(3):
            return self.input(shape, dtype, constant)
        x = self.pick(earlier)
        if x.shape != shape:
            left = list(range(x.rank))
            order = [left.pop([x.shape[n] for n in left].index(extent)) for extent in shape]
            x = self.step(f"a.transpose({order})", "viewed", x)
        return self.cast(x, dtype)

    def beside(self, x, dtype=None):
        """A value that broadcasts against `x`."""
        shape = x.shape
        if self.one_in(2):
            shape = tuple(self.fixed(1) if self.one_in(3) else n for n in shape)
            shape = shape[self.pick(range(x.rank + 1)) :]
        return self.shaped(shape, x.dtype if dtype is None else dtype, self.one_in(5))

    def cast(self, x, dtype):
        name = np.dtype(dtype).name
        spelt = name if name == "bfloat16" else f"np.{name}"
        return x if x.dtype.name == name else self.step(f"a.astype({spelt})", "cast", x)

    # Steps

    def step(self, text, rule, *operands):
        constant = all(x.is_constant for x in operands if isinstance(x, Value))
        constant |= rule in ("sized", "box_muller")
        return self.add(Step(self.new_name(), text, _names(operands), rule), constant)

    def as_single_op(self, text, *operands):
        """Have ONNX and PyTorch compute the last step by the single op `text` of these operands."""
        # NumPy widens a bfloat16 that meets a Python float.
        is_widened = operands[0].dtype in FLOATS and operands[0].dtype != self.values[-1].dtype
        if self.frontend != "numpy" and not is_widened and not self.one_in(3):
            last = self.steps[-1]
            step = replace(last, single_op=text, operands=last.operands + _names(operands))
            try:
                frontends.require_expressible(self.frontend, step, self.scopes[0])
            except ValueError:
                return
            self.steps[-1] = step

    def update(self, text, rule, x, *operands):
        arrays = (part for scope in self.scopes for part in scope[x.name])
        if not all(isinstance(a, np.ndarray) and a.flags.writeable for a in arrays):
            raise Misfit
        self.add(Step("", text, _names([x, *operands]), rule))
        self.values.append(self.values.pop(self.values.index(x)))

    def new_name(self):
        return f"v{len(self.scopes[0])}"

    def add(self, step, constant=False):
        try:
            results = [oracle.evaluate(step, scope) for scope in self.scopes]
            for scope in self.scopes:
                frontends.require_expressible(self.frontend, step, scope)
        except (ArithmeticError, IndexError, TypeError, ValueError):
            raise Misfit from None
        self._check_room([result.value.shape for result in results])
        if results[0].value.dtype not in DTYPES or results[0].value.ndim > 5:
            raise Misfit
        for scope, result in zip(self.scopes, results):
            oracle.record(step, result, scope)
        self.steps.append(step)
        return step.name and self._remember(step.name, constant)

    def _check_room(self, shapes):
        if any(math.prod(max(n, 1) for n in shape) > 2 * self.room for shape in shapes):
            raise Misfit

    def _remember(self, name, constant):
        arrays = [scope[name].value for scope in self.scopes]
        self.values.append(
            Value(name, tuple(zip(*(x.shape for x in arrays))), arrays[0].dtype, constant)
        )
        return self.values[-1]

    def attempt(self, move):
        """Make `move`, or leave no trace of it. An update comes last in a move, if at all."""
        before = list(self.inputs), list(self.steps), list(self.values), self.kept
        scopes = [dict(scope) for scope in self.scopes]
        try:
            move(self)
        except Misfit:
            (self.inputs, self.steps, self.values, self.kept), self.scopes = before, scopes
            return False
        return True

    def finish(self):
        """The case. Its results are the values that no step reads, and at times one more."""
        read = {x for step in self.steps for x in step.operands}
        outputs = [step.name for step in self.steps if step.name and step.name not in read]
        updated = [step.operands[0] for step in self.steps if not step.name]
        outputs += dict.fromkeys([*updated, *(name for name in self.kept if name not in outputs)])
        if not outputs or self.one_in(3):
            outputs.append(self.pick(self.values).name)
        settings = self.target, self.frontend, self.weights
        case = Case(tuple(self.inputs), tuple(self.steps), tuple(outputs), *settings)
        return case if frontends.means_the_same(case) else replace(case, steps=())


def _names(operands):
    return tuple(x.name if isinstance(x, Value) else x for x in operands)
