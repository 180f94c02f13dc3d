"""Array programs, each written once for NumPy, JAX and PyTorch, whose module is `xp`."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Program:
    function: Callable
    shapes: tuple[tuple[int, ...], ...]
    dtype: type
    #: Makes a matrix of the kind that the function needs from each array.
    prepare: Callable[[np.ndarray], np.ndarray]

    @property
    def is_one_graph(self) -> bool:
        """Dynamo cannot trace `lstsq`, the shapes of whose results depend on the data."""
        return self.function is not lstsq

    def arguments(self, shrink: int = 0) -> list[np.ndarray]:
        """Numbers from 0.5 to 1.5. With `shrink`, each long axis is so much shorter."""
        rng = np.random.default_rng(0)
        shapes = ([n - shrink if n > 32 else n for n in shape] for shape in self.shapes)
        return [self.prepare(rng.uniform(0.5, 1.5, shape)).astype(self.dtype) for shape in shapes]


PROGRAMS: dict[str, Program] = {}


def program(
    *shapes: tuple[int, ...], dtype: type = np.float32, prepare: Callable = np.asarray
) -> Callable:
    def register(function: Callable) -> Callable:
        PROGRAMS[function.__name__] = Program(function, shapes, dtype, prepare)
        return function

    return register


def assign(xp, x, key, value):
    if xp.__name__ == "jax.numpy":
        return x.at[key].set(value)
    x[key] = value
    return x


@program((1_000_000,), (1_000_000,), (1_000_000,))
def black_scholes(xp, price, strike, years):
    def normal(x):
        k = 1 / (1 + 0.2316419 * xp.abs(x))
        series = 0.31938153 + k * (-0.35656378 + k * (1.7814779 + k * (-1.821256 + k * 1.3302744)))
        tail = 0.39894228 * xp.exp(-0.5 * x * x) * k * series
        return xp.where(x > 0, 1 - tail, tail)

    rate, volatility = 0.02, 0.3
    spread = volatility * xp.sqrt(years)
    d1 = (xp.log(price / strike) + (rate + volatility**2 / 2) * years) / spread
    return price * normal(d1) - strike * xp.exp(-rate * years) * normal(d1 - spread)


@program((2048, 2048))
def column_sums(xp, x):
    return x.sum(axis=0)


@program((2048, 2048))
def row_sums(xp, x):
    return x.sum(axis=1)


@program((2000, 1000))
def row_argmax(xp, x):
    return x.argmax(axis=1)


@program((2000, 1000))
def column_variance(xp, x):
    return xp.var(x, axis=0, correction=0)


@program((2048, 1024))
def softmax(xp, x):
    weights = xp.exp(x - xp.amax(x, axis=-1, keepdims=True))
    return weights / weights.sum(axis=-1, keepdims=True)


@program((2_000_000,))
def long_softmax(xp, x):
    return softmax(xp, x)


@program((2048, 768), (768,), (768,))
def layer_norm(xp, x, scale, bias):
    centred = x - x.mean(axis=-1, keepdims=True)
    return centred / xp.sqrt((centred**2).mean(axis=-1, keepdims=True) + 1e-5) * scale + bias


@program((2048, 2048))
def transpose(xp, x):
    return x.T.reshape(-1)


@program((1500, 1500))
def symmetrize(xp, x):
    return x + x.T


@program((1500, 1500))
def heat_2d(xp, u):
    inner = slice(1, -1), slice(1, -1)
    around = u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:]
    return assign(xp, xp.zeros_like(u), inner, 0.6 * u[inner] + 0.1 * around)


@program((128, 128, 128), dtype=np.float64)
def laplace_3d(xp, u):
    inner = slice(1, -1)
    total = u[:-2, inner, inner] + u[2:, inner, inner] + u[inner, :-2, inner] + u[inner, 2:, inner]
    return total + u[inner, inner, :-2] + u[inner, inner, 2:] - 6 * u[inner, inner, inner]


@program((1024, 3), (1024,))
def n_body(xp, positions, masses):
    apart = positions[None, :, :] - positions[:, None, :]
    pull = masses * ((apart**2).sum(axis=-1) + 0.01) ** -1.5
    return (apart * pull[:, :, None]).sum(axis=1)


@program((1000, 3), dtype=np.float64)
def distances(xp, points):
    return xp.sqrt(((points[:, None, :] - points[None, :, :]) ** 2).sum(axis=-1))


@program((1_000_000, 3))
def normalize(xp, vectors):
    return vectors / xp.sqrt((vectors * vectors).sum(axis=1, keepdims=True))


@program((2048, 2048), (2048,))
def matrix_vector(xp, a, x):
    return a @ x


@program((2048,), (2048, 2048))
def vector_matrix(xp, x, a):
    return x @ a


@program((512, 512), (512, 512))
def matmul_transposed(xp, a, b):
    return a @ b.T


@program((2000, 256), dtype=np.float64)
def covariance(xp, x):
    centred = x - x.mean(axis=0)
    return centred.T @ centred / (x.shape[0] - 1)


@program((1000, 2000))
def cumsum(xp, x):
    return xp.cumsum(x, axis=1)


@program((20_000, 16), (32, 16))
def k_means(xp, points, centres):
    nearest = ((points[:, None, :] - centres[None, :, :]) ** 2).sum(axis=-1).argmin(axis=1)
    members = xp.asarray(nearest[:, None] == xp.arange(len(centres)), dtype=points.dtype)
    return members.T @ points / members.sum(axis=0)[:, None]


@program((1_000_000,))
def sort(xp, x):
    return xp.sort(x).values if xp.__name__ == "torch" else xp.sort(x)


@program((1000, 1000))
def row_sort(xp, x):
    return sort(xp, x)


@program((1_000_001,))
def median(xp, x):
    return xp.median(x)


@program((2000, 256), dtype=np.float64)
def gram(xp, x):
    return x.T @ x


# Solvers and factorisations, in the float64 that NumPy computes them in. The signs of vectors are
# each library's own, so these return their magnitudes.


def definite(x: np.ndarray) -> np.ndarray:
    return (x - 1) @ (x - 1).mT + np.eye(x.shape[-1])


@program((500, 500), (500,), dtype=np.float64)
def solve(xp, a, b):
    return xp.linalg.solve(a, b)


@program((500, 500), dtype=np.float64, prepare=definite)
def cholesky(xp, a):
    return xp.linalg.cholesky(a)


@program((200, 200), dtype=np.float64)
def qr(xp, a):
    q, r = xp.linalg.qr(a)
    return q + r


@program((200, 200), dtype=np.float64, prepare=definite)
def eigh(xp, a):
    values, vectors = xp.linalg.eigh(a)
    return xp.abs(vectors) * values


@program((200, 200), dtype=np.float64)
def svd(xp, a):
    u, s, vh = xp.linalg.svd(a)
    return xp.abs(u) * s + xp.abs(vh)


@program((200, 200), dtype=np.float64)
def pinv(xp, a):
    return xp.linalg.pinv(a)


@program((400, 200), (400, 1), dtype=np.float64)
def lstsq(xp, a, b):
    return xp.linalg.lstsq(a, b)[0]


@program((2000, 4, 4), (2000, 4, 1), dtype=np.float64)
def small_solves(xp, a, b):
    return solve(xp, a, b)


@program((2000, 3, 3), dtype=np.float64, prepare=definite)
def small_eighs(xp, a):
    return xp.linalg.eigvalsh(a)


@program((2000, 3, 3), dtype=np.float64)
def small_svds(xp, a):
    u, _, vh = xp.linalg.svd(a)
    return u @ vh
