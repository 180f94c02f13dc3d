"""Rewrites a function so that its control flow goes through a `Frame`.

    def f(x):                   def f(x):
        for i in range(9):          flow = Frame(lambda: (x, i))
            if x[i] < 0:            def body(item):
                break                   nonlocal x, i
            x = g(x)                    i = item
        return x                        def then(): flow.leave()
                                        def otherwise(): nonlocal x; x = g(x)
                                        flow.branch(x[i] < 0, then, otherwise)
                                    flow.iterate(flow.lazy(range)(9), body)
                                    return x

The variables become cells, which the frame can read and set. A jump sets a flag, and the statements
after one that may have jumped are a branch on that flag. The new code keeps the old line numbers.
"""

import ast
import dis
import types
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import lru_cache
from typing import Any, NamedTuple

from tenjit.jit.numpy.flow import source
from tenjit.jit.numpy.flow.frame import Frame
from tenjit.jit.numpy.flow.liveness import (
    Liveness,
    Names,
    declared,
    own_nodes,
    parameters,
    stores,
    updates,
)
from tenjit.jit.numpy.flow.loops import Site

#: The names of the function's own frame, and of the one that it was defined under.
_FLOW, _OUTER = "<flow>", "<outer flow>"
_BODIES = "<then>", "<else>", "<body>", "<rest>"
_JUMPS = ast.Break, ast.Continue, ast.Return
_LOOPS = ast.For, ast.While
_JUMPLESS = ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef, ast.expr
#: These are classes, so they can have no stand-in. It is their calls that are replaced.
_CONVERSIONS = {"bool", "int", "float", "complex"}
_FOLDS = {"sum", "min", "max", "any", "all"}
_ITERATORS = {"enumerate", "zip", "reversed", "product"}
_WORTH_REWRITING = {
    *dis.hasjrel,
    dis.opmap["UNARY_NOT"],
    dis.opmap["IS_OP"],
    dis.opmap["CONTAINS_OP"],
}


class Rewritten(NamedTuple):
    code: types.CodeType
    #: The frame that the code finds in the one free variable that the original lacks.
    root: Frame

    def closure(self, cells: dict[str, types.CellType]) -> tuple[types.CellType, ...]:
        ours = types.CellType(self.root)
        return tuple(cells.get(name, ours) for name in self.code.co_freevars)


def rewritten(code: types.CodeType) -> Rewritten | None:
    """The rewritten code, or None if it needs no rewriting or cannot have it."""
    return _rewritten(code, code.co_filename)  # Equal code may come from two files.


@lru_cache(maxsize=1 << 10)
def _rewritten(code: types.CodeType, _: str) -> Rewritten | None:
    with suppress(SyntaxError, RecursionError):
        if any(map(_has_control_flow, source.nested(code))) and (found := source.find(code)):
            root = Frame([])
            function = _Rewriter(root.sites, found.class_name).function(found.function)
            return Rewritten(_compiled(function, found.class_name, code), root)
    return None


def _has_control_flow(code: types.CodeType) -> bool:
    opcodes = code.co_code[::2]
    return not (_WORTH_REWRITING.isdisjoint(opcodes) and _CONVERSIONS.isdisjoint(code.co_names))


def _compiled(function: Any, class_name: str | None, like: types.CodeType) -> types.CodeType:
    """Compile `function` where it has the same free variables and private names as `like`."""
    class_name, free = class_name or "_", [*like.co_freevars, _OUTER]
    if isinstance(function, ast.FunctionDef):
        function.decorator_list = vars(function)["type_params"] = []
    holder: Any = ast.parse(f"def outer():\n global {class_name}\n class {class_name}: pass").body[
        0
    ]
    holder.args.args = [ast.arg(name) for name in free]
    holder.body[1].body = [function if isinstance(function, ast.stmt) else ast.Expr(function)]
    holder.body = holder.body[class_name in free :]
    module = ast.fix_missing_locations(ast.Module([holder], []))
    members = source.compiled(module, like.co_filename, like.co_flags)[2].co_consts
    code = [each for each in members if isinstance(each, types.CodeType)][-1]
    return _named_as(code, like).replace(co_qualname=like.co_qualname)


