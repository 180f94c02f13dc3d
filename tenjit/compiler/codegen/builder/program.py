"""Modules and functions. These take int64s or pointers, and all but GPU kernels return an int64."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from mlir import ir

from tenjit.compiler.codegen.builder.memory import BYTE, Pointer
from tenjit.compiler.codegen.builder.state import State, attribute, create, current, named_type
from tenjit.compiler.codegen.builder.values import Value, number
from tenjit.dialect.dims import Dim
from tenjit.dialect.types import INT32, INT64, DType

Argument = Pointer | Value | Dim


def _call(arguments: Sequence[Argument], result: ir.Type, **callee: ir.Attribute) -> ir.Value:
    operands = [a.ssa if isinstance(a, Pointer) else number(a).ssa for a in arguments]
    return create(
        "llvm.call",
        [result],
        operands,
        operandSegmentSizes=ir.DenseI32ArrayAttr.get([len(operands), 0]),
        op_bundle_sizes=attribute("array<i32>"),
        **callee,
    ).result


@dataclass(frozen=True)
class Function:
    name: str

    def __call__(self, *arguments: Argument) -> Value:
        callee = ir.FlatSymbolRefAttr.get(self.name)
        return Value(_call(arguments, named_type("i64"), callee=callee), INT64)

    @property
    def pointer(self) -> Pointer:
        name = ir.FlatSymbolRefAttr.get(self.name)
        address = create("llvm.mlir.addressof", [named_type("!llvm.ptr")], [], global_name=name)
        return Pointer(address.result, BYTE)


def call_pointer(function: Pointer, *arguments: Argument) -> Value:
    return Value(_call([function, *arguments], named_type("i64")), INT64)


def intrinsic(name: str, *arguments: Value) -> None:
    """Call an LLVM intrinsic that returns nothing."""
    create(
        "llvm.call_intrinsic",
        [],
        [argument.ssa for argument in arguments],
        intrin=ir.StringAttr.get(name),
        operandSegmentSizes=ir.DenseI32ArrayAttr.get([len(arguments), 0]),
        op_bundle_sizes=attribute("array<i32>"),
    )


class Program:
    """A module under construction, in a context of its own."""

    def __init__(self) -> None:
        self.context = ir.Context(
            load_on_create_dialects=["arith", "llvm", "math", "nvvm", "scf", "vector"]
        )
        self.context.enable_multithreading(False)
        self.module = ir.Module.create(ir.Location.unknown(self.context))
        self._parsed: dict[str, Any] = {}
        self._functions: dict[Hashable, Function] = {}

    @contextmanager
    def _declare(self, name: str, result: str, types: Sequence[str], linkage: str) -> Iterator[Any]:
        token = current.set(State(self._parsed))
        try:
            with self.context, ir.Location.unknown(), ir.InsertionPoint(self.module.body):
                signature = named_type(f"!llvm.func<{result} ({', '.join(types)})>")
                yield create(
                    "llvm.func",
                    [],
                    [],
                    regions=1,
                    sym_name=ir.StringAttr.get(name),
                    function_type=ir.TypeAttr.get(signature),
                    linkage=attribute(f"#llvm.linkage<{linkage}>"),
                )
        finally:
            current.reset(token)

    def define(
        self,
        name: str,
        parameters: Sequence[DType | None],
        body: Callable[..., Value | None],
        exported: bool = False,
        returns: bool = True,
    ) -> Function:
        """Build `body(*parameters)`. A dtype stands for a pointer to it, and None for an int64."""
        types = ["i64" if dtype is None else "!llvm.ptr" for dtype in parameters]
        with self._declare(
            name, "i64" if returns else "void", types, "external" if exported else "internal"
        ) as function:
            function.attributes["no_unwind"] = ir.UnitAttr.get()
            block = function.regions[0].blocks.append(*map(named_type, types))
            with current.get().inside(function, block):
                result = body(
                    *(
                        Value(ssa, INT64) if dtype is None else Pointer(ssa, dtype)
                        for ssa, dtype in zip(block.arguments, parameters)
                    )
                )
                create(
                    "llvm.return",
                    [],
                    [number(0 if result is None else result).ssa] if returns else [],
                )
        return Function(name)

    def shared(
        self, name: str, parameters: Sequence[DType | None], body: Callable[..., Value | None]
    ) -> Function:
        """Like `define`, but only the first request for `name` builds anything."""
        if name not in self._functions:
            self._functions[name] = self.define(name, parameters, body)
        return self._functions[name]

    def libc(self, name: str, *arguments: Argument) -> Value:
        """Call a C library function that returns an `int`."""
        if name not in self._functions:
            types = [
                str(a.ssa.type) if isinstance(a, Pointer | Value) else "i64" for a in arguments
            ]
            with self._declare(name, "i32", types, "external"):
                self._functions[name] = Function(name)
        callee = ir.FlatSymbolRefAttr.get(name)
        return Value(_call(arguments, named_type("i32"), callee=callee), INT32)
