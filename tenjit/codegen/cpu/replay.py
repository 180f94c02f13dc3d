"""The code behind `runtime/cpu.py`. Python's objects are addresses here."""

from contextlib import ExitStack

from tenjit.codegen import builder as b
from tenjit.codegen.builder import Pointer, Value
from tenjit.codegen.sizes import count_small_call
from tenjit.dialect.types import INT32, INT64
from tenjit.runtime.artifact import Frame
from tenjit.runtime.cpu import REPLAY_API, REPLAY_SYMBOL, Recipe
from tenjit.runtime.memory import PATIENCE, PEAK, SMALL_CALLS, ArrayField

_PY_EQ = 2
_CONTIGUOUS_AND_ALIGNED = 0x101


def define_replay(program: b.Program) -> None:
    program.define(REPLAY_SYMBOL, [None, None], lambda *x: _Replay(*x).result, exported=True)


def _field(array: Value, field: ArrayField) -> Value:
    narrow = field in (ArrayField.RANK, ArrayField.FLAGS)
    return Pointer.at(array + int(field), INT32 if narrow else INT64)[0].astype(INT64)


def _shape(array: Value) -> Pointer:
    return Pointer.at(_field(array, ArrayField.SHAPE), INT64)


class _Replay:
    """Each step stands inside the conditions of those before it."""

    def __init__(self, words: Value, given: Value) -> None:
        self.recipe = recipe = Pointer.at(_field(words, ArrayField.DATA), INT64)
        result = b.Alloca(b.number(0))
        with ExitStack() as self.nest:
            inputs = self.hold(self.python("PySequence_Tuple", given))
            self.provided(self.python("PyTuple_Size", inputs).eq(recipe[Recipe.INPUT_COUNT]))
            template, size = recipe + recipe[Recipe.FRAME_AT], recipe[Recipe.FRAME_WORDS]
            copy = self.hold(self.python("PyByteArray_FromStringAndSize", template, size * 8))
            frame = Pointer.at(self.python("PyByteArray_AsString", copy), INT64)
            output_addresses = frame + (size - recipe[Recipe.OUTPUT_COUNT])
            self.check(inputs, output_addresses + -recipe[Recipe.INPUT_COUNT])
            usage = Pointer.at(recipe[Recipe.USAGE], INT64)
            self.provided(usage[SMALL_CALLS] < PATIENCE)  # Python frees the memory.
            room = self.borrow_arena(frame)
            outputs = self.new_outputs(inputs, output_addresses)
            thread = self.python("PyEval_SaveThread")
            status = b.call_pointer(Pointer.at(recipe[Recipe.RUN], b.BYTE), frame)
            self.python("PyEval_RestoreThread", thread)
            made = recipe[Recipe.OUTPUT_BYTES]
            usage[PEAK] = peak = b.larger(usage[PEAK], room + made)
            count_small_call(usage + SMALL_CALLS, peak, frame[Frame.ARENA_BYTES] + made)
            result.value = b.select(status.eq(0), outputs, copy)
            self.python("Py_IncRef", result.value)
        with b.when(result.value.eq(0)), b.when(self.python("PyErr_Occurred").eq(0)):
            result.value = recipe[Recipe.NONE]
            self.python("Py_IncRef", result.value)
        self.result = result.value

    def python(self, name: str, *arguments: b.Argument) -> Value:
        function = Pointer.at(self.recipe[Recipe.API], INT64)[REPLAY_API.index(name)]
        return b.call_pointer(Pointer.at(function, b.BYTE), *arguments)

    def provided(self, condition: Value) -> None:
        self.nest.enter_context(b.when(condition))

    def hold(self, reference: Value) -> Value:
        """Go on unless a new reference is null, and drop it at the end."""
        self.provided(reference.ne(0))
        self.nest.callback(self.python, "Py_DecRef", reference)
        return reference

    def check(self, inputs: Value, addresses: Pointer) -> None:
        recipe, fits = self.recipe, b.Alloca(inputs.ne(0))
        count = b.variable(recipe[Recipe.INPUT_COUNT])
        with b.loop(0, count, [recipe + Recipe.INPUTS]) as turn:
            (wanted,) = turn.carry
            dtype, rank, sizes = wanted[0], wanted[1], wanted + 2
            array = self.python("PyTuple_GetItem", inputs, turn.index)
            fits.value &= _field(array, ArrayField.TYPE).eq(recipe[Recipe.NDARRAY])
            with b.when(fits.value):
                given = _field(array, ArrayField.DTYPE)
                equal = self.python("PyObject_RichCompareBool", given, dtype, _PY_EQ)
                lacking = ~_field(array, ArrayField.FLAGS) & _CONTIGUOUS_AND_ALIGNED
                fits.value = equal.astype(INT32).eq(1) & lacking.eq(0)
                fits.value &= _field(array, ArrayField.RANK).eq(rank)
                with b.when(fits.value), b.loop(0, b.variable(rank)) as axis:
                    fits.value &= _shape(array)[axis.index].eq(sizes[axis.index])
                addresses[turn.index] = _field(array, ArrayField.DATA)
            turn.carry = [sizes + rank]
        self.provided(fits.value)

    def borrow_arena(self, frame: Pointer) -> Value:
        self.provided(self.python("PyList_Size", self.recipe[Recipe.ARENAS]) > 0)
        arena = self.hold(self.python("PyObject_CallObject", self.recipe[Recipe.TAKE_ARENA], 0))
        self.nest.callback(self.python, "PyList_Append", self.recipe[Recipe.ARENAS], arena)
        block = self.python("PyTuple_GetItem", arena, 0)
        self.provided(_shape(block)[0] >= frame[Frame.ARENA_BYTES])
        frame[Frame.ARENA], frame[Frame.ARENA_BYTES] = (
            _field(block, ArrayField.DATA),
            _shape(block)[0],
        )
        return frame[Frame.ARENA_BYTES]

    def new_outputs(self, inputs: Value, addresses: Pointer) -> Value:
        recipe, count = self.recipe, self.recipe[Recipe.OUTPUT_COUNT]
        outputs = self.hold(self.python("PyList_New", count))
        last = b.Alloca(outputs)
        with b.loop(0, b.variable(count)) as turn, b.when(last.value.ne(0)):
            maker = (recipe + recipe[Recipe.OUTPUTS_AT])[turn.index]
            with b.when(maker < 0):
                last.value = self.python("PyTuple_GetItem", inputs, ~maker)
                self.python("Py_IncRef", last.value)
            with b.when(maker >= 0):
                last.value = self.python("PyObject_CallObject", maker, 0)
            with b.when(last.value.ne(0)):
                addresses[turn.index] = _field(last.value, ArrayField.DATA)
                self.python("PyList_SetItem", outputs, turn.index, last.value)
        self.provided(last.value.ne(0))
        return outputs
