"""How `tj` is defined: the base class of ops, their registration with MLIR, and their encoding.

The dialect is registered through IRDL that is generated from the op classes. The bindings look for
a Python module named after each dialect that they meet. Without one they search again on every
access to an op, which is ten times slower, so this file must keep its name.
"""

import dataclasses
import inspect
import math
import re
import typing
from collections.abc import Callable, Hashable, Sequence
from functools import cache
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, TypeAlias, dataclass_transform

import numpy as np
from mlir import ir
from mlir.dialects import irdl
from mlir.dialects._ods_common import _cext

from tenjit.dialect import dims, indexing
from tenjit.dialect.dims import BoundedSymbol, Dim, Shape, parse_dim
from tenjit.dialect.types import (
    BFLOAT16,
    BOOL,
    COMPLEXES,
    ELEMENT_TYPES,
    FLOAT32,
    Array,
    DType,
    TensorType,
    as_pairs,
    from_pairs,
    real_dtype,
)
from tenjit.errors import ModelError, UnsupportedError

OPS: dict[str, type["Op"]] = {}
#: A unit attribute, which the IR leaves out where it is false.
Flag: TypeAlias = Annotated[bool, "unit"]
#: The symbols that an op defines. A bounded one is written with its extent, as `k < n`.
Declarations: TypeAlias = Annotated[tuple[Dim, ...], "declarations"]
_IN_RESULT_TYPE = ("shape", "dtype")


@dataclass_transform(frozen_default=True)
class Op:
    """An operation without its operands. Subclasses are frozen dataclasses of attributes.

    `ScaleBias` is registered as `tj.scale_bias`. Fields named `shape` and `dtype` are read from the
    result's type, and the others are MLIR attributes.

    `infer` takes the operands' types and returns the result's, or raises `ModelError`. `evaluate`
    computes the op on NumPy arrays, once the interpreter has replaced the symbols in its
    attributes.

    `derivatives` has a rule for each operand, or None where that holds no floats. A rule takes the
    cotangent `g` of the result, the result and the operands, all as tensors. It traces the
    operand's cotangent. An op whose result is piecewise constant has no rules at all.
    """

    name: ClassVar[str]
    operands: ClassVar[tuple[str, ...]] = ("x",)
    #: A "flag" is an `i1`, for `scf`.
    result: ClassVar[Literal["tensor", "flag"] | None] = "tensor"

    #: None for a composite that is differentiated by its expansion, and for the ops in `adjoints`.
    derivatives: ClassVar[Sequence[Callable[..., Any] | None] | None] = None

    #: The annotation of each field that is stored as an attribute.
    attribute_types: ClassVar[dict[str, Any]]
    #: Whether equal ops are the same op. That is not so with floats, as 0.0 equals -0.0.
    is_hashable: ClassVar[bool]
    __dataclass_fields__: ClassVar[dict[str, Any]]

    infer: ClassVar[Any]
    evaluate: ClassVar[Any]

    def __init_subclass__(cls, abstract: bool = False) -> None:
        (base, *others), adds_fields = cls.__bases__, bool(inspect.get_annotations(cls))
        if adds_fields or others or base is Op:  # Most ops can inherit the slowly built methods.
            dataclasses.dataclass(frozen=True, eq=False, repr=False)(cls)
        fields = dataclasses.fields(cls)
        cls.attribute_types = {f.name: f.type for f in fields if f.name not in _IN_RESULT_TYPE}
        cls.is_hashable = not any(kind in (float, Array) for kind in cls.attribute_types.values())
        if not abstract:
            cls.name = re.sub(r"(?<=.)(?=[A-Z])", "_", cls.__name__).lower()
            OPS["tj." + cls.name] = cls

    # Written once, as `dataclass` would compile them for each op at every start.

    def __eq__(self, other: object) -> bool:
        return type(self) is type(other) and vars(self) == vars(other)

    def __hash__(self) -> int:
        return hash((type(self), *vars(self).values()))

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(f'{k}={v!r}' for k, v in vars(self).items())})"

    @property
    def variables(self) -> frozenset[dims.Variable]:
        """The symbols and indices in its attributes."""
        fields = (value if isinstance(value, tuple) else (value,) for value in vars(self).values())
        return dims.variables(*(entry for field in fields for entry in field))

    def check(self, condition: object, expectation: str, *types: TensorType) -> None:
        if not condition:
            got = f", got {' and '.join(map(str, types))}" if types else ""
            raise ModelError(f"{self.name} expects {expectation}{got}")

    def check_real(self, *types: TensorType) -> None:
        if any(type.dtype in COMPLEXES for type in types):
            raise UnsupportedError(f"{self.name} of complex numbers is not supported")


