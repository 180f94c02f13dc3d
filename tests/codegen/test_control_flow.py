"""Branches, loops and sizes that depend on the data, against the same programs in Python."""

import numpy as np
import pytest

import tenjit
from tenjit.dialect import Graph, control, ops
from tenjit.dialect import functions as fn
from tenjit.dialect.control import Iteration
from tenjit.dialect.groups import groups
from tenjit.dialect.interpreter import interpret
from tenjit.dialect.slots import assigned_slots
from tenjit.target import host
from tests.support.harness import GPU, assert_close, compile_graph, random, trace

F, I = np.float32, np.int64  # noqa: E741


@pytest.fixture(params=["cpu", "cuda"])
def target(request):
    return GPU if request.param == "cuda" else host()


def check(target, traced, oracle, types, *calls):
    """The interpreter after every pass, and then the generated code."""
    graph = trace(traced, *types)
    calls = [[np.asarray(x, dtype) for x, (_, dtype) in zip(call, types)] for call in calls]

    def compare(run):
        for call in calls:
            for got, want in zip(run(call), oracle(*call), strict=True):
                assert_close(got, want)

    def interpreted(name):
        if name in ("dce", "own-outputs", "plan-memory"):
            compare(lambda call: interpret(graph, call))

    model = compile_graph(graph, target, after_pass=interpreted)
    compare(model.execute)
    return model


def total(x):
    return fn.reduce(x, "sum", range(x.rank))


def test_a_size_from_data_shapes_what_follows(target):
    def traced(x, sizes):
        rows, columns = control.bind_sizes(sizes * 2, "sizes cannot be negative")
        x.graph.require_at_most(rows, x.shape[0], f"there are not {rows} rows")
        wide = fn.exp(x.narrow(0, 0, rows)).unsqueeze(1).broadcast_to((rows, columns))
        return fn.matmul(wide.move_axis(0, 1), wide), x + 1, total(wide), wide

    def oracle(x, sizes):
        wide = np.repeat(np.exp(x[: sizes[0] * 2, None]), sizes[1] * 2, 1)
        return wide.T @ wide, x + 1, wide.sum(), wide

    calls = [(random(40), sizes) for sizes in ([1, 2], [20, 33], [0, 3], [3, 0], [2, 2])]
    model = check(target, traced, oracle, [(["n"], F), ([2], I)], *calls)
    with pytest.raises(tenjit.InputError, match="sizes cannot be negative"):
        model(random(4), [1, -1])
    with pytest.raises(tenjit.InputError, match=r"not size_0 rows, with n = 4, size_0 = 6"):
        model(random(4), [3, 1])
    with pytest.raises(tenjit.InputError, match=r"2\*\*48"):
        model(random(4), [1, 2**40])
    assert model(random(4), [1, 1])[3].shape == (2, 2)


def test_a_branch_runs_one_side_with_its_own_sizes_and_conditions(target):
    def traced(x, y):
        shared = fn.tanh(x)

        def then():
            return [shared + y, y, fn.concat([x, y], 0)]

        def otherwise():
            inner = control.branch(
                total(y) > 0, lambda: [shared * 2], lambda: [x.slice(0, 1, None)]
            )
            return [inner[0], shared, x]

        results = control.branch(total(x) > 0, then, otherwise)
        return *results, shared - 1, total(results[2])

    def oracle(x, y):
        shared = np.tanh(x)
        if x.sum() > 0:
            results = shared + y, y, np.concatenate([x, y])
        else:
            results = shared * 2 if y.sum() > 0 else x[1:], shared, x
        return *results, shared - 1, results[2].sum()

    calls = [([1, 2], [3, 4]), ([-1, -2], [3, 4, 5]), ([-1, -2, -3], [-1, -1]), ([], [])]
    model = check(target, traced, oracle, [(["n"], F), (["m"], F)], *calls)
    with pytest.raises(tenjit.InputError, match="cannot broadcast"):
        model([1, 2], [3, 4, 5])


def test_a_counted_loop_carries_and_stacks(target):
    weights = random(8, 8) / 3

    def traced(xs, h):
        def body(turn, carries):
            h, before, steps = carries
            new = fn.tanh(
                fn.matmul(h, xs.graph.constant(weights)) + xs.narrow(0, turn, 1).squeeze(0)
            )
            return Iteration([new, h, steps + turn], [new, total(before)])

        last, stacked = control.loop(body, [h, h, xs.graph.constant(0, I)], xs.shape[0])
        return *last, *stacked

    def oracle(xs, h):
        before, states, sums = h, np.zeros(xs.shape, F), np.zeros(len(xs), F)
        for turn, x in enumerate(xs):
            sums[turn] = before.sum()
            h, before = np.tanh(h @ weights + x), h
            states[turn] = h
        return h, before, sum(range(len(xs))), states, sums

    calls = [(random(turns, 3, 8), random(3, 8)) for turns in (5, 0, 1, 2)]
    model = check(target, traced, oracle, [(["t", "b", 8], F), (["b", 8], F)], *calls)
    products = [kernel for kernel in model.profile(*calls[0]) if "matmul" in kernel.name]
    assert [kernel.flops >= 5 * 2 * 3 * 8 * 8 and kernel.seconds > 0 for kernel in products] == [
        True
    ]
    fused = Graph(model.ir("fused"))
    slots, scatters = assigned_slots(fused), [group for group in groups(fused) if group.updated]
    assert [slots[group.updated] == group.slots[0] for group in scatters] == [True, True]


