"""A case: a NumPy function, the arrays that it is called with, and what it is compiled for.

It is plain data, so its `repr` is the file that a failure is saved as.
"""

import dataclasses
import hashlib
import itertools
import re
from dataclasses import dataclass

import ml_dtypes
import numpy as np

from tenjit.dialect.types import FLOATS

#: What the operands of a step are called in its text.
LETTERS = "abcde"
_OPERAND = re.compile(rf"(?<![\w.'])[{LETTERS}](?![\w'])")


class _Terse:
    """A dataclass whose `repr` leaves out the fields that have their defaults."""

    def __repr__(self):
        given = (f for f in dataclasses.fields(self) if getattr(self, f.name) != f.default)
        fields = ", ".join(f"{f.name}={getattr(self, f.name)!r}" for f in given)
        return f"{type(self).__name__}({fields})"


@dataclass(frozen=True, repr=False)
class Input(_Terse):
    """An argument or a constant. Its elements follow from its name and shape."""

    name: str
    #: A shape for each call. An axis that differs between them is symbolic.
    shapes: tuple[tuple[int, ...], ...]
    dtype: str
    elements: str = "whole"
    #: One of `LAYOUTS`, "constant", or the name of an earlier input that is passed again.
    layout: str = "rows"
    #: Symbolic axes of equal sizes share a symbol if their inputs have the same family.
    family: str = "n"

    @property
    def symbols(self):
        sizes = enumerate(zip(*self.shapes))
        return {axis: self.family + "_".join(map(str, n)) for axis, n in sizes if len(set(n)) > 1}

    def array(self, call, earlier):
        if self.layout in earlier:
            return earlier[self.layout]
        shape, dtype = self.shapes[call], np.dtype(self.dtype)
        rng = np.random.default_rng([int(self.name[1:].partition("_")[0]), *shape])
        array = np.asarray(_elements(rng, self.elements, shape, dtype)).astype(dtype)
        return LAYOUTS[self.layout](array) if shape and self.layout in LAYOUTS else array


LAYOUTS = {
    "rows": lambda x: x,
    "columns": np.asfortranarray,
    "reversed": lambda x: x[::-1].copy()[::-1],
    "stepped": lambda x: np.repeat(x, 2, -1)[..., ::2],
}
ELEMENTS = ("whole", "spread", "special", "extreme", "outliers")


