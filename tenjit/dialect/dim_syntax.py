"""Symbolic integers as text. They print as Python expressions, so Python's parser reads them."""

import ast
import keyword
import operator
import re
from collections.abc import Container, Mapping

from tenjit.dialect.dims import FUNCTIONS, Dim, Symbol, total
from tenjit.errors import ModelError, UnsupportedError

_OPERATORS = {
    ast.Mult: operator.mul,
    ast.FloorDiv: FUNCTIONS["floordiv"],
    ast.Mod: FUNCTIONS["mod"],
}


def parse_dim(text: str, indices: Mapping[str, Dim] | None = None) -> Dim:
    """Read what `str(dim)` wrote. A name that is not among `indices` is a symbol."""

    def build(node: ast.expr) -> Dim:
        match node:
            case ast.Constant(value=int(value)):
                return value
            case ast.Name(id=name):
                return (indices or {}).get(name, Symbol(name))
            case ast.UnaryOp(op=ast.USub()):
                return -build(node.operand)
            case ast.BinOp(op=ast.Add() | ast.Sub()):  # In a loop, as a sum may be long.
                terms = []
                while isinstance(node, ast.BinOp) and isinstance(node.op, ast.Add | ast.Sub):
                    terms.append(build(node.right) * (1 if isinstance(node.op, ast.Add) else -1))
                    node = node.left
                return total([build(node), *reversed(terms)])
            case ast.BinOp() if type(node.op) in _OPERATORS:
                return _OPERATORS[type(node.op)](build(node.left), build(node.right))  # type: ignore[operator]
            case ast.Call(func=ast.Name(id="min" | "max" | "broadcast" as name), args=[_, *_]):
                return FUNCTIONS[name](*map(build, node.args))  # type: ignore[operator]
        raise SyntaxError

    try:
        return build(ast.parse(text.strip(), mode="eval").body)
    except SyntaxError:
        raise ModelError(f"{text!r} is not a dimension") from None
    except RecursionError:
        raise UnsupportedError(f"the formula of a size has too many terms: {text[:60]}…") from None


def symbol_name(label: str, taken: Container[str]) -> str:
    """An unused identifier that resembles `label` and cannot be read as anything else."""
    name = re.sub(r"\W+", "_", label, flags=re.ASCII)[:40]
    if not name.isidentifier() or keyword.iskeyword(name) or re.fullmatch(r"i\d+", name):
        name = "d_" + name
    while name in taken:
        name += "_"
    return name