def _named_as(code: types.CodeType, like: types.CodeType, outer: str = "") -> types.CodeType:
    """Give each body the name of its function, for tracebacks. And have it name `type` if the
    whole did: see `unwrap_scalar_type`."""
    name = outer if code.co_name in _BODIES else code.co_name
    parts = (_named_as(x, like, name) if type(x) is types.CodeType else x for x in code.co_consts)
    names = (*code.co_names, "type") if "type" in like.co_names else code.co_names
    return code.replace(co_name=name, co_consts=tuple(parts), co_names=names)


def _name(name: str) -> ast.Name:
    return ast.Name(name, ast.Load())


def _arguments(*names: str) -> ast.arguments:
    return ast.arguments([], [ast.arg(name) for name in names], None, [], [], None, [])


def _lambda(body: ast.expr, *names: str) -> ast.expr:
    return ast.copy_location(ast.Lambda(_arguments(*names), body), body)


def _is_constant(node: ast.expr, *values: Any) -> bool:
    return isinstance(node, ast.Constant) and any(node.value is value for value in values)


def _jumps(nodes: Iterable[ast.AST], kinds: Any = _JUMPS) -> bool:
    """Whether a jump of these kinds may leave the statements `nodes`."""
    for node in nodes:
        if isinstance(node, kinds):
            return True
        if isinstance(node, _LOOPS):
            returns = issubclass(ast.Return, kinds) and _jumps(node.body, ast.Return)
            if returns or _jumps(node.orelse, kinds):
                return True
        elif not isinstance(node, _JUMPLESS) and _jumps(ast.iter_child_nodes(node), kinds):
            return True
    return False


def _always_jumps(block: Sequence[ast.stmt]) -> bool:
    match block:
        case [*_, ast.If() as last]:
            return _always_jumps(last.body) and _always_jumps(last.orelse)
    return bool(block) and isinstance(block[-1], _JUMPS)


def _nest_after_jumps(block: list[ast.stmt]) -> None:
    """Make what follows `if c: return` its `else`, so that one branch does for both."""
    for position, node in enumerate(block):
        if isinstance(node, ast.If):
            pairs = (node.body, node.orelse), (node.orelse, node.body)
            if going_on := [other for side, other in pairs if _always_jumps(side)]:
                going_on[0] += block[position + 1 :]
                del block[position + 1 :]
        if isinstance(node, ast.If | ast.For | ast.While):
            _nest_after_jumps(node.body)
            _nest_after_jumps(node.orelse)


def _must_stay_whole(function: Any, body: Sequence[ast.AST]) -> bool:
    """Whether the function could tell that its bodies have become functions."""
    outer = declared(body, ast.Global)
    for node in own_nodes(body):
        match node:
            case ast.Yield() | ast.YieldFrom() | ast.Await():
                return True
            case ast.Name("eval" | "exec" | "UnboundLocalError"):
                return True
            case ast.Call(ast.Name("locals" | "vars" | "dir"), []):
                return True
            case ast.Try() | ast.TryStar() if _jumps(node.finalbody):
                return True
            case ast.NamedExpr() if isinstance(function, ast.Lambda) or node.target.id in outer:
                return True
    return isinstance(function, ast.AsyncFunctionDef)


