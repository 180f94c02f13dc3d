"""Splits an ATen graph into a pure inner graph for tenjit, and an outer one that torch runs.

Compiled code only returns new tensors. So the results that are views, and the writes to arguments,
stay in the outer graph. Results then share memory as they do in eager mode.

One kind of write is offered to the compiled code: an indexed update of an argument that the graph
goes on to read, as of a cache of keys. The inner graph would otherwise copy all of the argument.
"""

import operator
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from tenjit.frontends.torch.from_aot import storage_order, typical
from tenjit.frontends.torch.ops.views import base_of, viewed

aten = torch.ops.aten

#: Each op that replaces a part of a tensor, with the view of that part.
_PARTS = {
    aten.slice_scatter.default: aten.slice.Tensor,
    aten.select_scatter.default: aten.select.int,
    aten.diagonal_scatter.default: aten.diagonal.default,
    aten.as_strided_scatter.default: aten.as_strided.default,
}
#: The ops whose in-place variant writes only the elements that it indexes.
_INDEXED = {aten.index_put, aten.index_copy, aten.index_add, aten.index_fill, aten.index_reduce}
_INDEXED |= {aten.scatter, aten.scatter_add, aten.scatter_reduce, aten.put}
_INDEXED |= {aten.masked_fill, aten.masked_scatter}
#: The updates that compiled code may make in place, and which of their arguments say where.
_PLACES = {aten.index_put.default: slice(1, 2), aten.index_copy.default: slice(1, 3)}
#: In a result's `meta`: the number of the argument that it may overwrite, and then be returned as.
OVERWRITES = "tenjit_overwrites"
#: Views of a whole tensor. After a write through one, another of its kind undoes it.
_RESHAPES = {aten.view.default, aten.alias.default, aten.squeeze.dim, aten.unsqueeze.default}
_PERMUTES = {aten.t.default, aten.transpose.int, aten.permute.default}


def is_dense(example: torch.Tensor) -> bool:
    """Whether a tensor starts at offset 0 and has no gaps or overlaps, in any order of its axes."""
    expected = 1
    for axis in reversed(storage_order(example)):
        if (size := typical(example.shape[axis])) > 1 and typical(example.stride(axis)) != expected:
            return False
        expected *= max(size, 1)
    return typical(example.storage_offset()) == 0


def split(module: fx.GraphModule) -> tuple[Callable[..., Any], fx.GraphModule]:
    """Returns the outer function and the inner graph.

    `outer(run, arguments)` does what `module` does, given a `run(arguments)` that computes the
    inner graph's results.
    """
    graph, copies = fx.Graph(), dict[fx.Node, fx.Node]()
    graph.output(graph.graph_copy(module.graph, copies))
    writes = [node for node in graph.nodes if _is_write(node)]
    outer = _Outer(graph, writes)
    for node in writes:
        outer.write(node)
    outer.graph.output(fx.map_arg(list(graph.output_node().args[0]), outer.value))  # type: ignore[arg-type]
    graph.output_node().args = (list(outer.results),)
    for node in writes:
        node.replace_all_uses_with(node.args[0])
        graph.erase_node(node)
    graph.eliminate_dead_code(lambda node: node.is_impure(impure_random=False))
    return fx.GraphModule(module, outer.graph).forward, fx.GraphModule(module, graph)


def _is_write(node: fx.Node) -> bool:
    is_mutable = getattr(getattr(node.target, "_schema", None), "is_mutable", False)
    return is_mutable and getattr(node.args[0], "op", None) == "placeholder"


