"""The guards that Dynamo lacks: on replaced methods, new hooks, large ints and aliased inputs.

Dynamo assumes that these do not change between calls. Each becomes a guard of Dynamo's own kind, so
that a change compiles the function again, or a refusal where no guard would help.
"""

import contextlib
import operator
from collections.abc import Callable, Hashable, Sequence
from types import FunctionType
from typing import Any

import sympy
import torch
from torch import fx
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.source import AttrSource, GlobalStateSource, ShapeEnvSource
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._guards import Guard, Source, TracingContext

from tenjit.dialect.dims import MAX_SIZE
from tenjit.errors import UnsupportedError

_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_GROWING = (operator.mul, operator.pow, operator.lshift)
_DIVIDING = (operator.truediv, operator.floordiv, operator.mod)
_NUMBERS = (torch.SymInt, torch.SymFloat)


def add_guards(module: fx.GraphModule, examples: Sequence[Any]) -> None:
    """Guard the frame that Dynamo is compiling. Raises if no guard would make the graph right."""
    _guard_methods()
    _guard_hooks()
    _guard_numbers(module)
    _guard_aliasing(module, examples)
    install_guard(Guard(GlobalStateSource(), GuardBuilder.DUAL_LEVEL))
    if InstructionTranslator.current_tx().output.dual_level >= 0:
        raise UnsupportedError("forward-mode gradients are not supported")


def refuse_cached_draws(graph: fx.GraphModule) -> None:
    """Refuse random ops inside a function under `functools.lru_cache`.

    Dynamo ignores the cache, so numbers that eager mode draws once would be drawn at each call.
    """
    draws = "".join(
        node.meta.get("stack_trace", "")
        for node in graph.graph.nodes
        if torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
        if "attention" not in str(node.target)  # It has the tag with or without dropout.
    )
    for guard in TracingContext.get().guards_context.dynamo_guards if draws else ():
        source: Any = guard.originating_source
        while isinstance(source, AttrSource) and source.member != "__wrapped__":
            source = source.base
        is_cached = isinstance(source, AttrSource) and hasattr(_value(source.base), "cache_info")
        if is_cached and f", in {(name := _value(source).__name__)}\n" in draws:
            raise UnsupportedError(f"{name} draws random numbers and caches them: call it outside")


def _value(source: Source) -> Any:
    return InstructionTranslator.current_tx().output.resolve_source_value(source)


def _guard_methods() -> None:
    """Guard the code of each traced method, which IPython's `autoreload` replaces, for one."""
    context, kinds = TracingContext.get(), set()
    for guard in context.guards_context.dynamo_guards:
        if guard.inner_create_fn() is GuardBuilder.TYPE_MATCH:
            with contextlib.suppress(Exception):  # Some sources have no value before the call.
                kinds.add(type(_value(guard.originating_source)))
    traced = set(context.traced_code)
    methods = [
        (kind, name)
        for kind in kinds
        for base in kind.__mro__
        for name, member in vars(base).items()
        if isinstance(member, FunctionType) and member.__code__ in traced
    ]

    def codes() -> list[Any]:
        return [getattr(getattr(kind, name, None), "__code__", None) for kind, name in methods]

    old = codes()
    _install("the classes' methods are as before", lambda _: all(map(operator.is_, codes(), old)))


def _guard_hooks() -> None:
    """Guard that modules without hooks, and the global hook tables, stay without."""
    # Each guard costs at every call, so those that cannot matter are left out.
    names = _HOOKS if torch.is_grad_enabled() else _HOOKS[:2]
    hooks: list[Any] = [
        guard.originating_source
        for guard in TracingContext.get().guards_context.dynamo_guards
        if guard.create_fn is GuardBuilder.EMPTY_NN_MODULE_HOOKS_DICT
        and getattr(guard.originating_source, "member", None) in names
    ]
    home = InstructionTranslator.current_tx().import_source(torch.nn.Module.__module__)
    hooks += [AttrSource(home, f"_global{name}") for name in names]
    install_guard(*(source.make_guard(GuardBuilder.SEQUENCE_LENGTH) for source in hooks))