class _Rewriter(ast.NodeTransformer):
    """Rewrites one scope. In one that has to stay whole, it only hooks the reads of variables."""

    def __init__(
        self,
        sites: list[Any],
        class_name: str | None,
        flow: str = _OUTER,
        unsure: Names = frozenset(),
    ) -> None:
        """`sites` collects the liveness that the frame is told by number. The `unsure` variables
        may be bound on some paths only."""
        self._sites, self._class_name, self._flow, self._unsure = sites, class_name, flow, unsure
        self._is_whole, self._returns_by_flag = True, False
        self._globals: Names = frozenset()
        self._self: list[str] = []

    def _inner(self, class_name: str | None = None) -> "_Rewriter":
        return _Rewriter(self._sites, class_name or self._class_name, self._flow, self._unsure)

    def function(self, node: Any) -> Any:
        """Rewrite the body of a function or a lambda."""
        is_lambda = isinstance(node, ast.Lambda)
        self._is_whole = _must_stay_whole(node, [node.body] if is_lambda else node.body)
        self._self = parameters(node)[:1]
        if is_lambda:
            node.body = self.visit(node.body)
        elif self._is_whole:
            node.body = self._block(node.body)
        else:
            node.body = self._with_frame(node)
        return node

    def _with_frame(self, node: ast.FunctionDef) -> list[ast.stmt]:
        body = node.body
        compound = (x for x in own_nodes(body) if isinstance(x, (ast.If, *_LOOPS)))
        self._returns_by_flag = _jumps(compound, ast.Return)
        if self._returns_by_flag and not isinstance(body[-1], ast.Return):
            body.append(ast.copy_location(ast.Return(None), body[-1]))
        _nest_after_jumps(body)
        self._globals, shared = declared(body, ast.Global), declared(body, ast.Nonlocal)
        self._liveness = Liveness(body)
        moved = (x for x in own_nodes(body) if isinstance(x, (ast.If, ast.NamedExpr, *_LOOPS)))
        later = body[next((n + 1 for n, x in enumerate(body) if _jumps([x])), len(body)) :]
        changed = stores([*moved, *later]) - self._globals - shared
        changed = frozenset(x for x in changed if not x.startswith("__"))  # Mangled.
        unsure = changed.difference(parameters(node))
        self._unsure |= unsure
        variables = _lambda(ast.Tuple([*map(_name, sorted(changed))], ast.Load()))
        made = self._call("enter", variables, self._site(unsure))
        self._flow = _FLOW if self._flow == _OUTER else f"<{self._flow}>"
        local = stores(body) - self._globals - shared
        start: list[ast.stmt] = [
            *self._declarations(self._globals, shared),
            *(
                ast.AnnAssign(ast.Name(x, ast.Store()), ast.Constant(0), None, 1)
                for x in sorted(local)
            ),
            ast.Assign([ast.Name(self._flow, ast.Store())], made),
        ]
        body = self._block(body)
        if self._returns_by_flag:
            body.append(ast.copy_location(ast.Return(self._call("result")), node.body[-1]))
        return [*(ast.copy_location(each, node.body[0]) for each in start), *body]

    @staticmethod
    def _declarations(globals: Names, shared: Names) -> list[ast.stmt]:
        pairs = (ast.Global, globals), (ast.Nonlocal, shared)
        return [kind(sorted(names)) for kind, names in pairs if names]

    def _call(self, method: str, *args: ast.expr) -> ast.expr:
        return ast.Call(ast.Attribute(_name(self._flow), method, ast.Load()), [*args], [])

    def _expression(self, at: ast.AST, method: str, *args: ast.expr) -> ast.expr:
        call: Any = self._call(method, *args)
        for part in (
            call,
            call.func,
        ):  # Python gives a call of a method the line where its name ends.
            part.lineno = part.end_lineno = at.lineno  # type: ignore[attr-defined]
            part.col_offset = part.end_col_offset = at.col_offset  # type: ignore[attr-defined]
        return call

    def _statement(self, at: ast.AST, method: str, *args: ast.expr) -> ast.stmt:
        return ast.copy_location(ast.Expr(self._expression(at, method, *args)), at)

    def _site(self, live: Any) -> ast.expr:
        self._sites.append(live)
        return ast.Constant(len(self._sites) - 1)

    # Statements

    def _block(self, block: Sequence[ast.stmt]) -> list[ast.stmt]:
        """Rewrite statements. Those after one that may jump run only if it did not."""
        done: list[ast.stmt] = []
        for position, node in enumerate(block):
            may_jump = not self._is_whole and self._may_jump([node])
            made = self.visit(node)
            done += made if isinstance(made, list) else [made]
            if may_jump and not isinstance(node, _JUMPS) and (rest := block[position + 1 :]):
                return [*done, *self._unless_jumped(rest)]
            if may_jump:
                break
        return done

    def _may_jump(self, block: Sequence[ast.stmt]) -> bool:
        return _jumps(block, _JUMPS if self._returns_by_flag else (ast.Break, ast.Continue))

    def _unless_jumped(self, block: Sequence[ast.stmt]) -> list[ast.stmt]:
        site = self._site(self._liveness.statements[block[-1]])
        return [
            self._body("<rest>", block),
            self._statement(block[0], "go_on", _name("<rest>"), site),
        ]

    def _body(self, name: str, block: Sequence[ast.stmt], target: Any = None) -> ast.stmt:
        """The function `name`, which runs `block` after it binds its argument to `target`."""
        bound = stores([*block, target] if target else block)
        body = self._declarations(self._globals, bound - self._globals)
        if target:
            body.append(
                ast.copy_location(ast.Assign([self.visit(target)], _name("<item>")), target)
            )
        function: Any = ast.parse("def f(): pass").body[0]
        function.name, function.args = name, _arguments(*["<item>"] * bool(target))
        function.body = [*body, *self._block(block)] or [ast.Pass()]
        return ast.copy_location(function, block[0]) if block else function

    def visit_If(self, node: ast.If) -> Any:
        if self._is_whole:
            return self.generic_visit(node)
        sides = self._body("<then>", node.body), self._body("<else>", node.orelse)
        given = self._test(node.test), _name("<then>"), _name("<else>")
        site = self._site(self._liveness.statements[node])
        return [*sides, self._statement(node, "branch", *given, site)]

    def visit_For(self, node: ast.For | ast.While) -> Any:
        if self._is_whole:
            return self.generic_visit(node)
        is_endless = isinstance(node, ast.While) and _is_constant(node.test, True, 1)
        only_returns = is_endless and not _jumps(node.body, ast.Break)
        catches = any(isinstance(x, ast.ExceptHandler) for x in own_nodes(node.body))
        changes = stores(node.body), updates(node.body)
        site = self._site(Site(self._liveness.loops[node], only_returns, catches, *changes))
        if isinstance(node, ast.For):
            method, header = "iterate", self._iterable(node.iter)
        else:
            method, header = "repeat", _lambda(self._test(node.test))
        made = [self._body("<body>", node.body, getattr(node, "target", None))]
        made += [self._body("<else>", node.orelse)] if node.orelse else []
        otherwise = _name("<else>") if node.orelse else ast.Constant(None)
        return [*made, self._statement(node, method, header, _name("<body>"), otherwise, site)]

    visit_While = visit_For

    def visit_Break(self, node: ast.Break) -> Any:
        return node if self._is_whole else self._statement(node, "leave")

    def visit_Continue(self, node: ast.Continue) -> Any:
        return node if self._is_whole else self._statement(node, "skip")

    def visit_Return(self, node: ast.Return) -> Any:
        self.generic_visit(node)
        if not self._returns_by_flag:
            return node
        return self._statement(node, "give", node.value or ast.Constant(None))

    def visit_Raise(self, node: ast.Raise) -> Any:
        if node.exc and not self._is_whole:
            text = ast.Constant(", ".join(map(ast.unparse, getattr(node.exc, "args", ()))))
            made = self.visit(node.exc)
            kind = made.func if isinstance(made, ast.Call) else made
            node.exc = self._expression(node, "exception", _lambda(made), _lambda(kind), text)
            node.cause = node.cause and self.visit(node.cause)
            return node
        return self.generic_visit(node)

    def visit_Assert(self, node: ast.Assert) -> Any:
        if self._is_whole or not __debug__:
            return self.generic_visit(node)
        text = ast.Constant(ast.unparse(node.msg or node.test))
        message = _lambda(self.visit(node.msg)) if node.msg else ast.Constant(None)
        return self._statement(node, "insist", self._test(node.test), message, text)

    def visit_Try(self, node: ast.Try | ast.TryStar) -> Any:
        if self._is_whole:
            return self.generic_visit(node)
        guards = self._may_jump(node.body) and node.orelse
        node.orelse = self._unless_jumped(node.orelse) if guards else self._block(node.orelse)
        node.body, node.finalbody = self._block(node.body), self._block(node.finalbody)
        for handler in node.handlers:
            handler.type = handler.type and self.visit(handler.type)
            handler.body = [self._statement(handler, "resume"), *self._block(handler.body)]
        return node

    visit_TryStar = visit_Try

    def visit_With(self, node: ast.With) -> Any:
        node.items, node.body = [*map(self.visit, node.items)], self._block(node.body)
        return node

    def visit_Match(self, node: ast.Match) -> Any:
        self.generic_visit(node)
        node.subject = self._expression(node.subject, "subject", node.subject)
        return node

    def visit_match_case(self, node: ast.match_case) -> Any:
        node.guard, node.body = node.guard and self.visit(node.guard), self._block(node.body)
        return node

    def visit_Global(self, node: ast.Global | ast.Nonlocal) -> Any:
        return node if self._is_whole else ast.copy_location(ast.Pass(), node)

    visit_Nonlocal = visit_Global

    def visit_AnnAssign(self, node: ast.AnnAssign) -> Any:
        if self._is_whole:
            node.value = node.value and self.visit(node.value)
            return node
        if node.value is None:
            return ast.copy_location(ast.Pass(), node)
        return ast.copy_location(
            ast.Assign([self.visit(node.target)], self.visit(node.value)), node
        )

    def visit_AugAssign(self, node: ast.AugAssign) -> Any:
        return [*self._settled([node.target]), self.generic_visit(node)]

    def visit_Delete(self, node: ast.Delete) -> Any:
        return [*self._settled(node.targets), self.generic_visit(node)]

    def _settled(self, targets: Iterable[ast.expr]) -> list[ast.stmt]:
        """`x = x` for each variable among `targets`, as Python is about to read it with no hook."""
        names = (x for x in targets if isinstance(x, ast.Name) and x.id in self._unsure)
        pairs = ((x, self.visit(ast.copy_location(_name(x.id), x))) for x in names)
        return [
            ast.copy_location(ast.Assign([ast.Name(x.id, ast.Store())], y), x) for x, y in pairs
        ]

    # Nested scopes

    def visit_FunctionDef(self, node: Any) -> Any:
        node.args = self.visit(node.args)
        if not isinstance(node, ast.Lambda):
            node.decorator_list = [*map(self.visit, node.decorator_list)]
        return self._inner().function(node)

    visit_AsyncFunctionDef = visit_Lambda = visit_FunctionDef

    def visit_arg(self, node: ast.arg) -> Any:
        return node

    def visit_ClassDef(self, node: ast.ClassDef) -> Any:
        return self._inner(node.name).generic_visit(node)

    # Expressions

    def visit_Name(self, node: ast.Name) -> Any:
        if isinstance(node.ctx, ast.Load) and node.id in self._unsure:
            return self._expression(node, "read", node)
        return node

    def _test(self, node: ast.expr) -> ast.expr:
        """Rewrite an expression of which only the truth counts."""
        if isinstance(node, ast.BoolOp):
            return self._logical(node, lambda x: self._expression(x, "truth", self._test(x)))
        return self.visit(node)

    def _logical(self, node: ast.BoolOp, visit: Callable[[ast.expr], ast.expr]) -> ast.expr:
        method = "both" if isinstance(node.op, ast.And) else "either"
        result, *rest = map(visit, node.values)
        for operand in rest:
            result = self._expression(node, method, result, _lambda(operand))
        return result

    def visit_BoolOp(self, node: ast.BoolOp) -> Any:
        return self.generic_visit(node) if self._is_whole else self._logical(node, self.visit)

    def visit_UnaryOp(self, node: ast.UnaryOp) -> Any:
        if self._is_whole or not isinstance(node.op, ast.Not):
            return self.generic_visit(node)
        return self._expression(node, "negate", self._test(node.operand))

    def visit_IfExp(self, node: ast.IfExp) -> Any:
        if self._is_whole:
            return self.generic_visit(node)
        sides = (_lambda(self.visit(side)) for side in (node.body, node.orelse))
        return self._expression(node, "choose", self._test(node.test), *sides)

    def visit_Compare(self, node: ast.Compare) -> Any:
        self.generic_visit(node)
        if len(node.ops) == 1:
            return self._comparison(node, node.left, node.ops[0], node.comparators[0])
        if self._is_whole:
            return node
        links = []
        for op, right in zip(node.ops, node.comparators):
            compare = self._comparison(node, _name("<left>"), op, _name("<right>"))
            links += [_lambda(compare, "<left>", "<right>"), _lambda(right)]
        return self._expression(node, "chain", node.left, *links)

    def _comparison(self, at: ast.Compare, left: ast.expr, op: ast.cmpop, right: ast.expr) -> Any:
        if isinstance(op, ast.Is | ast.IsNot):
            made = self._expression(at, "identical", left, right)
        elif isinstance(op, ast.In | ast.NotIn) and isinstance(right, ast.Tuple | ast.List):
            made = self._expression(at, "among", left, right)
        else:
            return ast.copy_location(ast.Compare(left, [op], [right]), at)
        return made if isinstance(op, ast.Is | ast.In) else self._expression(at, "negate", made)

    def visit_NamedExpr(self, node: ast.NamedExpr) -> Any:
        if self._is_whole:
            return self.generic_visit(node)
        variable = _lambda(ast.copy_location(_name(node.target.id), node))
        return self._expression(node, "assign", variable, self.visit(node.value))

    def visit_Call(self, node: ast.Call) -> Any:
        name = getattr(node.func, "id", None)
        match node:
            case ast.Call(
                args=[ast.GeneratorExp(generators=[clause]) as items, *rest], keywords=[]
            ):
                if name in _FOLDS and not (self._is_whole or clause.is_async or stores([items])):
                    return self._fold(node, items.elt, clause, rest)
        self.generic_visit(node)
        if name == "super" and not node.args and self._self and self._class_name:
            node.args = [_name("__class__"), _name(self._self[0])]
        elif name in _CONVERSIONS:
            node.func = self._expression(node, "conversion", node.func)
        return node

    def _fold(
        self, call: ast.Call, element: ast.expr, clause: ast.comprehension, rest: list[ast.expr]
    ) -> ast.expr:
        """Rewrite `sum(element for target in iterable if test)` or its like, to run as a loop."""

        def of_item(value: ast.expr) -> ast.expr:
            only = ast.comprehension(clause.target, ast.Tuple([_name("<item>")], ast.Load()), [], 0)
            one = ast.Subscript(ast.ListComp(value, [only]), ast.Constant(0), ast.Load())
            return _lambda(ast.copy_location(one, value), "<item>")

        tests = clause.ifs[0] if len(clause.ifs) == 1 else ast.BoolOp(ast.And(), clause.ifs)
        test = (
            of_item(self._test(ast.copy_location(tests, call)))
            if clause.ifs
            else ast.Constant(None)
        )
        given = (
            self.visit(call.func),
            self._iterable(clause.iter),
            of_item(self.visit(element)),
            test,
        )
        return self._expression(call, "fold", *given, *map(self.visit, rest))

    def _iterable(self, node: ast.expr) -> ast.expr:
        """Rewrite what a `for` runs over, so that `range` and its like need no constants."""
        if not isinstance(node, ast.Call):
            return self.visit(node)
        name = getattr(node.func, "id", None) or getattr(node.func, "attr", None)
        if name not in _ITERATORS and "range" not in str(name) and name not in ("ndindex", "count"):
            return self.visit(node)
        node.func = self._expression(node, "lazy", self.visit(node.func))
        node.args = [*map(self._iterable if name in _ITERATORS else self.visit, node.args)]
        node.keywords = [*map(self.visit, node.keywords)]
        return node
