"""The host program for a CPU, in which a launch hands a kernel's tasks to the thread pool.

At the end of the file is `replay`, the native fast path by which Python makes a repeated call.
"""

from collections.abc import Callable, Hashable, Iterable, Sequence
from contextlib import ExitStack, nullcontext
from functools import cache, cached_property

from tenjit.codegen import builder as b
from tenjit.codegen import native
from tenjit.codegen.builder import Pointer, Value
from tenjit.codegen.cpu import SCHEDULES
from tenjit.codegen.cpu import kernel as abi
from tenjit.codegen.cpu.inline import INLINE_ANCHORS, InlineKernel, Report
from tenjit.codegen.cpu.kernel import CpuKernel
from tenjit.codegen.cpu.scatter import undo_log
from tenjit.codegen.host import MANY_LAUNCHES, Address, Host, KernelCall, Memory, has_work
from tenjit.codegen.host.renaming import Form, form_of
from tenjit.codegen.host.run import RunBuilder
from tenjit.codegen.host.signals import is_interrupted, nanoseconds, poll
from tenjit.codegen.host.thread_pool import PoolBuilder
from tenjit.codegen.sizes import (
    PARALLEL_WORK,
    buffer_bytes,
    bytes_moved,
    cost_of,
    count_small_call,
    flops_of,
)
from tenjit.dialect import Graph, dims
from tenjit.dialect.dims import Dim, Symbol
from tenjit.dialect.groups import NO_SLOT, Group
from tenjit.dialect.slots import has_loops
from tenjit.dialect.types import INT32, INT64
from tenjit.runtime.artifact import RUN_SYMBOL, Artifact, Frame
from tenjit.runtime.cpu import REPLAY_API, REPLAY_SYMBOL, Recipe
from tenjit.runtime.memory import PATIENCE, PEAK, SMALL_CALLS, ArrayField
from tenjit.target import Target, baseline

_CLOCK_MONOTONIC = 1


