"""Whole programs, written as people write them for NumPy."""

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

from tests.support.numpy_oracle import Interpreted, check, sample

SOBEL = np.array([[1.0, 0, -1], [2, 0, -2], [1, 0, -1]])


def heat(u):
    for _ in range(3):
        u[1:-1, 1:-1] += 0.2 * (
            u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2] - 4 * u[1:-1, 1:-1]
        )
        u[0], u[:, -1] = u[1], 0


def k_means(points):
    centres = points[:3].copy()
    for _ in range(2):
        labels = np.linalg.norm(points[:, None] - centres, axis=-1).argmin(1)
        for k in range(3):
            centres[k] = points[labels == k].mean(axis=0)
    sums = np.zeros_like(centres)
    np.add.at(sums, labels, points)
    return centres, sums / np.bincount(labels, minlength=3)[:, None]


def softmax_regression(x):
    labels, w = (x[:, 0] > 0) + (x[:, 1] > 0).astype(int), np.zeros((x.shape[1] + 1, 3))
    x = np.c_[np.ones(len(x)), (x - x.mean(0)) / x.std(0)]
    for _ in range(2):
        p = np.exp(x @ w)
        p /= p.sum(1, keepdims=True)
        w -= 0.5 * x.T @ (p - np.eye(3)[labels]) / len(x)
    return w, -np.log(p[np.arange(len(x)), labels]).mean()


def n_body(state):
    position, velocity, mass = state[:, :3], state[:, 3:6], abs(state[:, 6])
    apart = position[np.newaxis] - position[:, np.newaxis]
    cubes = (apart**2).sum(-1)
    cubes[cubes > 0] = cubes[cubes > 0] ** -1.5
    velocity += 0.01 * np.einsum("ijk,ij,j->ik", apart, cubes, mass)
    position += 0.01 * velocity
    return (mass[:, None] * np.cross(position, velocity)).sum(0)


def equalize(image):
    grey = (image * 20 + 128).clip(0, 255).astype(np.uint8)
    counts, _ = np.histogram(grey, bins=256, range=(0, 256))
    return (counts.cumsum() * 255 // grey.size).astype(np.uint8)[grey]


def image_filters(image):
    windows = sliding_window_view(np.pad(image, 1, mode="reflect"), (3, 3))
    edges = np.hypot(np.einsum("ijkl,kl->ij", windows, SOBEL), (windows * SOBEL.T).sum((2, 3)))
    return edges, np.median(windows, axis=(-2, -1))


def life(noise):
    cells = (noise > 0).astype(np.uint8)
    around = sum(np.roll(cells, (i, j), (0, 1)) for i in (-1, 0, 1) for j in (-1, 0, 1) if i or j)
    cells[(around < 2) | (around > 3)] = 0
    cells[around == 3] = 1
    return cells


def mandelbrot(canvas):
    height, width = canvas.shape
    cx, cy = np.meshgrid(np.linspace(-2, 0.5, width), np.linspace(-1, 1, height))
    x, y, turns = canvas * 0, canvas * 0, np.zeros(canvas.shape, int)
    for _ in range(5):
        m = x * x + y * y < 4
        x[m], y[m] = x[m] ** 2 - y[m] ** 2 + cx[m], 2 * x[m] * y[m] + cy[m]
        turns[m] += 1
    return turns


def rolling(table):
    prices = 100 + table.ravel().cumsum()
    returns = np.diff(np.log(prices))
    drawdown = 1 - prices / np.maximum.accumulate(prices)
    average = np.convolve(prices, np.ones(5) / 5, mode="valid")
    return (
        average,
        sliding_window_view(returns, 4).std(-1),
        drawdown.max(),
        np.percentile(returns, 5),
    )


def page_rank(noise):
    n = noise.shape[1]
    source, target = np.nonzero(noise[:n] > 0)
    degree, rank = np.bincount(source, minlength=n), np.full(n, 1 / n)
    for _ in range(2):
        rank = 0.15 / n + 0.85 * np.bincount(target, rank[source] / degree[source], n)
    return rank


def black_scholes(noise):
    def normal(d):
        k = 1 / (1 + 0.2316419 * abs(d))
        series = np.polyval(
            [1.330274429, -1.821255978, 1.781477937, -0.356563782, 0.31938153, 0], k
        )
        tail = np.exp(-d * d / 2) / np.sqrt(2 * np.pi) * series
        return np.where(d > 0, 1 - tail, tail)

    spot, strike, years = np.exp(noise[:, :3].T / 4)
    d = (np.log(spot / strike) + 0.065 * years) / (0.3 * np.sqrt(years))
    return spot * normal(d) - strike * np.exp(-0.02 * years) * normal(d - 0.3 * np.sqrt(years))


def attention(x):
    q, k, v = (part.reshape(len(x), 2, -1).swapaxes(0, 1) for part in np.split(x[:, :6], 3, -1))
    scores = q @ k.mT / np.sqrt(q.shape[-1])
    scores[:, np.triu(np.ones((len(x), len(x)), bool), 1)] = -np.inf
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    return np.hstack(weights / weights.sum(-1, keepdims=True) @ v)


def nearest_neighbours(x):
    labels, distances = (x[:, 0] > 0).astype(int), ((x[:, None] - x) ** 2).sum(-1)
    np.fill_diagonal(distances, np.inf)
    votes = labels[np.argpartition(distances, 3, axis=1)[:, :3]].sum(1)
    return np.unique(votes, return_counts=True)


PROGRAMS = [
    *(heat, k_means, softmax_regression, n_body, equalize, image_filters, life, mandelbrot),
    *(rolling, page_rank, black_scholes, attention, nearest_neighbours),
]


@pytest.mark.parametrize("program", PROGRAMS)
def test_meaning_with_symbolic_sizes(program):
    check(Interpreted(program, symbolic=True), sample(12, 7, dtype=np.float64))


@pytest.mark.parametrize("program", [k_means, nearest_neighbours])
@pytest.mark.parametrize("device", ["cpu", "cuda"], indirect=True)
def test_compiled(program, device):
    check(program, sample(12, 7, dtype=np.float64))


@pytest.mark.slow
@pytest.mark.parametrize("program", PROGRAMS)
def test_compiled_for_changing_sizes(program, device):
    for rows in 12, 9, 20:
        program = check(program, sample(rows, 7, dtype=np.float64))