# Registration

_cext.globals.append_dialect_search_prefix(__package__)


def _define(op: type[Op]) -> None:
    """Build the IRDL definition of `op`. It only names things: `verifier` checks the types."""

    # A constraint binds to the first value that it matches, so each slot gets its own.
    def slots(names: list[str]) -> tuple[list[ir.Value], list[str]]:
        return [irdl.any() for _ in names], names

    with ir.InsertionPoint(irdl.operation_(op.name).body):
        results = ["result"] if op.result else []
        for declare, names in (irdl.operands_, list(op.operands)), (irdl.results_, results):
            if names:
                declare(*slots(names), [irdl.Variadicity.single] * len(names))
        if required := [name for name, kind in op.attribute_types.items() if kind is not Flag]:
            irdl.attributes_(*slots(required))


def _empty_context() -> ir.Context:
    context = ir.Context(load_on_create_dialects=["func", "scf", "irdl"])
    context.enable_multithreading(False)
    return context


@cache
def _definition() -> str:
    """The dialect's IRDL, as text, since a new context parses it faster than it could be built."""
    with _empty_context(), ir.Location.unknown():
        module = ir.Module.create()
        with ir.InsertionPoint(module.body), ir.InsertionPoint(irdl.dialect("tj").body):
            with ir.InsertionPoint(irdl.attribute("dims").body):
                irdl.parameters([irdl.any()], ["sizes"])
            for op in OPS.values():
                _define(op)
        return str(module)


def new_context() -> ir.Context:
    """An MLIR context with `tj` loaded."""
    context = _empty_context()
    irdl.load_dialects(ir.Module.parse(_definition(), context))
    return context


# Types and attributes


def _spelling(dtype: DType) -> str:
    if dtype in COMPLEXES:
        return f"complex<f{dtype.itemsize * 4}>"
    prefix = {"i": "i", "u": "ui", "f": "f"}.get(dtype.kind)
    return {BOOL: "i1", BFLOAT16: "bf16"}.get(dtype, f"{prefix}{dtype.itemsize * 8}")


_DTYPES = {_spelling(dtype): dtype for dtype in ELEMENT_TYPES}
#: What constants are stored as where the bindings could not read their own type back.
_STORAGE: dict[DType, DType] = {BFLOAT16: FLOAT32, BOOL: np.dtype(np.uint8)}


class Prepared(NamedTuple):
    """An op and the type of its result, and what MLIR needs to build it."""

    op: Op
    type: TensorType
    name: str
    result: ir.Type
    attributes: dict[str, ir.Attribute]


