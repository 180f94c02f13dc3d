"""The guards that Dynamo lacks: on hooks, on the range of ints, and on inputs that overlap."""

import operator
from collections.abc import Collection, Hashable, Sequence
from typing import Any

import sympy
import torch
from torch import fx
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.source import AttrSource, ShapeEnvSource
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._guards import Guard, Source, TracingContext

from tenjit.dialect.dims import MAX_SIZE
from tenjit.errors import UnsupportedError

GLOBAL_HOOKS = [
    f"_global_{side}_{kind}" for side in ("forward", "backward") for kind in ("hooks", "pre_hooks")
]
_GROWING = (operator.mul, operator.pow, operator.lshift)


def guard_hooks() -> None:
    """Dynamo takes it that a module without hooks never gets one."""
    guards = TracingContext.get().guards_context.dynamo_guards
    unguarded = (g for g in guards if g.create_fn is GuardBuilder.EMPTY_NN_MODULE_HOOKS_DICT)
    home = InstructionTranslator.current_tx().import_source(torch.nn.Module.__module__)
    sources = [guard.originating_source for guard in unguarded]
    sources += [AttrSource(home, name) for name in GLOBAL_HOOKS]
    install_guard(*(source.make_guard(GuardBuilder.SEQUENCE_LENGTH) for source in sources))


def guard_integers(module: fx.GraphModule) -> None:
    """Python's ints have no bound. One that outgrows a compiled size is compiled in instead."""
    fixed: set[Any] = set()
    for node in module.graph.nodes:
        value = node.meta.get("example_value")
        if not isinstance(value, torch.SymInt | torch.SymFloat) or not value.node.has_hint():
            continue
        symbols, solver = value.node._expr.free_symbols, value.node.shape_env
        may_grow = node.target in _GROWING or node.op == "placeholder"
        if may_grow and isinstance(value, torch.SymInt) and not -MAX_SIZE < value < MAX_SIZE:
            for symbol in symbols:
                solver.evaluate_expr(sympy.Eq(symbol, solver.backed_var_to_val[symbol]))
            fixed |= symbols
        if symbols and symbols <= fixed:  # The hint is what Python computed.
            node.replace_all_uses_with(value.node.hint)
    if fixed:
        module.recompile()


def guard_aliasing(inputs: dict[Source, torch.Tensor], written: Collection[Source]) -> None:
    """A graph that writes to its inputs holds only while they overlap as they did."""
    numbers = [n for n, source in enumerate(inputs) if source in written]
    expected = _overlaps(list(inputs.values()), numbers)
    if any(not same_storage for *_, same_storage in expected):
        raise UnsupportedError(
            "the function writes to a tensor whose memory is also another's, by way of NumPy or a"
            " buffer: make one a view or a copy of the other"
        )
    fetch = compile(f"[{', '.join(source.name for source in inputs)}]", "<guard>", "eval")

    def add(builder: GuardBuilder, guard: Guard) -> None:
        scope = {**torch._dynamo.guards._get_closure_vars(), **builder.scope, "L": None}

        def holds(variables: dict[str, Any]) -> bool:
            return _overlaps(eval(fetch, scope, {"L": variables}), numbers) == expected

        reason = ["the tensors that are written to share memory with others as before"]
        builder.guard_manager.root.add_epilogue_lambda_guard(holds, reason, None)  # type: ignore[arg-type]

    install_guard(Guard(ShapeEnvSource(), add))  # type: ignore[arg-type]


def _overlaps(tensors: Sequence[torch.Tensor], written: Sequence[int]) -> list[tuple[Any, ...]]:
    """The pairs that AOTAutograd has to treat as one tensor, with all that it assumes of them."""
    storages = [x.untyped_storage() for x in tensors]
    spans = sorted((s.data_ptr(), s.data_ptr() + s.nbytes(), n) for n, s in enumerate(storages))
    pairs, open_spans = [], list[tuple[int, int]]()
    for start, end, number in spans:
        open_spans = [span for span in open_spans if span[0] > start]
        pairs += [sorted((n, number)) for _, n in open_spans if n in written or number in written]
        open_spans.append((end, number))
    return [
        (a, b, _place(tensors[a]), _place(tensors[b]), storages[a]._cdata == storages[b]._cdata)
        for a, b in sorted(pairs)
        if _may_overlap(tensors[a], tensors[b])
    ]


def _place(x: torch.Tensor) -> Hashable:
    base = None if x._base is None else (x._base.shape, x._base.stride())
    return x.storage_offset(), x.untyped_storage().nbytes(), base


def _may_overlap(a: torch.Tensor, b: torch.Tensor) -> bool:
    apart = a.data_ptr() + a.nbytes <= b.data_ptr() or b.data_ptr() + b.nbytes <= a.data_ptr()
    return not (apart and a.is_contiguous() and b.is_contiguous())
