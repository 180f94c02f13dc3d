"""Which of a function's variables may still be read, at each statement that paths meet after.

A variable that is dead there needs no merging, so a temporary may have any type in a body, and is
not carried round the loop.
"""

import ast
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from typing import NamedTuple, TypeAlias

Names: TypeAlias = frozenset[str]

FUNCTIONS = ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda
_SCOPES = *FUNCTIONS, ast.ClassDef
_NONE: Names = frozenset()


class Live(NamedTuple):
    """The live variables after a statement, for each way in which it may end."""

    after: Names
    on_continue: Names = _NONE
    on_break: Names = _NONE
    on_return: Names = _NONE


class LoopLive(NamedTuple):
    #: After the whole statement.
    outer: Live
    #: Where an iteration begins, and where the last one has ended.
    at_entry: Names
    at_exit: Names

    @property
    def between_iterations(self) -> Live:
        inside = self.at_entry | self.at_exit
        return Live(inside, inside, self.outer.after, self.outer.on_return)


def own_nodes(nodes: Iterable[ast.AST]) -> Iterator[ast.AST]:
    """`nodes` and all in them that runs in their scope, but for comprehensions' targets."""
    for node in nodes:
        yield node
        children: Iterable[ast.AST] = ast.iter_child_nodes(node)
        if isinstance(node, _SCOPES):
            body = node.body if isinstance(node.body, list) else [node.body]
            children = (child for child in children if child not in body)
        elif isinstance(node, ast.comprehension):
            children = node.iter, *node.ifs
        yield from own_nodes(children)


def stores(nodes: Iterable[ast.AST]) -> Names:
    """The names that `nodes` bind or delete."""
    found = set()
    for node in own_nodes(nodes):
        match node:
            case ast.Name(ctx=ast.Store() | ast.Del()):
                found.add(node.id)
            case ast.alias():
                found.add(node.asname or node.name.partition(".")[0])
            case ast.MatchMapping(rest=str(name)):
                found.add(name)
            case ast.AST(name=str(name)) if not type(node).__name__.startswith(("Type", "Param")):  # type: ignore[misc]
                found.add(name)  # A definition, an `except` clause or a pattern.
    return frozenset(found)


def updates(nodes: Iterable[ast.AST]) -> Names:
    """The names `x` that `nodes` use as in `x += y` or `x[i] = y`, and bind in no other way."""
    found, plain, augmented = set[str](), set[str](), set[ast.AST]()
    for node in own_nodes(nodes):
        match node:
            case ast.AugAssign(ast.Name(name)) | ast.Subscript(ast.Name(name), ctx=ast.Store()):
                found.add(name)
                augmented.add(getattr(node, "target", node))
            case ast.Name(name, ast.Store()) if node not in augmented:
                plain.add(name)
    return frozenset(found - plain)


def declared(nodes: Iterable[ast.AST], kind: type[ast.Global | ast.Nonlocal]) -> Names:
    return frozenset(name for x in own_nodes(nodes) if isinstance(x, kind) for name in x.names)


def parameters(function: ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda) -> list[str]:
    args = function.args
    every = *args.posonlyargs, *args.args, args.vararg, *args.kwonlyargs, args.kwarg
    return [arg.arg for arg in every if arg]


def _loads(node: ast.AST | None) -> Names:
    """The names that `node` may read, also from a nested scope."""
    if node is None:
        return _NONE
    found = _NONE.union(*map(_loads, ast.iter_child_nodes(node)))
    match node:
        case ast.Name(ctx=ast.Load() | ast.Del(), id=name) | ast.AugAssign(ast.Name(id=name)):
            return found | {name}
        case ast.Nonlocal():
            return frozenset(node.names)
        case ast.FunctionDef() | ast.AsyncFunctionDef() | ast.Lambda():
            body = node.body if isinstance(node.body, list) else [node.body]
            local = (stores(body) - declared(body, ast.Nonlocal)).union(parameters(node))
            outside = node.args, *getattr(node, "decorator_list", ())
            return (found - local).union(*map(_loads, outside))
        case ast.ListComp() | ast.SetComp() | ast.DictComp() | ast.GeneratorExp():
            targets = stores(each.target for each in node.generators)
            return found - targets | _loads(node.generators[0].iter)
    return found


