"""Finds all that is unsupported in a model, where importing stops at the first thing that it meets.

The outputs of a node that fails are stood in for by new inputs, if the model declares their types.
Otherwise the nodes that follow from it can only be judged by their kind and their attributes.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress

from onnx import NodeProto, ValueInfoProto

from tenjit.errors import Error, UnsupportedError, ValuesNeeded
from tenjit.frontends.onnx.extent import check_extent
from tenjit.frontends.onnx.files import ParsedModel
from tenjit.frontends.onnx.importer import _Importer, _Scope
from tenjit.frontends.onnx.nodes import captured, in_order
from tenjit.frontends.onnx.signature import declare_inputs, true_inputs
from tenjit.frontends.onnx.support import opsets_of


def all_unsupported(source: ParsedModel, pinned: Mapping[str, int]) -> list[str]:
    """A line for each."""
    survey = _Survey(source, pinned)
    with survey.noting():
        survey.walk()
    return list(dict.fromkeys(survey.found))


class _Survey(_Importer):
    def __init__(self, source: ParsedModel, pinned: Mapping[str, int]) -> None:
        super().__init__(source)
        self.pinned = pinned
        self.found: list[str] = []

    @contextmanager
    def noting(self) -> Iterator[None]:
        try:
            yield
        except UnsupportedError as error:
            whole, *listed = str(error).split("\n  ")
            self.found += [] if isinstance(error, ValuesNeeded) else listed or [whole]
        except Error:
            pass  # A stand-in may be to blame.

    def walk(self) -> None:
        main, opsets = self.source.model.graph, opsets_of(self.source.model)
        check_extent(main.node, opsets, self.support)
        with self.noting():
            self.support.check(main.node, opsets)
        scope = _Scope({**self.initializers(main, self.source.payloads)}, opsets)
        nodes = in_order(main.node, {*scope.values, *(info.name for info in main.input)})
        for info in true_inputs(main):
            with self.noting():
                self._declare(info, scope)
        declared = {info.name: info for info in (*main.value_info, *main.output)}
        for node in nodes:
            if self._can_try(node, scope):
                with self.noting():
                    self.depth = 0
                    self.trace([node], scope)
            for name in declared.keys() & set(node.output) - scope.values.keys():
                with suppress(Error):
                    self._declare(declared[name], scope)

    def _declare(self, info: ValueInfoProto, scope: _Scope) -> None:
        labels = {size.dim_param for size in info.type.tensor_type.shape.dim}
        pinned = {label: size for label, size in self.pinned.items() if label in labels}
        scope.values.update(declare_inputs(self.graph, [info], pinned))

    def _can_try(self, node: NodeProto, scope: _Scope) -> bool:
        try:
            self.support.check([node], scope.opsets)
        except UnsupportedError:  # It is on the list already.
            return False
        return all(name in scope.values for name in (*node.input, *captured(node)) if name)