class CpuHost(Host[CpuKernel]):
    schedules = SCHEDULES
    schedule_undo_log = staticmethod(undo_log)
    shares_memory = True

    def __init__(self, graph: Graph, target: Target, objects: native.Objects | None = None) -> None:
        """`objects` gets the modules of a large program while the rest is still being built."""
        self.target, self._objects = target, objects
        self._by_form: dict[Hashable, CpuKernel] = {}
        super().__init__(graph, b.Program(objects.add if objects else None))
        self.program.define(RUN_SYMBOL, [INT64], self._run, exported=True)

    def compile(self, imported: str = "") -> Artifact:
        """Compile the program, in place. `imported` is the IR before the passes, for display."""
        target = self.target
        with self._objects or native.Objects(target) as objects:
            objects.add(self.program.module)
            fused, runtime = str(self.graph), _runtime_code(baseline(target))
            code = objects.wait()
        llvm_ir = "".join(objects.llvm_ir)
        stages: dict[str, Callable[[], str]] = {
            "imported": lambda: imported,
            "fused": lambda: fused,
            "lowered": native.Bytecode(tuple(objects.lowered)),
            "llvm": lambda: llvm_ir,
            "asm": lambda: native.to_assembly(llvm_ir, target),
        }
        return self.artifact("cpu", target, code, runtime, stages)

    @property
    def extensions(self) -> frozenset[str]:
        return frozenset().union(*(kernel.extensions for kernel in self.work))

    def _new_kernel(self, name: str, group: Group) -> CpuKernel:
        kernel = CpuKernel(name, group, self.program, self.target, self.symbols, self.weights.size)
        if form := self._form(group):
            kernel.size_arguments = form.symbols
        return kernel

    def _schedule(self, group: Group, number: int, is_launched: bool) -> CpuKernel:
        if not (is_launched and (form := self._form(group))):
            return super()._schedule(group, number, is_launched)
        if first := self._by_form.get(form.key):
            kernel = first.renamed(group, form.symbols)
            self.work[kernel] = flops_of(group.members), bytes_moved(group)
        else:
            kernel = self._by_form[form.key] = super()._schedule(group, number, is_launched)
        return kernel

    def _form(self, group: Group) -> Form | None:
        return form_of(group, self._renamable) if len(self._renamable) > 1 else None

    @cached_property
    def _renamable(self) -> dict[str, Symbol]:
        """The symbols of data-dependent sizes. Those of the inputs are the same in all layers."""
        others = {*self.graph.symbols, *self.seeds}
        return {symbol.name: symbol for symbol in self.symbols if symbol not in others}

    def _run(self, frame: Pointer) -> Value:
        if len(self.launches) >= MANY_LAUNCHES and not has_loops(self.graph):
            b.mark_unoptimized()
        builder = RunBuilder(self, frame)
        builder.run()
        status = frame[Frame.FAULT]
        if self.logs:
            with b.when(status.ne(0)):
                frame[Frame.FAULT] = 0
                builder.undo()
                frame[Frame.FAULT] = status
        return status

    def _scratch(self, launches: Sequence[KernelCall[CpuKernel]]) -> tuple[Value, Value]:
        """The bytes of scratch that threads share, which come first, and those of each thread."""
        shared = buffer_bytes(launch.kernel.shared_scratch for launch in launches)
        return shared, buffer_bytes(launch.kernel.own_scratch for launch in launches)

    def scratch_bytes(self, frame: Pointer, launches: Sequence[KernelCall[CpuKernel]]) -> Value:
        shared, own = self._scratch(launches)
        return shared + own * frame[Frame.THREADS]

    def has_scratch(self, kernel: CpuKernel) -> bool:
        return kernel.shared_scratch != 0 or kernel.own_scratch != 0

    def _runs_inline(self, group: Group) -> Dim:
        """Work that is too little for the threads is inline. Where the sizes leave that open, only
        a kernel of one loop is emitted in both forms: a launch costs any other little."""
        if group.anchor and not isinstance(group.anchor.op, INLINE_ANCHORS):
            return 0
        work = cost_of(flops_of(group.members), bytes_moved(group))
        if group.anchor and self.slot_of.get(group.updated) == group.slots[0] != NO_SLOT:  # type: ignore[arg-type]
            work = cost_of(0, 3 * group.anchor.operands[2].type.nbytes)
        elif sum(size != 1 for size in group.domain) > 1:
            return int(dims.is_nonnegative(PARALLEL_WORK - 1 - work))
        return dims.is_negative(work - PARALLEL_WORK)

    def inline(
        self, frame: Pointer, launch: KernelCall[CpuKernel], memory: Memory, report: Report
    ) -> None:
        group, (schedule, anchors) = launch.group, self._schedule_for(launch.group)
        if (any_work := has_work(group)) != 0:
            with nullcontext() if any_work == 1 else b.when(b.number(any_work).ne(0)):
                buffers = memory.pointers([*group.inputs, *group.results])
                schedule(InlineKernel(launch.kernel, group, buffers, report), *anchors)

    def launch(
        self,
        frame: Pointer,
        launches: Sequence[KernelCall[CpuKernel]],
        to_emit: Iterable[KernelCall[CpuKernel]],
        address: Address,
        scratch: Value,
    ) -> None:
        shared, own = self._scratch(launches)
        most = max(
            len([*x.group.inputs, *x.group.results, *x.kernel.size_arguments]) for x in launches
        )
        arguments = b.stack_array(INT64, abi.BUFFERS + most)
        arguments[abi.FRAME], arguments[abi.SCRATCH_STRIDE] = frame.address, own
        arguments[abi.SHARED_SCRATCH], arguments[abi.OWN_SCRATCH] = scratch, scratch + shared
        for launch in to_emit:
            buffers = [*launch.group.inputs, *launch.group.results]
            for word, tensor in enumerate(buffers, abi.BUFFERS):
                arguments[word] = address(tensor)
            for word, size in enumerate(launch.kernel.size_arguments, abi.BUFFERS + len(buffers)):
                arguments[word] = size
            if launch.first_check is not None:
                arguments[abi.FIRST_CHECK] = launch.first_check
            for number, phase in enumerate(launch.kernel.phases):
                count = launch.tasks(number, phase.count, address)
                self.start(arguments, phase.function, count, self.cost(launch.kernel))

    def start(self, arguments: Pointer, task: b.Function, count: Value, work: Dim) -> None:
        start = self.program.shared("launch", [INT64, b.BYTE, None, None], self._start)
        start(arguments, task.pointer, count, work)

    def _start(self, arguments: Pointer, task: Pointer, count: Value, work: Value) -> None:
        """The body of `launch`: run `count` tasks, on the pool if their `work` is worth it."""
        frame, is_long = Pointer.at(arguments[abi.FRAME], INT64), work >= PARALLEL_WORK
        # Polling would add a quarter to the time that a tiny model takes to compile.
        if not all(dims.is_nonnegative(PARALLEL_WORK - self.cost(x)) for x in self.work):
            polling = self.program.define("polling", [INT64, None, None], self._polling).pointer
            arguments[abi.TASK] = task.address
            task = Pointer.at(b.select(is_long, polling.address, task.address), b.BYTE)
        count = b.select(is_interrupted(frame), 0, count)
        threads = b.smaller(frame[Frame.THREADS], count)
        parallel = (threads > 1) & is_long
        with b.when(parallel):
            pool = Pointer.at(frame[Frame.POOL], INT64)
            b.call_pointer(Pointer.at(pool[0], b.BYTE), pool, task, arguments, count, threads)
        with b.when(~parallel), b.loop(0, b.variable(count)) as iteration:
            b.call_pointer(task, arguments, iteration.index, 0)

    def _polling(self, arguments: Pointer, number: Value, thread: Value) -> None:
        """Wraps each task of a long launch, so that the calling thread polls for signals first."""
        frame = Pointer.at(arguments[abi.FRAME], INT64)
        with b.when(thread.eq(0)):
            poll(self.program, frame)
        with b.when(~is_interrupted(frame)):
            b.call_pointer(Pointer.at(arguments[abi.TASK], b.BYTE), arguments, number, thread)

    def is_launching(self, frame: Pointer) -> Value:
        return ~is_interrupted(frame)

    def read(self, frame: Pointer, destination: Pointer, source: Value, size: int) -> None:
        self.program.libc("memcpy", destination, source, size, returns=INT64)

    def tick(self, frame: Pointer, clock: Pointer) -> None:
        clock[0] = nanoseconds(self.program, _CLOCK_MONOTONIC)