def _captured(body: Sequence[ast.stmt]) -> Names:
    """The names that a closure may read at any later time."""
    nodes = [*own_nodes(body)]
    calls = (x for x in nodes if isinstance(x, ast.Call) and isinstance(x.func, ast.Name))
    consumed = {id(arg) for x in calls if x.func.id in _CONSUMERS for arg in x.args}  # type: ignore[attr-defined]
    closures = (x for x in nodes if isinstance(x, (*_SCOPES, ast.GeneratorExp)))
    return _NONE.union(*(_loads(x) for x in closures if id(x) not in consumed))


#: The builtins that exhaust a generator expression at once.
_CONSUMERS = {"sum", "min", "max", "any", "all", "tuple", "list", "sorted", "set", "dict"}


class Liveness:
    """The analysis of one function's body. It may find too much live, but never too little."""

    def __init__(self, body: Sequence[ast.stmt]) -> None:
        self.statements: dict[ast.stmt, Live] = {}
        self.loops: dict[ast.stmt, LoopLive] = {}
        self._loads = cache(_loads)
        captured = _captured(body)
        self._block(body, Live(captured, captured, captured, captured))

    def _block(self, block: Sequence[ast.stmt], live: Live) -> Names:
        """What is live before `block`. What a `return` keeps alive is so everywhere."""
        for statement in reversed(block):
            self.statements[statement] = live
            live = live._replace(after=self._statement(statement, live) | live.on_return)
        return live.after

    def _statement(self, node: ast.stmt, live: Live) -> Names:
        match node:
            case ast.If():
                sides = self._block(node.body, live) | self._block(node.orelse, live)
                return self._loads(node.test) | sides
            case ast.For() | ast.While():
                return self._loop(node, live)
            case ast.Break():
                return live.on_break
            case ast.Continue():
                return live.on_continue
            case ast.Return() | ast.Raise():
                return self._loads(node)
            case ast.Assign() | ast.AnnAssign(value=ast.expr()):
                targets = node.targets if isinstance(node, ast.Assign) else [node.target]
                return live.after - stores(targets) | self._loads(node)
            case ast.FunctionDef() | ast.ClassDef():
                return live.after - {node.name} | self._loads(node)
            case ast.Import() | ast.ImportFrom():
                return live.after - stores([node])
            case ast.Try() | ast.TryStar() | ast.With() | ast.Match():
                return self._compound(node, live)
        return live.after | self._loads(node)

    def _loop(self, node: ast.For | ast.While, live: Live) -> Names:
        is_for = isinstance(node, ast.For)
        targets = stores([node.target]) if isinstance(node, ast.For) else _NONE
        reads = self._loads(node.target if isinstance(node, ast.For) else node.test)
        done = self._block(node.orelse, live)

        def entry(head: Names) -> Names:
            return self._block(node.body, Live(head, head, live.after, live.on_return))

        head = entry(done) - targets | reads | done | live.on_return
        at_entry = entry(head) - targets | live.on_return | (reads if is_for else _NONE)
        self.loops[node] = LoopLive(live, at_entry, done | live.after)
        return head | self._loads(getattr(node, "iter", None))

    def _compound(self, node: ast.Try | ast.TryStar | ast.With | ast.Match, live: Live) -> Names:
        """Control may leave a `try` or a `with` anywhere, so what follows is live throughout."""
        if isinstance(node, ast.Match):
            blocks = [case.body for case in node.cases]
        elif isinstance(node, ast.With):
            blocks, live = [node.body], Live(*(names | live.after for names in live))
        else:
            rest = [node.finalbody, *(handler.body for handler in node.handlers)]
            later = _NONE.union(*map(self._loads, (*node.handlers, *node.finalbody)), *live)
            blocks, live = [node.body, node.orelse, *rest], Live(later, later, later, later)
            live = live._replace(after=later.union(*map(self._loads, node.orelse)))
        headers = [*getattr(node, "items", ()), getattr(node, "subject", None)]
        headers += (
            part for case in getattr(node, "cases", ()) for part in (case.pattern, case.guard)
        )
        inside = (self._block(block, live) for block in blocks)
        return live.after.union(*inside, *map(self._loads, headers))
