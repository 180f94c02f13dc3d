"""Index arrays, masks and computed bounds, read and assigned through."""

import numpy as np
import pytest

import tenjit
from tests.support.numpy_oracle import Interpreted, check, sample

#: It has a repeat, and a position that counts from the end.
INDEX = np.array([2, 0, -1, 0])


def assigning(x, y, i):
    keys = [i, (..., i), (i, i), (i[:, None], i), (i, slice(1, None)), (i, ..., i), (1, None, i)]
    keys += [(slice(None), i, None, i[:1]), i[0], (i[0], 1, i[2]), [0, 2], (y[:, 0, 0] > -9, i[:3])]
    results = []
    for key in keys:
        copy = x.copy()
        copy[key] = y[key] + np.arange(y[key].size).reshape(y[key].shape)  # The last repeat wins.
        copy[key] += x[key]  # And a repeat counts once.
        results.append(copy)
    return results


def overlapping(x, y, i):
    x[i[:2]] = x[i[1:3]]
    x[1:][:, i] = x[:-1, i[::-1]]
    row = y[i[0]]  # A computed integer gives a view, and an array a copy.
    row += 1
    y[i[1]][i[0]] = 9
    y[i][0] = 5


def accumulating(x, y, i):
    np.add.at(x, i, y[0])
    np.subtract.at(x, (i, i), 1)
    np.multiply.at(x, (slice(None), i), 2)
    np.maximum.at(y, i, x[i])
    np.minimum.at(y, x > 0, 0.25)
    counts = np.zeros(3, np.int32)
    np.add.at(counts, i, 1)
    return counts


def putting(x, y, i):
    np.put_along_axis(x, np.argsort(y, 0), y, 0)
    np.put_along_axis(x, y.argmax(-1, keepdims=True), 0, -1)
    np.put(x, i, [1, 2, 3])
    np.putmask(y, x > 0, x * 2)
    y.flat[::5] = 0
    np.fill_diagonal(x[0], i)


def masking(x, y, i):
    x[x > 1] = 0
    x[y > 0] *= 2
    x[x > 0] = np.sqrt(x[x > 0]) + y[x > 0].clip(0, 1)
    x[y[:, 0, 0] > 0] = y[0]
    x[:, y[0] > 0] = y[:, :1, 0]
    x[y[..., 0] > 0, 1] -= x[y < 0].mean()
    rows = x[y[..., 0] > 0]
    return (
        x[x > 0].sum(),
        x[x > 0].std(),
        rows.mean(0),
        rows.sum(0, keepdims=True),
        rows.sum(1).sum(),
    )


def selecting(x, y, i):
    mask = x > 0
    chosen = x[mask]
    every_other = chosen[::2]
    chosen += 1
    x[mask] = np.sort(chosen)
    y[mask] = np.arange(mask.sum())
    y[:, mask[0]] *= 2
    mask[...] = False
    return (
        (chosen, every_other, x[x > 99], x[x.sum() > 0], x[1, y[0] > 0], x[..., y[0, 0] > 0]),
        (len(chosen), chosen.sum() / chosen.size, chosen[: len(chosen) // 2], chosen.max()),
        (
            np.diff(chosen),
            np.roll(chosen, 1),
            np.median(chosen),
            chosen[chosen > 2],
            len(chosen) > 3,
        ),
        (
            np.histogram(chosen),
            np.gradient(chosen),
            np.arange(9, 0, i[2]),
            np.pad(chosen, 1, "edge"),
        ),
        (np.where(x > 1), np.argwhere(x > 1), np.extract(y > 0, x), x.compress(i[:3], 0)),
    )


def computed_bounds(x, y, i):
    y[: i[0]] = 1
    y[i[0] : i[1]] = 2
    y[i[2] :: -2] += 3
    return (
        (x[: i[0]], x[i[2] :], x[i[1] : i[0]].sum(), x[..., i[0] :: -1], x[i[0] : i[1]]),
        (np.eye(i.max() + 1)[i], np.arange(i[0]), np.roll(x, i[2]), np.tile(i, i[0])),
        (np.arange(0, x.max(), 0.25), np.repeat(i, i + 1), np.delete(x, i[0], 0)),
    )


CASES = [assigning, overlapping, accumulating, putting, masking, selecting, computed_bounds]


def arguments():
    return (*(sample(3, 4, 4, dtype=np.float64, seed=seed) for seed in (0, 1)), INDEX)


@pytest.mark.parametrize("symbolic", [False, True])
@pytest.mark.parametrize("function", CASES)
def test_meaning(function, symbolic):
    check(Interpreted(function, symbolic), *arguments())


@pytest.mark.parametrize(
    "function",
    [f if f is overlapping else pytest.param(f, marks=pytest.mark.slow) for f in CASES],
)
def test_compiled(function, device):
    check(function, *arguments())


def test_masked_arithmetic_needs_no_size_from_the_data():
    traced = check(Interpreted(masking), *arguments())
    assert "tj.bind" not in str(traced.graph) and "tj.scatter" not in str(traced.graph)
    assert "tj.bind" in str(check(Interpreted(lambda x: x[x > 0]), sample(5)).graph)


def test_a_masked_update_is_one_kernel():
    def f(x):
        x[x > 0] = np.exp(x[x > 0]) * 2

    assert len(check(f, sample(5, 7)).compile(sample(5, 7)).kernels) == 1


def test_filling_row_by_row_does_not_copy_the_array_each_time():
    def f(x):
        out = np.zeros_like(x)
        for t in range(1, len(x)):
            out[t] = 0.5 * out[t - 1] + x[t]
        return out

    assert len(check(f, sample(24, 3)).compile(sample(24, 3)).kernels) < 8


def test_what_is_not_selected_cannot_fail():
    check(Interpreted(lambda n: 2 ** n[n >= 0]), np.array([1, -1, 3]))


def test_a_failed_assignment_leaves_the_argument_alone():
    @tenjit.jit
    def f(x, i):
        x[i] = 1

    x = np.zeros(3)
    with pytest.raises(tenjit.InputError, match=r"test_indexing.py:\d+.*index 3 is out"):
        f(x, np.array([0, 3]))
    assert not x.any()


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x.__setitem__(x > 0, x[:2]), "cannot broadcast"),
        (lambda x: x[x[1:] > 0], "does not match"),
        (lambda x: x[x > 9].max(), "empty axis"),
        (lambda x: np.bincount(x - 2), "negative"),
        (lambda x: np.quantile(x, x[2]), "out of range"),
        (lambda x: np.histogram(x / 0 * 0), "out of range"),
    ],
)
def test_numpys_errors_fail_the_call(function, message):
    with pytest.raises(tenjit.InputError, match=message):
        Interpreted(function)(np.array([1, 2, 3]))