def test_a_loop_ends_by_its_condition_and_its_carries_grow(target):
    def traced(n, limit):
        def body(turn, carries):
            n, seen = carries
            (n,) = control.branch((n & 1).equal(0), lambda: [n / 2], lambda: [n * 3 + 1])
            (digits,), _ = control.loop(
                lambda _, c: Iteration([c[0] + 1], condition=c[0] < turn), [n.like(0)], None, n > 9
            )
            return Iteration([n, fn.concat([seen, n.unsqueeze(0)], 0)], [digits], n > 1)

        (count,) = control.bind_integers(limit)
        last, stacked = control.loop(body, [n, n.unsqueeze(0)], count, n > 1)
        return *last, *stacked

    def oracle(n, limit):
        seen, digits = [n], []
        while n > 1 and len(digits) < limit:
            n = n * 3 + 1 if n % 2 else n // 2
            seen.append(n)
            digits.append(len(digits) + 1 if n > 9 else 0)
        return n, seen, digits

    calls = [(6, 2**63 - 1), (1, 9), (7, 5), (7, -3), (19, 99)]
    check(target, traced, oracle, [([], I), ([], I)], *calls)


def test_rows_whose_size_shows_inside_a_loop_are_stacked(target):
    def traced(lengths):
        def body(turn, _):
            (length,) = control.bind_sizes(lengths.narrow(0, turn, 1), "negative")
            return Iteration([], [fn.iota(lengths.graph, length) + turn])

        return tuple(control.loop(body, [], lengths.shape[0], graph=lengths.graph)[1])

    def oracle(lengths):
        return [np.add.outer(np.arange(len(lengths)), np.arange(lengths.max(initial=0)))]

    model = check(target, traced, oracle, [(["n"], I)], [[3, 3]], [[]], [[40] * 9])
    with pytest.raises(tenjit.InputError, match="iterations differ"):
        model([2, 3])


def test_an_update_is_in_place_only_where_the_operand_dies(target):
    def traced(x, places):
        def put(x, value):
            return fn.put_nd(x, [places], x.like(value).broadcast_to((2, 3)), ops.Scatter("sum"))

        kept = fn.exp(x)
        return put(put(kept, 1), 2) * 2, kept * 3, put(x, 4)

    def oracle(x, places):
        hits = np.bincount(places, minlength=len(x))[:, None]
        return (np.exp(x) + hits * 3) * 2, np.exp(x) * 3, x + hits * 4

    check(target, traced, oracle, [(["n", 3], F), ([2], I)], (random(5, 3), [4, 1]))


def test_each_call_draws_a_seed(target):
    model = compile_graph(trace(lambda x: control.seed(x.graph) + x * 2, ([2], I)), target)
    draws = [model([0, 1]) for _ in range(4)]
    assert len({int(draw[0]) for draw in draws}) == 4
    assert all(draw[1] - draw[0] == 2 for draw in draws)


def test_an_exported_library_gives_outputs_whose_size_shows_late(target, tmp_path):
    def traced(x, length):
        (count,) = control.bind_sizes(length, "the length is negative")
        return total(x), fn.iota(x.graph, count).astype(x.dtype) + total(x), x * 2

    compile_graph(trace(traced, (["n"], F), ([], I)), target).export(tmp_path / "late.so")
    model = tenjit.load(tmp_path / "late.so")
    for size, length in (3, 2), (3, 5000), (3, 0), (4, 7):
        x = random(size)
        for got, want in zip(model(x, length), (x.sum(), np.arange(length) + x.sum(), x * 2)):
            assert_close(got, want)
    with pytest.raises(tenjit.InputError, match="the length is negative"):
        model(x, -1)


def test_an_empty_carry_that_grows_leaves_its_slot_to_a_large_tensor(target):
    def traced(x, empty):
        large = fn.scan(fn.scan(x, "sum", 0), "sum", 0)

        def grow(_, carries):
            return [fn.concat([carries[0], empty], 1)]

        return total(large), *control.for_range(x.graph, (0, 2, 1), grow, [empty])

    def oracle(x, empty):
        return x.cumsum().cumsum().sum(), np.tile(empty, 3)

    check(target, traced, oracle, [([40], np.float64), ([0, 3], F)], (np.ones(40), random(0, 3)))
