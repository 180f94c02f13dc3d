"""The symbolic algebra against Python's integers."""

import contextlib
import itertools
import operator
import random

import pytest

from tenjit.dialect import dims
from tenjit.dialect.dims import Index, Symbol, parse_dim, symbol_name
from tenjit.errors import ModelError, UnsupportedError

N, M = Symbol("n"), Symbol("m")
ROW, COLUMN = Index("i0", N), Index("i1", 6)
VARIABLES = N, M, ROW, COLUMN
ASSIGNMENTS = [
    dict(zip(VARIABLES, (n, m, row, column)))
    for n, m, column in itertools.product([1, 2, 7], [0, 1, 5], [0, 3, 5])
    for row in {0, n - 1}
]


def formula(rng, depth):
    """A symbolic integer, and its value under each assignment as plain arithmetic gives it."""
    if depth == 0:
        leaf = rng.choice([*VARIABLES, *VARIABLES, -3, -1, 1, 2, 3, 6])
        return leaf, [values.get(leaf, leaf) for values in ASSIGNMENTS]
    symbolic, plain = rng.choice(
        [(f, f) for f in (operator.add, operator.add, operator.sub, operator.mul, operator.mul)]
        + [(dims.floordiv, operator.floordiv), (dims.mod, operator.mod)] * 2
        + [(dims.minimum, min), (dims.maximum, max)]
    )
    a, left = formula(rng, depth - 1)
    b, right = formula(rng, rng.randrange(depth))
    if symbolic in (dims.floordiv, dims.mod):
        b = rng.choice([2, 3, 6, 12, N, N * 6, M + 1])
        right = [dims.substitute(b, values) for values in ASSIGNMENTS]
    return symbolic(a, b), list(map(plain, left, right))


def test_simplifying_printing_and_proving_keep_to_the_values():
    proved = 0
    for seed in range(2000):
        dim, expected = formula(random.Random(seed), 1 + seed % 4)
        for form in dim, dims.join_digits(dim), parse_dim(str(dim), {"i0": ROW, "i1": COLUMN}):
            assert [dims.substitute(form, values) for values in ASSIGNMENTS] == expected, seed
        if dims.is_nonnegative(dim):
            assert min(expected) >= 0, seed
            proved += 1
    assert proved > 1000


@pytest.mark.parametrize(
    ("dim", "text"),
    [
        ((N + 1) * (N - 1) + 1, "n*n"),
        ((ROW * 6 + COLUMN) // 6, "i0"),
        ((COLUMN * N + ROW) % N, "i0"),
        (N * M * 384 // (N * M * 32), "12"),
        (((N + 1) // 2 + 1) // 2, "(n + 3)//4"),
        (dims.join_digits(N // 6 * 6 + N % 6), "n"),
        (dims.minimum(N, N + M, 512), "min(n, 512)"),
        (dims.broadcast(dims.broadcast(N, M), 1, N), "broadcast(n, m)"),
    ],
)
def test_canonical_forms(dim, text):
    assert str(dim) == text


@pytest.mark.parametrize("size", [N, N * M, N + M, N // 2], ids=str)
def test_nested_extremes_of_one_size_stay_short_and_right(size):
    points = [{N: n, M: m} for n in (*range(30), 10**6) for m in (0, 1)]
    for seed in range(12):
        rng, dim = random.Random(seed), size
        values = [dims.substitute(size, point) for point in points]
        for _ in range(12):
            cut, kept, scale = rng.randrange(4), rng.randrange(9), rng.choice([1, 1, -1, 2])
            dim = dims.maximum(dim - cut, 0) + dims.minimum(dim * scale, kept)
            values = [max(x - cut, 0) + min(x * scale, kept) for x in values]
        assert [dims.substitute(dim, point) for point in points] == values, seed
        assert len(list(dims.calls(dim))) < 200, seed
        assert parse_dim(str(dim)) == dim


def test_a_long_sum_reads_back_or_is_refused():
    def long(count):
        return dims.total(Symbol(f"n{n}") * (n % 5 - 2) for n in range(count))

    for dim in long(2000), dims.minimum(long(2000), M):
        assert parse_dim(str(dim)) == dim
    with contextlib.suppress(UnsupportedError):  # Where Python's parser gives up varies.
        assert parse_dim(str(long(20_000))) == long(20_000)


@pytest.mark.parametrize("label", ["past + 1", "", "2d", "class", "i0", "größe", "a\nb", "n"])
def test_any_label_becomes_a_symbol_that_reads_back(label):
    name = symbol_name(label, {"n"})
    assert name != "n"
    assert parse_dim(name, {"i0": ROW}) == Symbol(name)


@pytest.mark.parametrize("text", ["", "n +", "n / 2", "1.5", "f(n)", "min()"])
def test_other_text_is_refused(text):
    with pytest.raises(ModelError, match="not a dimension"):
        parse_dim(text)