def _guard_numbers(module: fx.GraphModule) -> None:
    """Keep Python's meaning for symbolic numbers.

    A divisor is guarded against 0, where Python raises. Python's ints have no bound, so one that
    is too large for a compiled size is specialised to its value.
    """
    fixed: set[Any] = set()
    for node in module.graph.nodes:
        value = node.meta.get("example_value")
        if not isinstance(value, _NUMBERS) or not value.node.has_hint():
            continue
        if node.target in _DIVIDING and isinstance(divisor := node.args[1], fx.Node):
            bool(divisor.meta["example_value"] != 0)  # Asking adds the guard.
        symbols, solver = value.node._expr.free_symbols, value.node.shape_env
        may_grow = node.target in _GROWING or node.op == "placeholder"
        if may_grow and isinstance(value, torch.SymInt) and not -MAX_SIZE < value < MAX_SIZE:
            for symbol in symbols:
                solver.evaluate_expr(sympy.Eq(symbol, solver.backed_var_to_val[symbol]))
            fixed |= symbols
        if symbols and symbols <= fixed:  # The hint is what Python computed.
            node.replace_all_uses_with(value.node.hint)
            module.recompile()


def _guard_aliasing(module: fx.GraphModule, examples: Sequence[Any]) -> None:
    """Guard which inputs overlap in memory, if the graph writes to any: it was traced for that."""
    fakes = {node: node.meta.get("example_value") for node in module.graph.nodes}
    fakes = {node: x for node, x in fakes.items() if getattr(x, "layout", 0) is torch.strided}
    # Dynamo ran the graph on these, so their versions count the writes.
    changed = {x.untyped_storage()._cdata for x in fakes.values() if x._version}
    given = zip(module.graph.find_nodes(op="placeholder"), examples)
    inputs = {n: x for n, x in given if n in fakes and not n.meta["grapharg"].pass_arg_as_tensor}
    written = [k for k, n in enumerate(inputs) if fakes[n].untyped_storage()._cdata in changed]
    if not written:
        return
    expected = _overlaps(list(inputs.values()), written)
    names = ", ".join(node._dynamo_source.name for node in inputs)
    fetch = compile(f"[{names}]", "<guard>", "eval")
    scope = torch._dynamo.guards._get_closure_vars()
    scope = {**scope, "G": InstructionTranslator.current_tx().output.global_scope}
    _install(
        "the tensors that are written to share memory with others as before",
        lambda variables: _overlaps(eval(fetch, scope, {"L": variables}), written) == expected,
    )
    if any(not same_storage for *_, same_storage in expected):
        raise UnsupportedError(
            "the function writes to a tensor whose memory is also another's, by way of NumPy or a"
            " buffer: make one a view or a copy of the other"
        )


def _install(description: str, holds: Callable[[dict[str, Any]], bool]) -> None:
    """Add a guard that tests the frame's variables with `holds`, after Dynamo's own guards."""

    def add(builder: Any, guard: Guard) -> None:
        builder.guard_manager.root.add_epilogue_lambda_guard(holds, [description], None)

    install_guard(Guard(ShapeEnvSource(), add))


def _overlaps(tensors: Sequence[torch.Tensor], written: Sequence[int]) -> list[tuple[Any, ...]]:
    """The pairs of overlapping tensors of which one is written, with how each lies in storage."""
    storages = [x.untyped_storage() for x in tensors]
    spans = sorted((s.data_ptr(), s.data_ptr() + s.nbytes(), n) for n, s in enumerate(storages))
    pairs, open_spans = [], list[tuple[int, int]]()
    for start, end, number in spans:
        open_spans = [span for span in open_spans if span[0] > start]
        pairs += [sorted((n, number)) for _, n in open_spans if n in written or number in written]
        open_spans.append((end, number))
    return [
        (a, b, _layout(tensors[a]), _layout(tensors[b]), storages[a]._cdata == storages[b]._cdata)
        for a, b in sorted(pairs)
        if _may_overlap(tensors[a], tensors[b])
    ]


def _layout(x: torch.Tensor) -> Hashable:
    base = None if x._base is None else (x._base.shape, x._base.stride())
    return x.storage_offset(), x.untyped_storage().nbytes(), base


def _may_overlap(a: torch.Tensor, b: torch.Tensor) -> bool:
    apart = a.data_ptr() + a.nbytes <= b.data_ptr() or b.data_ptr() + b.nbytes <= a.data_ptr()
    return not (apart and a.is_contiguous() and b.is_contiguous())