class Codec:
    """Converts between MLIR's types and attributes and the Python values that they stand for.

    A codec belongs to one context, whose uniqued types and attributes are the keys of its caches.
    """

    def __init__(self, context: ir.Context) -> None:
        self.context = context
        self._types: dict[ir.Type, TensorType] = {}
        self._mlir_types: dict[TensorType, ir.Type] = {}
        self._ops: dict[Hashable, Op] = {}
        #: Whether a complex type has been used.
        self.has_complex = False
        self._symbols: dict[int, frozenset[dims.Symbol]] = {}
        self._prepared: dict[Hashable, Prepared] = {}
        #: The bounded symbols that have been declared, by their names.
        self.bounded: dict[str, Dim] = {}

    def encode_type(self, type: TensorType) -> ir.Type:
        if type not in self._mlir_types:
            if math.prod(n for n in type.shape if isinstance(n, int) and n) >= 1 << 63:
                raise ModelError(f"{type} has more elements than 64 bits can count")
            sizes = "".join(f"{size}x" if isinstance(size, int) else "?x" for size in type.shape)
            symbolic = f", #tj.dims<{self.encode_dims(type.shape)}>" if "?" in sizes else ""
            text = f"tensor<{sizes}{_spelling(type.dtype)}{symbolic}>"
            self._mlir_types[type] = encoded = ir.Type.parse(text, self.context)
            self._types[encoded] = type
            self.has_complex |= type.dtype in COMPLEXES
        return self._mlir_types[type]

    def decode_type(self, type: ir.Type) -> TensorType:
        if (decoded := self._types.get(type)) is None:
            if not isinstance(type, ir.RankedTensorType) or str(type.element_type) not in _DTYPES:
                raise ModelError(f"{type} is not a type of the tj dialect")
            texts = re.findall(r'"(.*?)"', str(type.encoding))
            named = [parse_dim(text, self.bounded) for text in texts]
            decoded = TensorType(tuple(named or type.shape), _DTYPES[str(type.element_type)])
            if any(isinstance(size, int) and size < 0 for size in decoded.shape):
                raise ModelError(f"{type} needs #tj.dims to name its dynamic sizes")
            if self.encode_type(decoded) != type:
                raise ModelError(f"{type} should be written {self.encode_type(decoded)}")
        return decoded

    def encode_dims(self, dims: tuple[Dim, ...]) -> ir.Attribute:
        return ir.ArrayAttr.get([self.encode(str(dim)) for dim in dims], self.context)

    def decode_dims(self, attribute: ir.Attribute, over: Shape = ()) -> tuple[Dim, ...]:
        """Read sizes, or an index map over a tensor of shape `over`."""
        indices = {f"i{axis}": index for axis, index in enumerate(indexing.identity(over))}
        indices |= self.bounded
        return tuple(parse_dim(ir.StringAttr(e).value, indices) for e in ir.ArrayAttr(attribute))

    def encode_declarations(self, symbols: tuple[Dim, ...]) -> ir.Attribute:
        texts = (f"{s} < {s.extent}" if isinstance(s, BoundedSymbol) else str(s) for s in symbols)
        return ir.ArrayAttr.get(list(map(self.encode, texts)), self.context)

    def decode_declarations(self, attribute: ir.Attribute) -> tuple[Dim, ...]:
        """Read the symbols that an op defines. From then on, a bounded one's name stands for it."""
        symbols = []
        for entry in ir.ArrayAttr(attribute):
            name, _, extent = ir.StringAttr(entry).value.partition(" < ")
            if extent and name not in self.bounded:
                self.bounded[name] = BoundedSymbol(name, parse_dim(extent, self.bounded))
            symbols.append(parse_dim(name, self.bounded))
        return tuple(symbols)

    def encode(self, value: str | bool | int | float | tuple[int, ...] | Array) -> ir.Attribute:
        context = self.context
        match value:
            case str():
                return ir.StringAttr.get(value.encode(errors="replace"), context)
            case bool():
                return ir.BoolAttr.get(value, context)
            case int():
                return ir.IntegerAttr.get(ir.IntegerType.get_signless(64, context), value)
            case float():
                return ir.FloatAttr.get_f64(value, context)
            case tuple():
                return ir.DenseI64ArrayAttr.get(list(value), context)
        value = as_pairs(value) if value.dtype in COMPLEXES else value
        storage = np.dtype(_STORAGE.get(value.dtype, value.dtype))
        type = self.encode_type(TensorType(value.shape, storage))
        return ir.DenseElementsAttr.get(
            np.array(value, storage, order="C"), type=type, context=context
        )

    def encode_op(self, op: Op) -> dict[str, ir.Attribute]:
        attributes: dict[str, ir.Attribute] = {}
        for name, kind in op.attribute_types.items():
            value = getattr(op, name)
            if kind is Flag:
                attributes |= {name: ir.UnitAttr.get(self.context)} if value else {}
            elif kind is Declarations:
                attributes[name] = self.encode_declarations(value)
            elif kind == tuple[Dim, ...]:
                attributes[name] = self.encode_dims(value)
            elif kind is Dim:
                attributes[name] = self.encode(str(value))
            else:
                attributes[name] = self.encode(kind(value) if kind in (int, float) else value)
        return attributes

    def prepare(self, op: Op, operands: Sequence[TensorType]) -> Prepared:
        """Check and encode `op`, for operands whose types this codec has decoded.

        The layers of a model repeat the same ops on the same types, so the answer is cached.
        """
        request = (op, *map(id, operands)) if op.is_hashable else None
        if (prepared := self._prepared.get(request)) is None:
            result, kinds = self.encode_type(op.infer(*operands)), op.attribute_types.items()
            name, attributes = "tj." + op.name, self.encode_op(op)
            key = name, result, *[f in attributes if k is Flag else attributes[f] for f, k in kinds]
            unique = self._ops.setdefault(key, op)
            prepared = Prepared(unique, self._types[result], name, result, attributes)
            if request:
                self._prepared[request] = prepared
        return prepared

    @staticmethod
    def key(operation: ir.Operation) -> Hashable:
        """A value that is equal for ops that differ only in their operands. 0.0 is not -0.0."""
        name, attributes, results = operation.name, operation.attributes, operation.results
        type = results[0].type if len(results) else None
        kinds = OPS[name].attribute_types.items()
        return name, type, *[f in attributes if k is Flag else attributes[f] for f, k in kinds]

    def remember(self, operation: ir.Operation, op: Op) -> None:
        """Cache `op` as what `operation` decodes to."""
        self._ops.setdefault(self.key(operation), op)

    def decode_op(self, operation: ir.Operation) -> Op:
        key = self.key(operation)
        if (op := self._ops.get(key)) is None:
            cls = OPS[operation.name]
            result = self.decode_type(operation.result.type) if cls.result == "tensor" else None
            declared = cls.__dataclass_fields__
            fields = {name: getattr(result, name) for name in _IN_RESULT_TYPE if name in declared}
            for name, kind in cls.attribute_types.items():
                if name not in operation.attributes:  # IRDL requires all but the flags.
                    continue
                try:
                    fields[name] = self._decode(operation.attributes[name], kind, fields)
                except (ValueError, TypeError):
                    raise ModelError(f"{operation.name} has a malformed {name!r}") from None
            op = self._ops[key] = cls(**fields)
        return op

    def symbols_in(self, operation: ir.Operation) -> frozenset[dims.Symbol]:
        """The symbols in an op's attributes."""
        if (found := self._symbols.get(key := id(op := self.decode_op(operation)))) is None:
            symbols = (variable for variable in op.variables if isinstance(variable, dims.Symbol))
            found = self._symbols[key] = frozenset(symbols)
        return found

    def _decode(self, attribute: ir.Attribute, kind: Any, fields: dict[str, Any]) -> Any:
        """The value of an attribute whose field has the annotation `kind`."""
        if kind is Flag:
            return ir.UnitAttr(attribute) is not None
        if kind is Dim:
            return parse_dim(ir.StringAttr(attribute).value, self.bounded)
        if kind is Declarations:
            return self.decode_declarations(attribute)
        if kind is Array:
            dtype = real_dtype(fields["dtype"])
            array = np.array(memoryview(ir.DenseElementsAttr(attribute)), dtype)
            return array if dtype == fields["dtype"] else from_pairs(array)
        if kind == tuple[Dim, ...]:
            return self.decode_dims(attribute, fields.get("shape", fields.get("extents", ())))
        if kind == tuple[int, ...]:
            return tuple(ir.DenseI64ArrayAttr(attribute))
        plain = {bool: ir.BoolAttr, int: ir.IntegerAttr, float: ir.FloatAttr}
        value = plain.get(kind, ir.StringAttr)(attribute).value
        if typing.get_origin(kind) is Literal and value not in typing.get_args(kind):
            raise ValueError(value)
        return value
