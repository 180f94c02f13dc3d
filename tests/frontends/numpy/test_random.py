"""Random numbers: their distributions against SciPy's, and how generators seed them."""

import numpy as np
import pytest
from scipy import stats

import tenjit
from tenjit.dialect import control, random
from tenjit.dialect import functions as fn
from tests.support.harness import GPU, compile_graph, trace
from tests.support.numpy_oracle import Interpreted, sample

COUNT = 20_000
#: By NumPy's name: its arguments, and SciPy's distribution.
FORMULAS = [
    ("random", (), stats.uniform()),
    ("uniform", (-2, 3), stats.uniform(-2, 5)),
    ("standard_normal", (), stats.norm()),
    ("normal", (1, 3), stats.norm(1, 3)),
    ("lognormal", (1, 0.5), stats.lognorm(0.5, scale=np.e)),
    ("standard_exponential", (), stats.expon()),
    ("exponential", (3,), stats.expon(scale=3)),
    ("rayleigh", (2,), stats.rayleigh(scale=2)),
    ("laplace", (1, 2), stats.laplace(1, 2)),
    ("logistic", (1, 2), stats.logistic(1, 2)),
    ("gumbel", (1, 2), stats.gumbel_r(1, 2)),
    ("standard_cauchy", (), stats.cauchy()),
    ("weibull", (1.5,), stats.weibull_min(1.5)),
    ("pareto", (3,), stats.lomax(3)),
    ("geometric", (0.2,), stats.geom(0.2)),
    ("integers", (-3, 4), stats.randint(-3, 4)),
    ("integers", (-(2**63), 2**62), stats.uniform(-(2.0**63), 3 * 2.0**62)),
    ("choice", (5,), stats.randint(0, 5)),
]
LOOPS = [
    ("standard_gamma", (0.3,), stats.gamma(0.3)),
    ("gamma", (4, 2), stats.gamma(4, scale=2)),
    ("chisquare", (3,), stats.chi2(3)),
    ("standard_t", (4,), stats.t(4)),
    ("beta", (0.5, 2), stats.beta(0.5, 2)),
    *(("poisson", (mean,), stats.poisson(mean)) for mean in (0.5, 9.9, 10, 1e6)),
    *(("binomial", x, stats.binom(*x)) for x in [(1, 0.3), (12, 0.8), (20, 0.5), (10**6, 0.9)]),
]


def assert_follows(x, distribution):
    """A chi-square test, on about 30 bins of equal mass."""
    edges = np.unique(distribution.ppf(np.linspace(0, 1, 31)[1:-1]))
    edges = edges[distribution.cdf(edges) < 1]
    counts = np.bincount(np.searchsorted(edges, x.ravel()), minlength=len(edges) + 1)
    expected = np.diff([0, *distribution.cdf(edges), 1]) * x.size
    assert stats.chisquare(counts, expected).pvalue > 1e-4, (counts, expected)


def rng(seed=0):
    return np.random.default_rng(seed)


@pytest.mark.parametrize(("name", "args", "distribution"), FORMULAS + LOOPS)
def test_distributions(name, args, distribution):
    def f(rng):
        return getattr(rng, name)(*args, size=COUNT), getattr(rng, name)(*args)

    (many, one), want = Interpreted(f)(rng()), f(rng())
    assert (many.dtype, many.shape, type(one)) == (want[0].dtype, want[0].shape, type(want[1]))
    assert_follows(many, distribution)


@pytest.mark.parametrize(("n", "p"), [(10**14, 2e-13), (10**17, 1e-15), (10**17, 1 - 2.0**-50)])
def test_rare_outcomes_of_very_many_trials(n, p):
    x = Interpreted(lambda g: g.binomial(n, p, COUNT))(rng())
    assert_follows(x if p < 0.5 else n - x, stats.poisson(n * min(p, 1 - p)))


