"""In-place updates mean what they do in NumPy, or are refused."""

import numpy as np
import pytest

import tenjit
from tests.support.numpy_oracle import assert_same, check, sample

pytestmark = pytest.mark.usefixtures("device")


def test_slice_assignment():
    def f(x):
        results = []
        keys = [1, np.s_[1:], np.s_[:, ::2], np.s_[::-1, 4:0:-3], np.s_[1:3, None, -2], np.s_[9:]]
        for key in [*keys, ..., (2, 3)]:
            out = np.zeros(x.shape)
            out[key] = x[key] * 2
            results.append(out)
        return results

    check(f, sample(4, 5), exact=True)


def test_updates_reach_every_alias():
    def f(x):
        y = x.copy()
        row, turned, flat, same, before = y[1], y.T, y.reshape(-1), np.asarray(y), y + 0
        element = y[0, 0]
        row += 1
        turned[0] *= 3
        flat[::5] = -1
        y[1:] -= y[:-1]
        element += 1
        return y, row, turned, flat, same, before, element

    check(f, sample(3, 4))


def test_updates_of_arrays_that_start_as_constants():
    def f(x):
        out = np.arange(12.0).reshape(3, 4)
        column = out[:, 1]
        early = x + out
        out[0] = 7
        later = x + out
        column += x[:, 0]
        out[2, 2] = 5
        return out, column, early, later

    check(f, sample(3, 4))


def test_masks_casts_and_fill():
    def f(x):
        y, n, z = x.copy(), np.zeros(x.shape, np.int32), np.empty_like(x)
        y[x < 0] = 0
        n[...] = x * 4
        n[x[:, 0] > 0] = np.arange(4)
        z.fill(3)
        np.copyto(z, x, where=x > 0)
        np.fill_diagonal(y, 5)
        np.negative(z[0], z[1])
        return y, n, z

    check(f, sample(3, 4))


def test_arguments_are_written_back():
    def step(params, grads, rate):
        params["w"] -= rate * grads
        params["w"][0] = 0

    f = check(step, {"w": sample(3, 4)}, sample(3, 4, seed=1), 0.1)
    check(f, {"w": sample(4, 6).T[::2]}, sample(3, 4), 0.2)


def test_an_updated_argument_is_returned_itself():
    @tenjit.jit
    def f(x):
        x += 1
        return x

    x = sample(3)
    assert f(x) is x
    x.flags.writeable = False
    with pytest.raises(tenjit.InputError, match="'x' must be a writable"):
        f(x)


def test_the_same_array_twice():
    @tenjit.jit
    def f(a, b):
        a += 1
        return a * b

    x = sample(6)
    for args in (x, sample(6, seed=1)), (x, x), (x, x.copy()):
        check(f, *args)
    with pytest.raises(tenjit.UnsupportedError, match="partly overlaps"):
        f(x[1:], x[:-1])


def test_a_strided_array_twice_is_not_taken_for_contiguous():
    def writes_a_reshape(a, b):
        b.reshape(-1)[0] = 9
        return a + 0

    def reads_a_reshape(a, b):
        flat = b.reshape(-1)
        a += 1
        return flat + 0

    for f in writes_a_reshape, reads_a_reshape:
        x = sample(3, 4)
        check(f, x, x)
        with pytest.raises(tenjit.UnsupportedError, match="copy"):
            tenjit.jit(f)(x.T, x.T)


def test_an_update_that_depends_on_identity():
    @tenjit.jit
    def f(a, b):
        if a is not b:
            a[...] = b * 2
        return a + 1

    x = sample(3)
    for args in (x, x), (x, sample(3, seed=1)), (x, x):
        check(f, *args)


def test_a_captured_array_is_written_back():
    total = np.zeros(3, np.float32)

    @tenjit.jit
    def accumulate(x):
        total[...] += x

    accumulate(sample(3))
    accumulate(sample(3))
    assert_same(total, 2 * sample(3))
    with pytest.raises(tenjit.UnsupportedError, match="read-only"):
        tenjit.compile(accumulate, sample(3))


def test_a_reshape_is_a_view_only_of_a_contiguous_argument():
    @tenjit.jit
    def f(x):
        x.reshape(-1)[0] = 9

    check(f, sample(3, 4))
    with pytest.raises(tenjit.UnsupportedError, match="may or may not have copied"):
        f(sample(4, 3).T)


def through_a_doubtful_reshape(x):
    y = np.outer(x, x).T * 2
    y.ravel()[0] = 1
    return y


def test_what_cannot_be_kept_faithful_is_refused():
    with pytest.raises(tenjit.UnsupportedError, match=r"test_updates.py:\d+"):
        tenjit.jit(through_a_doubtful_reshape)(sample(3))


def test_only_a_model_refuses_to_change_a_container_argument():
    def f(params):
        params["w"] = params["w"] + 1

    check(f, {"w": sample(3)})
    with pytest.raises(tenjit.UnsupportedError, match="changes a list or dict"):
        tenjit.compile(f, {"w": sample(3)})


def test_a_chain_of_views_longer_than_the_stack():
    def f(x):
        view = x
        for _ in range(1500):
            view = view[:]
        view = view[1:]
        view[0] += 1
        return view, view * 2

    x, plain = sample(4), sample(4)
    got = tenjit.jit(f)(x)
    assert_same((got, x), (f(plain), plain))
    assert got[0].base is x