class _Outer:
    """Builds the outer graph, and notes which values it needs from the inner one."""

    def __init__(self, inner: fx.Graph, writes: list[fx.Node]) -> None:
        self.graph = fx.Graph()
        run, self._arguments = self.graph.placeholder("run"), self.graph.placeholder("arguments")
        self._computed = self.graph.call_function(operator.call, (run, self._arguments))
        self._numbers = {node: n for n, node in enumerate(inner.find_nodes(op="placeholder"))}
        self._values: dict[fx.Node, fx.Node] = {}
        #: The inner graph's results, each with the outer node that picks it.
        self.results: dict[fx.Node, fx.Node] = {}
        #: Where each value or a view of it goes: to the output node, or into arguments.
        self._destinations: dict[fx.Node, set[Any]] = defaultdict(set)
        exits: list[Any] = [(inner.output_node(), x) for x in inner.output_node().all_input_nodes]
        for to, value in [*exits, *(write.args[:2] for write in writes if len(write.args) > 1)]:
            if isinstance(value, fx.Node):
                self._destinations[base_of(value)].add(to)

    def value(self, node: fx.Node) -> fx.Node:
        """The outer node for an inner one: an argument, a view made again, or a result."""
        if node in self._values:
            return self._values[node]
        if node in self._numbers:
            self._values[node] = self._call(operator.getitem, self._arguments, self._numbers[node])
        elif self._is_view(node) or self._is_arithmetic(node):
            self._values[node] = self.graph.node_copy(node, self.value)
        else:
            self._values[node] = self._result(node)
        return self._values[node]

    def _is_view(self, node: fx.Node) -> bool:
        base = base_of(node)
        return base is not node and (base in self._numbers or is_dense(base.meta["val"]))

    def _is_arithmetic(self, node: fx.Node) -> bool:
        """Whether a node is a number that follows from the arguments' sizes."""
        is_number = isinstance(node.meta.get("val"), torch.SymInt | torch.SymFloat | torch.SymBool)
        return is_number and all(
            x in self._numbers or self._is_arithmetic(x) for x in node.all_input_nodes
        )

    def _result(self, node: fx.Node) -> fx.Node:
        if node not in self.results:
            self.results[node] = self._call(operator.getitem, self._computed, len(self.results))
        return self.results[node]

    def _call(self, target: Any, *args: Any, **kwargs: Any) -> fx.Node:
        return self.graph.call_function(target, args, kwargs)

    def _operand(self, node: fx.Node) -> fx.Node:
        """An operand of a write. Never a view, since an earlier write may change its base."""
        is_tensor = isinstance(node.meta["val"], torch.Tensor)
        return self._result(node) if is_tensor else self.value(node)

    def write(self, node: Any) -> None:
        if node.target is aten.copy_.default:
            target, content = node.args[:2]
            if self._is_read_update(content, target):
                content.meta[OVERWRITES] = self._numbers[target]
                places = fx.map_arg(content.args[_PLACES[content.target]], self._operand)
                self._call(_write_unless_done, self.value(target), self._result(content), *places)
            else:
                self._update(self.value(target), lambda x: x is target, content)
            self._values[node] = self.value(target)
        else:
            self._values[node] = self.graph.node_copy(node, self.value)

    def _update(self, target: fx.Node, is_held: Callable[[Any], bool], new: Any) -> None:
        """Make `target` hold the value of the inner node `new`.

        Only the elements that the user's code wrote are written, since other threads may be writing
        the rest. `is_held` tells whether `target` already holds an inner node's value.
        """
        updates = []
        while not is_held(new) and _is_partial(new):
            updates.append(new)
            new = new.args[0]
        if view := None if is_held(new) else _undone_view(new, is_held):
            through = self._call(view.target, target, *fx.map_arg(view.args[1:], self.value))
            self._update(through, lambda x: x is view, new.args[0])
        elif not is_held(new):
            self._call(aten.copy_.default, target, self._result(new))
        for update in reversed(updates):
            self._apply(target, update)

    def _apply(self, target: fx.Node, update: Any) -> None:
        (whole, *rest), op = update.args, update.target
        if (view := _PARTS.get(op)) is None:
            in_place = getattr(getattr(aten, f"{op._opname}_"), op._overloadname)
            self._call(in_place, target, *fx.map_arg(rest, self._operand), **update.kwargs)
            return
        content, *bounds = rest
        part = self._call(view, target, *fx.map_arg(bounds, self.value))
        self._update(part, lambda x: x.target is view and x.args == (whole, *bounds), content)

    def _is_read_update(self, node: Any, argument: fx.Node) -> bool:
        """Whether `node` is an indexed update that other ops read, and only `argument` keeps."""
        is_update = node.target in _PLACES and node.args[0] is argument
        return is_update and len(node.users) > 1 and self._destinations[node] <= {argument}


def _write_unless_done(target: Any, result: Any, *places: Any) -> None:
    """`places` are the indices of `index_put`, or the axis and the index of `index_copy`."""
    if result is target:
        torch.autograd.graph.increment_version(target)
    elif len(places) == 1:
        aten.index_put_(target, *places, aten.index(result, *places))
    else:
        target.index_copy_(*places, result.index_select(*places))


def _is_partial(node: fx.Node) -> bool:
    return node.target in _PARTS or getattr(node.target, "overloadpacket", None) in _INDEXED


def _undone_view(node: Any, is_held: Callable[[Any], bool]) -> Any:
    """If `node` is `undo(updates(view(held)))`, that view."""
    if not (kind := next((k for k in (_RESHAPES, _PERMUTES) if node.target in k), None)):
        return None
    view = node.args[0]
    while _is_partial(view):
        view = view.args[0]
    if view.target not in kind or not is_held(viewed(view)):
        return None
    if kind is _PERMUTES:  # Distinct sizes show whether the axes are back in their places.
        probe = torch.empty(*range(2, node.meta["val"].ndim + 2), 0, device="meta").sum(-1)
        back = node.target(view.target(probe, *view.args[1:]), *node.args[1:])
        return view if back.shape == probe.shape else None
    return view