@pytest.mark.parametrize("mean", [10**15, 10**18])
def test_counts_with_a_huge_mean(mean):
    f = Interpreted(lambda g: (g.binomial(2 * mean, 0.5, COUNT), g.poisson(mean, COUNT)))
    for x, variance in zip(f(rng()), (mean / 2, mean)):
        assert_follows(x - mean, stats.norm(0, variance**0.5))


def test_shares_of_vanishing_shapes():
    def f(g):
        shares = g.beta(1e-310, 3e-310, COUNT), g.dirichlet([1e-310, 0, 3e-310], COUNT)[:, 0]
        return shares, g.dirichlet([0.0, 0])

    shares, nothing = tenjit.jit(f)(rng())
    assert nothing.tolist() == [0, 0] and np.isin(shares, [0, 1]).all()
    np.testing.assert_allclose(np.mean(shares, 1), 0.25, atol=0.015)


def test_integers_up_to_the_ends_of_their_bounds_type():
    def f(g, low, high):
        return g.integers(low, high), g.integers(high, endpoint=True, dtype=np.uint64)

    last, any_one = Interpreted(f)(rng(), np.array([2**63 - 1]), np.uint64([2**63]))
    assert last.tolist() == [2**63 - 1] and any_one <= 2**63


def test_compiled_draws_with_parameters_that_are_arrays(device):
    def f(rng, mean):
        return rng.poisson(mean, (500, 3)), rng.normal(mean, 2, (500, 3)), rng.integers(mean * 2)

    mean = np.array([1.0, 8, 300])
    counts, normals, integers = got = tenjit.jit(f)(rng(), mean)
    for ours, interpreted in zip(got, Interpreted(f)(rng(), mean)):
        np.testing.assert_allclose(ours, interpreted, atol=1e-12, strict=True)
    assert_follows(counts[:, 2], stats.poisson(300))
    assert_follows(normals - mean, stats.norm(0, 2))
    assert (integers < mean * 2).all()


def test_samples_and_orders():
    p, cov = np.array([0.5, 0, 0.2, 0.3]), np.array([[4.0, 2, 0], [2, 1, 0], [0, 0, 3]])

    def f(rng, x, y):
        rng.shuffle(y)
        picks = (
            rng.choice(4, COUNT, p=p),
            rng.choice(4, 3, False, p),
            rng.choice(x, 6, False, axis=1),
        )
        vectors = rng.multivariate_normal([1, 2, 3], cov, COUNT), rng.dirichlet([1, 2, 5], COUNT)
        return *picks, *vectors, rng.permutation(50), rng.permuted(x, axis=1), rng.choice(y)

    x, y = np.arange(60).reshape(3, 20), np.arange(40)
    picks, three, columns, normals, shares, order, mixed, one = Interpreted(f)(rng(), x, y)
    np.testing.assert_allclose(np.bincount(picks) / COUNT, p, atol=0.015)
    assert sorted(three) == [0, 2, 3] and 1 not in picks and type(one) is np.int64
    assert len({*columns[0]}) == 6 and (columns == x[:, columns[0]]).all()
    np.testing.assert_allclose(np.cov(normals.T), cov, atol=0.15)
    np.testing.assert_allclose(normals.mean(0), [1, 2, 3], atol=0.06)
    assert_follows(shares[:, 1], stats.beta(2, 6))
    for got, before in (order, np.arange(50)), (y, np.arange(40)), (mixed, x):
        assert (np.sort(got) == before).all() and (got != before).any()
    assert (mixed[1] - mixed[0] != 20).any()


@pytest.mark.parametrize("how", ["passed", "captured", "module", "imported"])
def test_each_call_is_new_and_a_seed_repeats_them(how):
    held, randn = [], np.random.randn
    functions = {
        "passed": lambda g: (g.random(3), g.random(3)),
        "captured": lambda _: (held[0].random(3), held[0].random(3)),
        "module": lambda _: (np.random.rand(3), np.random.random_sample(3)),
        "imported": lambda _: (randn(3), randn(3)),
    }
    f = tenjit.jit(functions[how])

    def series(seed):
        held[:] = [rng(seed)]
        np.random.seed(seed)
        return np.array([f(held[0]) for _ in range(3)])

    assert (series(1) == series(1)).all()
    assert len(np.unique([series(1), series(2)])) == 36


