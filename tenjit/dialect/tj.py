"""Registers `tj` with MLIR, through IRDL generated from the op classes.

The bindings look for a Python module named after each dialect that they meet. Without one they
search again on every touch of an op, which is ten times slower; so this file has that name.
"""

import dataclasses
from functools import cache

from mlir import ir
from mlir.dialects import irdl
from mlir.dialects._ods_common import _cext

from tenjit.dialect.ops import OPS, Op
from tenjit.dialect.ops.base import Flag

_cext.globals.append_dialect_search_prefix(__package__)


def attribute_fields(op: type[Op]) -> list[dataclasses.Field[object]]:
    """The fields that are stored as attributes, and not in the result's type."""
    return [f for f in dataclasses.fields(op) if f.name not in ("shape", "dtype")]  # type: ignore[arg-type]


def _define(op: type[Op]) -> None:
    # A constraint binds to the first value that it matches, so each slot gets its own.
    def slots(names: list[str]) -> tuple[list[ir.Value], list[str]]:
        return [irdl.any() for _ in names], names

    with ir.InsertionPoint(irdl.operation_(op.name).body):
        results = ["result"] if op.result else []
        for declare, names in (irdl.operands_, list(op.operands)), (irdl.results_, results):
            if names:
                declare(*slots(names), [irdl.Variadicity.single] * len(names))
        if required := [field.name for field in attribute_fields(op) if field.type != Flag]:
            irdl.attributes_(*slots(required))


def _empty_context() -> ir.Context:
    context = ir.Context(load_on_create_dialects=["func", "scf", "irdl"])
    context.enable_multithreading(False)
    return context


@cache
def _definition() -> str:
    """As text, which each new context reads faster than it could be built again."""
    with _empty_context(), ir.Location.unknown():
        module = ir.Module.create()
        with ir.InsertionPoint(module.body), ir.InsertionPoint(irdl.dialect("tj").body):
            with ir.InsertionPoint(irdl.attribute("dims").body):
                irdl.parameters([irdl.any()], ["sizes"])
            for op in OPS.values():
                _define(op)
        return str(module)


def new_context() -> ir.Context:
    """A context that knows `tj`."""
    context = _empty_context()
    irdl.load_dialects(ir.Module.parse(_definition(), context))
    return context