@cache
def _runtime_code(target: Target) -> bytes:
    """The object code that is the same for every model."""
    program = PoolBuilder(target).program
    program.define(REPLAY_SYMBOL, [None, None], lambda *x: _Replay(*x).result, exported=True)
    return native.to_object(native.to_llvm_ir(program), target)


# The fast path for repeated calls

_PY_EQ = 2
_CONTIGUOUS_AND_ALIGNED = 0x101


def _field(array: Value, field: ArrayField) -> Value:
    """Load a field of a NumPy array's C struct."""
    narrow = field in (ArrayField.RANK, ArrayField.FLAGS)
    return Pointer.at(array + int(field), INT32 if narrow else INT64)[0].astype(INT64)


def _shape(array: Value) -> Pointer:
    return Pointer.at(_field(array, ArrayField.SHAPE), INT64)


class _Replay:
    """Emits `replay(recipe, inputs)`, which `runtime/cpu.py` describes, with Python's C API.

    A Python object is an int64 address here. Each step is emitted inside the conditions of the
    steps before it, so a failure skips the rest, and `open_blocks` emits the clean-up on the way
    out.
    """

    def __init__(self, words: Value, given: Value) -> None:
        self.recipe = recipe = Pointer.at(_field(words, ArrayField.DATA), INT64)
        result = b.Alloca(b.number(0))
        with ExitStack() as self.open_blocks:
            inputs = self.owned(self.python("PySequence_Tuple", given))
            self.require(self.python("PyTuple_Size", inputs).eq(recipe[Recipe.INPUT_COUNT]))
            template, size = recipe + recipe[Recipe.FRAME_AT], recipe[Recipe.FRAME_WORDS]
            copy = self.owned(self.python("PyByteArray_FromStringAndSize", template, size * 8))
            frame = Pointer.at(self.python("PyByteArray_AsString", copy), INT64)
            output_addresses = frame + (size - recipe[Recipe.OUTPUT_COUNT])
            self.check_inputs(inputs, output_addresses + -recipe[Recipe.INPUT_COUNT])
            usage = Pointer.at(recipe[Recipe.USAGE], INT64)
            self.require(usage[SMALL_CALLS] < PATIENCE)  # Python frees the memory.
            arena_bytes = self.borrow_arena(frame)
            outputs = self.new_outputs(inputs, output_addresses)
            thread = self.python("PyEval_SaveThread")
            status = b.call_pointer(Pointer.at(recipe[Recipe.RUN], b.BYTE), frame)
            self.python("PyEval_RestoreThread", thread)
            output_bytes = recipe[Recipe.OUTPUT_BYTES]
            usage[PEAK] = peak = b.larger(usage[PEAK], arena_bytes + output_bytes)
            count_small_call(usage + SMALL_CALLS, peak, frame[Frame.ARENA_BYTES] + output_bytes)
            result.value = b.select(status.eq(0), outputs, copy)
            self.python("Py_IncRef", result.value)
        with b.when(result.value.eq(0)), b.when(self.python("PyErr_Occurred").eq(0)):
            result.value = recipe[Recipe.NONE]
            self.python("Py_IncRef", result.value)
        self.result = result.value

    def python(self, name: str, *arguments: b.Argument) -> Value:
        function = Pointer.at(self.recipe[Recipe.API], INT64)[REPLAY_API.index(name)]
        return b.call_pointer(Pointer.at(function, b.BYTE), *arguments)

    def require(self, condition: Value) -> None:
        """Emit all that follows inside a branch on `condition`."""
        self.open_blocks.enter_context(b.when(condition))

    def owned(self, reference: Value) -> Value:
        """Require that a new reference is not null, and drop it at the end."""
        self.require(reference.ne(0))
        self.open_blocks.callback(self.python, "Py_DecRef", reference)
        return reference

    def check_inputs(self, inputs: Value, addresses: Pointer) -> None:
        """Require that the inputs match the recipe, and write their addresses to the frame."""
        recipe, fits = self.recipe, b.Alloca(inputs.ne(0))
        count = b.variable(recipe[Recipe.INPUT_COUNT])
        with b.loop(0, count, [recipe + Recipe.INPUTS]) as iteration:
            (wanted,) = iteration.carry
            dtype, rank, sizes = wanted[0], wanted[1], wanted + 2
            array = self.python("PyTuple_GetItem", inputs, iteration.index)
            fits.value &= _field(array, ArrayField.TYPE).eq(recipe[Recipe.NDARRAY])
            with b.when(fits.value):
                given = _field(array, ArrayField.DTYPE)
                equal = self.python("PyObject_RichCompareBool", given, dtype, _PY_EQ)
                lacking = ~_field(array, ArrayField.FLAGS) & _CONTIGUOUS_AND_ALIGNED
                fits.value = equal.astype(INT32).eq(1) & lacking.eq(0)
                fits.value &= _field(array, ArrayField.RANK).eq(rank)
                with b.when(fits.value), b.loop(0, b.variable(rank)) as axis:
                    fits.value &= _shape(array)[axis.index].eq(sizes[axis.index])
                addresses[iteration.index] = _field(array, ArrayField.DATA)
            iteration.carry = [sizes + rank]
        self.require(fits.value)

    def borrow_arena(self, frame: Pointer) -> Value:
        self.require(self.python("PyList_Size", self.recipe[Recipe.ARENAS]) > 0)
        arena = self.owned(self.python("PyObject_CallObject", self.recipe[Recipe.TAKE_ARENA], 0))
        block = self.python("PyTuple_GetItem", arena, 0)

        def give_back() -> None:
            with b.when(_shape(block)[0] >= frame[Frame.ARENA_BYTES]):  # Unless it was too small.
                self.python("PyList_Append", self.recipe[Recipe.ARENAS], arena)

        self.open_blocks.callback(give_back)
        self.require(_shape(block)[0] >= frame[Frame.ARENA_BYTES])
        frame[Frame.ARENA] = _field(block, ArrayField.DATA)
        frame[Frame.ARENA_BYTES] = _shape(block)[0]
        return frame[Frame.ARENA_BYTES]

    def new_outputs(self, inputs: Value, addresses: Pointer) -> Value:
        recipe, count = self.recipe, self.recipe[Recipe.OUTPUT_COUNT]
        outputs = self.owned(self.python("PyList_New", count))
        last = b.Alloca(outputs)
        with b.loop(0, b.variable(count)) as iteration, b.when(last.value.ne(0)):
            maker = (recipe + recipe[Recipe.OUTPUTS_AT])[iteration.index]
            with b.when(maker < 0):
                last.value = self.python("PyTuple_GetItem", inputs, ~maker)
                self.python("Py_IncRef", last.value)
            with b.when(maker >= 0):
                last.value = self.python("PyObject_CallObject", maker, 0)
            with b.when(last.value.ne(0)):
                addresses[iteration.index] = _field(last.value, ArrayField.DATA)
                self.python("PyList_SetItem", outputs, iteration.index, last.value)
        self.require(last.value.ne(0))
        return outputs
