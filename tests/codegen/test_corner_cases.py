"""Graphs and sizes at the edges of what the passes and the schedules were written for."""

import numpy as np
import pytest

import tenjit
from tenjit.dialect import functions as fn
from tests.support.harness import assert_close, compile_graph, random, trace


def check(function, *arrays):
    model = tenjit.compile(function, *arrays, cache=False)
    assert_close(model(*arrays), function(*arrays))
    return model


@pytest.mark.parametrize("first", [np.abs, np.cumsum], ids=["pulled", "pushed"])
def test_index_maps_stay_small_in_a_long_chain_of_shuffles(first):
    def shuffles(x):
        x = first(x)
        for _ in range(30):
            x = np.abs(x.reshape(6, 35).T.reshape(10, 21).T) - 1
        return x

    check(shuffles, random(210))


def test_appending_hundreds_of_times():
    def append(x):
        y = x
        for _ in range(400):
            y = np.concatenate([y, x])
        return y

    check(append, random(3))


def test_doubling_by_concatenation_does_not_double_the_code():
    def double(x):
        for _ in range(16):
            x = np.concatenate([x, x])
        return x

    check(double, random(3))


def test_many_parts_are_computed_straight_into_a_stack():
    model = check(lambda x: np.stack([x * n for n in range(100)]), random(19))
    assert len(model.kernels) <= 5


def test_an_index_that_is_broadcast_to_nothing_is_not_checked():
    def centred_sum(table, index, like):
        rows = fn.take(table, index.broadcast_to(like.shape), 0)
        return fn.reduce(rows - fn.reduce(rows, "max", [1], keepdims=True), "sum", [1])

    types = (("n",), np.float32), ((), np.int64), ((3, "m"), np.float32)
    model = compile_graph(trace(centred_sum, *types))
    assert_close(model(random(0), np.int64(7), random(3, 0)), np.zeros(3))
    with pytest.raises(tenjit.InputError, match="index 7"):
        model(random(2), np.int64(7), random(3, 1))


def outer_power_sum(x):
    power = x.reshape((-1, 1, 1, 1)) * x.reshape((-1, 1, 1)) * x.reshape((-1, 1)) * x
    return fn.reduce(fn.scan(power.reshape((-1,)).slice(0, 1, None), "sum", 0), "max", [0])


def test_a_size_that_overflows_at_the_call_is_an_error():
    model = compile_graph(trace(outer_power_sum, (("n",), np.float32)))
    with pytest.raises(tenjit.InputError, match=r"more than 2\*\*48 elements, with n = 65536"):
        model(np.ones(1 << 16, np.float32))
    assert model(np.ones(3, np.float32)) == 80


def test_a_fixed_size_whose_bytes_overflow_is_an_error():
    with pytest.raises(tenjit.Error, match=r"more than 2\*\*48 elements"):
        compile_graph(trace(outer_power_sum, ((50_000,), np.float32)))


def test_a_transpose_of_many_symbolic_axes():
    shape = tuple(f"n{axis}" for axis in range(14))
    model = compile_graph(trace(lambda x: x.transpose(range(14)[::-1]), (shape, np.float32)))
    x = random(*[2] * 13, 3)
    assert_close(model(x), x.T)


def test_a_step_that_outgrows_64_bits_is_an_error():
    def far_apart(x):
        return x.slice(0, None, None, 1 << 40).slice(0, None, None, 1 << 40)

    with pytest.raises(tenjit.Error, match="does not fit int64"):
        compile_graph(trace(far_apart, (("n",), np.float32)))


def test_a_fault_in_a_long_program_is_reported_and_the_next_call_works():
    def lookups(x):
        for _ in range(150):
            x = x[x]
        return x

    x = np.random.default_rng(0).permutation(19)
    model = check(lookups, x)
    with pytest.raises(tenjit.InputError, match="index 19"):
        model(x + 1)
    assert_close(model(x), lookups(x))