def test_a_generator_that_the_function_makes():
    @tenjit.jit
    def f(seed):
        made = [np.random.default_rng(x) for x in (seed, seed, 7, None, [1, 2])]
        return np.array([each.random(2) for each in (*made, np.random.RandomState(seed + 1))])

    results = [f(seed) for seed in (7, 8, 9, 10, 7)]  # The seed becomes symbolic on the way.
    assert (results[0][:3] == results[0][0]).all() and (results[1][0] != results[1][2]).all()
    assert (results[0] == results[4]).all(1).tolist() == [True, True, True, False, True, True]


@pytest.mark.filterwarnings("ignore:.*traced again")
def test_seeding_inside_and_a_generator_that_outlives_the_call():
    def seeded():
        np.random.seed(3)
        return np.random.rand(2), np.random.randint(5)

    f, given = tenjit.jit(seeded), rng()
    assert (f()[0] == f()[0]).all() and type(f()[1]) is int
    assert tenjit.jit(lambda g: (g.random(), g))(given)[1] is given
    assert tenjit.jit(lambda: np.random.default_rng(0))().random() == rng().random()


def test_an_export_takes_a_seed_for_an_argument_and_else_draws_its_own(tmp_path):
    tenjit.compile(lambda g: (g.random(4), np.random.rand(4)), rng()).export(tmp_path / "f.so")
    model = tenjit.load(tmp_path / "f.so")
    (a, b), (c, d), (e, _) = (model(np.int64(seed)) for seed in (1, 1, 2))
    assert (a == c).all() and (a != e).all() and (b != d).all()


@pytest.mark.parametrize("target", [None, GPU], ids=["cpu", "cuda"])
def test_a_draw_in_a_loop_is_new_unless_its_stream_is_made_there(target):
    def f(seed):
        graph, outer = seed.graph, random.Stream(seed)

        def iteration(_, carries):
            x, y = (
                random.uniform(graph, [2], np.dtype("f8"), s) for s in (outer, random.Stream(seed))
            )
            return control.Iteration([carries[0] * fn.from_parts(x, y)], [x, y])

        (z,), stacked = control.loop(iteration, [fn.full(graph, [2], 1, np.dtype(complex))], 5)
        return z, *stacked

    z, x, y = compile_graph(trace(f, ((), np.int64)), target)(np.array(5))
    assert len(np.unique(x)) == 10 and (y == y[0]).all()
    np.testing.assert_allclose(z, (x + 1j * y).prod(0))


@pytest.mark.parametrize(
    ("draw", "message"),
    [
        (lambda g, x: g.normal(0, x), "scale < 0"),
        (lambda g, x: g.poisson(x * np.nan), "NaN"),
        (lambda g, x: g.integers(3, 3), "low >= high"),
        (lambda g, x: g.integers(0, 300, dtype=np.uint8), "out of bounds"),
        (lambda g, x: g.integers(0, (x > 99).astype(np.uint8)), "low >= high"),
        (lambda g, x: g.integers(0, np.full_like(x, -128, np.int8)), "low >= high"),
        (lambda g, x: g.integers((x > 99) - 2, 2**64, dtype=np.uint64), "out of bounds"),
        (lambda g, x: g.choice(8, p=abs(x)), "sum to 1"),
        (lambda g, x: g.choice(x, 9, replace=False), "larger"),
        (lambda g, x: g.normal(x, size=3), "broadcast"),
    ],
)
def test_bad_parameters_raise_as_in_numpy(draw, message):
    with pytest.raises(ValueError):
        draw(rng(), sample(8))
    with pytest.raises(ValueError, match=message):
        tenjit.jit(draw)(rng(), sample(8))