def _elements(rng, kind, shape, dtype):
    """Elements of one of the `ELEMENTS`. Whole ones keep sums exact, which shows any wrong term."""
    if dtype.kind == "b":
        return rng.random(shape) < {"special": 0.05, "extreme": 0.95}.get(kind, 0.5)
    if kind == "spread":
        return rng.standard_normal(shape) if dtype in FLOATS else rng.integers(-999, 999, shape)
    if kind == "outliers" and dtype in FLOATS:
        fills = [1e4, -1e7, 1e20, np.nan] if dtype != np.float16 else [1e4, np.nan]
        rare = rng.random(shape) < 2 / max(np.prod(shape), 8)
        return np.where(rare, rng.choice(fills, shape), np.maximum(rng.standard_normal(shape), 0))
    whole = np.asarray(rng.integers(0 if dtype.kind == "u" else -4, 5, shape)).astype(dtype)
    if kind == "whole":
        return whole
    if dtype not in FLOATS:
        info = np.iinfo(dtype)
        odd = [info.min, info.max, info.max // 2 + 1, info.bits - 1, info.bits]
    elif kind == "special":
        odd = [np.nan, np.inf, -np.inf, -0.0, 0.5, -2.5]
    else:
        info = ml_dtypes.finfo(dtype)
        odd = [info.max, info.min, info.smallest_subnormal, -info.smallest_normal, 1 / info.eps]
    # Few enough that most rows of a reduction have none.
    share = min(0.3, 2 / np.sqrt(max(whole.size, 1)))
    return np.where(rng.random(shape) < share, rng.choice(np.array(odd, dtype), shape), whole)


@dataclass(frozen=True, repr=False)
class Step(_Terse):
    """`name = text`, where `a`, `b` and `c` stand for the operands: names or Python numbers.

    Without a name, `text` is a statement that updates `a`.
    """

    name: str
    text: str
    operands: tuple[str | float, ...]
    #: The function of `bounds.py` that says how far the result may be from NumPy's.
    rule: str
    #: One op of ONNX and PyTorch, such as a softmax, that gives the same result from its operands.
    single_op: str = ""

    @property
    def used(self):
        """The operands, less those at the end that only `single_op` reads."""
        if not self.single_op:
            return self.operands
        return self.operands[: 1 + LETTERS.index(max(re.findall(_OPERAND, self.text)))]

    def lines(self):
        def spelt(match):
            operand = self.operands[LETTERS.index(match[0])]
            return operand if isinstance(operand, str) else f"({operand!r})"

        text = re.sub(_OPERAND, spelt, self.text)
        return [f"{self.name} = {text}" if self.name else text]


@dataclass(frozen=True, repr=False)
class Block(_Terse):
    """`steps` are run `count` times, each time with their last result in place of `carry`.

    That is a branch if `count` names a bool, and otherwise a loop.
    """

    name: str
    count: str | int
    carry: str
    steps: tuple["Step | Block", ...]

    @property
    def parameters(self):
        inner = {step.name for step in self.steps}
        read = (x for step in self.steps for x in step.operands if isinstance(x, str))
        return list(dict.fromkeys([self.carry, *(name for name in read if name not in inner)]))

    @property
    def operands(self):
        return self.count, *self.parameters

    def lines(self):
        given = ", ".join(self.parameters)
        body = _function(f"for_{self.name}({given})", self.steps, self.steps[-1].name)
        return [*body, f"{self.name} = repeated({self.count}, for_{self.name}, {given})"]


def _function(head, steps, results):
    body = [*(line for step in steps for line in step.lines()), f"return {results}"]
    return [f"def {head}:", *(f"    {line}" for line in body)]


@dataclass(frozen=True, repr=False)
class Case(_Terse):
    """A program with its inputs, and the settings that it is compiled with."""

    inputs: tuple[Input, ...]
    steps: tuple[Step | Block, ...]
    outputs: tuple[str, ...]
    #: "host", "cuda", or one of the harness's `CPUS`.
    target: str = "host"
    #: One of `IMPORTERS` in `frontends.py`.
    frontend: str = "numpy"
    #: The compiler's option.
    weights: str | None = None

    @staticmethod
    def of(inputs, *steps, **settings):
        """A case from inputs `(shape, dtype, ...)` and steps `(text, rule, *operands)`, which are
        named `x0`, `x1`, ... and `v0`, `v1`, .... The last step is the result."""
        given = (Input(f"x{n}", (shape,), *rest) for n, (shape, *rest) in enumerate(inputs))
        made = [Step(f"v{n}", text, tuple(xs), rule) for n, (text, rule, *xs) in enumerate(steps)]
        return Case(tuple(given), tuple(made), (made[-1].name,), **settings)

    @staticmethod
    def joined(cases):
        """One case that does the work of all `cases`, which have equal settings and calls."""
        if len(cases) == 1:
            return cases[0]
        texts = (re.sub(r"'([xv]\d+)'", rf"'\1_{n}'", repr(case)) for n, case in enumerate(cases))
        places = itertools.count(1)
        texts = (re.sub(r"Place\(\d+", lambda _: f"Place({next(places)}", text) for text in texts)
        parts = [(case.inputs, case.steps, case.outputs) for case in map(Case.read, texts)]
        return Case(*(sum(each, ()) for each in zip(*parts)), **cases[0].settings)

    @property
    def settings(self):
        return {"target": self.target, "frontend": self.frontend, "weights": self.weights}

    @property
    def calls(self):
        return range(len(self.inputs[0].shapes))

    @property
    def arguments(self):
        return [x for x in self.inputs if x.layout != "constant"]

    @property
    def source(self):
        constants = [x.name for x in self.inputs if x.layout == "constant"]
        steps = [Step(name, f"baked({name.upper()})", (), "") for name in constants]
        head = f"program({', '.join(x.name for x in self.arguments)})"
        return "\n".join(_function(head, [*steps, *self.steps], f"[{', '.join(self.outputs)}]"))

    @property
    def digest(self):
        """A hash that is equal for cases that differ only in their elements, strides or target."""
        types = [(x.shapes, x.dtype) for x in self.inputs], self.frontend, self.weights
        return hashlib.sha256(f"{self.source}{types}".encode()).hexdigest()[:16]

    def arrays(self, call):
        found = {}
        for x in self.inputs:
            found[x.name] = x.array(call, found)
        return found

    def __str__(self):
        """The text of a `.case` file, which `read` parses."""
        comment = "".join(f"# {line}\n" for line in self.source.splitlines())
        lists = {"inputs": self.inputs, "steps": self.steps}
        fields = (
            f"{k}=(\n{''.join(f'        {x},{chr(10)}' for x in v)}    )" for k, v in lists.items()
        )
        rest = [
            *fields,
            f"outputs={self.outputs}",
            *(f"{k}={v!r}" for k, v in self.settings.items()),
        ]
        return comment + "Case(\n" + "".join(f"    {field},\n" for field in rest) + ")\n"

    @staticmethod
    def read(text):
        kinds = {kind.__name__: kind for kind in (Case, Input, Step, Block)}
        return eval(text, kinds | {"inf": np.inf})
