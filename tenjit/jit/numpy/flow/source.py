"""Finds the syntax tree of a function, and proves that it is the one that was compiled.

The file may have been edited since it was imported, or an import hook may have changed the code. So
the text is compiled again, and counts only if that gives the same code object.
"""

import __future__

import ast
import copy
import dis
import linecache
import sys
import types
import warnings
from collections.abc import Iterator
from functools import lru_cache
from typing import Any, NamedTuple, TypeAlias

Function: TypeAlias = ast.FunctionDef | ast.Lambda

_FUTURE = __future__.annotations.compiler_flag
_NAMING = {*dis.hasname, *dis.haslocal, *dis.hasfree}


class Source(NamedTuple):
    function: Function
    #: The innermost class around it, which mangles its private names.
    class_name: str | None


def find(code: types.CodeType) -> Source | None:
    """A private copy of the syntax tree of `code`, or None if its text is missing or differs."""
    text = "".join(linecache.getlines(code.co_filename)) or _command(code)
    if (tree := _parsed(text)) is None:
        return None
    for statement in tree.body:
        if not _first_line(statement) <= code.co_firstlineno <= (statement.end_lineno or 0):
            continue
        found = [each for each in _functions(statement, None) if _may_be(each.function, code)]
        # A notebook compiles each statement of a cell alone, which changes a few instructions.
        if found and any(_compiles_to(part, code, statement) for part in (tree, statement)):
            return copy.deepcopy(found[-1])
    return None


def _command(code: types.CodeType) -> str:
    """The text of `python -c`, if `code` may be a part of it."""
    is_command = code.co_filename == "<string>" and "-c" in sys.orig_argv[:-1]
    return sys.orig_argv[sys.orig_argv.index("-c") + 1] if is_command else ""


def compiled(module: ast.Module, filename: str, flags: int) -> list[types.CodeType]:
    """All the code in `module`. `flags` are those of a code object, for its `__future__`."""
    with warnings.catch_warnings(action="ignore"):  # The import has given them already.
        return [*nested(compile(module, filename, "exec", flags & _FUTURE, dont_inherit=True))]


def nested(code: types.CodeType) -> Iterator[types.CodeType]:
    """`code`, and the code of all that is defined in it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from nested(constant)


@lru_cache(maxsize=32)
def _parsed(text: str) -> ast.Module | None:
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.parse(text)
    except (SyntaxError, ValueError, RecursionError):
        return None


def _first_line(node: Any) -> int:
    return min(each.lineno for each in (node, *getattr(node, "decorator_list", ())))


def _functions(node: ast.AST, class_name: str | None) -> Iterator[Source]:
    """The functions in `node`, outer ones first."""
    if isinstance(node, Function):
        yield Source(node, class_name)
    for child in ast.iter_child_nodes(node):
        is_member = isinstance(node, ast.ClassDef) and child in node.body
        yield from _functions(child, node.name if is_member else class_name)  # type: ignore[attr-defined]


def _may_be(function: Function, code: types.CodeType) -> bool:
    if _first_line(function) != code.co_firstlineno:
        return False
    if isinstance(function, ast.FunctionDef):
        return function.name == code.co_name
    # One line may have several lambdas: the innermost one that holds all the instructions is it.
    body: Any = function.body
    start, end = (body.lineno, body.col_offset), (body.end_lineno, body.end_col_offset)
    spans = [at for _, at in _uses(code) if at.col_offset is not None and at.end_col_offset]
    inside = (start <= (at[0], at[2]) and (at[1], at[3]) <= end for at in spans)
    return code.co_name == "<lambda>" and bool(spans) and all(inside)


def _uses(code: types.CodeType) -> Iterator[tuple[str, Any]]:
    """The names, constants and operators of the code, each with its place in the text."""
    for step in dis.get_instructions(code):
        is_constant = step.opname == "LOAD_CONST" and step.argval is not None
        if is_constant and isinstance(step.argval, types.CodeType):
            yield step.argval.co_name, step.positions
        elif is_constant or step.opcode in _NAMING or step.opname.endswith("_OP"):
            yield f"{step.opname} {step.argrepr}", step.positions


@lru_cache(maxsize=32)
def _compiled_part(part: ast.AST, filename: str, future: int) -> list[types.CodeType]:
    module = part if isinstance(part, ast.Module) else ast.Module([part], [])  # type: ignore[list-item]
    try:
        return compiled(module, filename, future)
    except SyntaxError:  # Such as a notebook's `await`.
        return []


def _compiles_to(part: ast.AST, code: types.CodeType, statement: ast.stmt) -> bool:
    candidates = _compiled_part(part, code.co_filename, code.co_flags & _FUTURE)
    if code in candidates:
        return True
    if not any("@pytest_ar" in each.co_names for each in nested(code)):
        return False
    # pytest has put its own code in place of each `assert`, so compare the rest.
    asserts: Any = (node for node in ast.walk(statement) if isinstance(node, ast.Assert))
    skipped = {None, *(n for node in asserts for n in range(node.lineno, node.end_lineno + 1))}

    def outline(code: types.CodeType) -> set[tuple[str, Any]]:
        uses = (use for each in nested(code) for use in _uses(each))
        return {use for use in uses if use[1].lineno not in skipped}

    alike = (each for each in candidates if each.co_firstlineno == code.co_firstlineno)
    return outline(code) in map(outline, alike)
