"""Programs with loops, as one would write them for NumPy or for Numba.

`prange` is `range`, except in the copy that Numba runs in parallel.
"""

import math
from collections.abc import Callable

import numpy as np

prange = range
RNG = np.random.default_rng(0)
#: Each function, and what makes its arguments.
PROGRAMS: dict[str, tuple[Callable, Callable[[], tuple]]] = {}


def program(arguments: Callable[[], tuple]) -> Callable:
    def register(function: Callable) -> Callable:
        PROGRAMS[function.__name__] = function, arguments
        return function

    return register


def definite(size: int) -> np.ndarray:
    root = RNG.normal(size=(size, size))
    return root @ root.T + size * np.eye(size)


def sparse(size: int) -> tuple[np.ndarray, ...]:
    """A matrix in compressed rows, and a vector."""
    starts = np.r_[0, RNG.integers(0, 20, size).cumsum()]
    return starts, RNG.integers(0, size, starts[-1]), RNG.random(starts[-1]), RNG.random(size)


# Stencils


@program(lambda: (RNG.random((300, 300)), 50))
def heat_by_slices(u, steps):
    u = u.copy()
    for _ in range(steps):
        u[1:-1, 1:-1] = 0.25 * (u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:])
    return u


@program(lambda: (RNG.random((120, 120)), 40))
def heat_by_elements(start, steps):
    old, new = start.copy(), start.copy()
    for _ in range(steps):
        for i in prange(1, len(old) - 1):
            for j in range(1, old.shape[1] - 1):
                new[i, j] = 0.25 * (old[i - 1, j] + old[i + 1, j] + old[i, j - 1] + old[i, j + 1])
        old, new = new, old
    return old


@program(lambda: (np.hanning(200), 2000))
def string_wave(shape, steps):
    u, speed = shape.copy(), np.zeros_like(shape)
    for _ in range(steps):
        speed[1:-1] += 0.1 * (u[2:] - 2 * u[1:-1] + u[:-2])
        u += speed
    return u


@program(lambda: (RNG.random((60, 60)), 0.01))
def gauss_seidel(start, tolerance):
    u, change = start.copy(), 1.0
    while change > tolerance:
        change = 0.0
        for i in range(1, len(u) - 1):
            for j in range(1, len(u) - 1):
                mean = 0.25 * (u[i - 1, j] + u[i + 1, j] + u[i, j + 1] + u[i, j - 1])
                change = max(change, abs(mean - u[i, j]))
                u[i, j] = mean
    return u


# Solvers and factorisations


@program(lambda: (definite(600), RNG.random(600)))
def forward_substitution(low, right):
    x = np.zeros_like(right)
    for i in range(len(x)):
        x[i] = (right[i] - low[i, :i] @ x[:i]) / low[i, i]
    return x


@program(lambda: (definite(200),))
def cholesky(a):
    low = np.zeros_like(a)
    for i in range(len(a)):
        for j in range(i):
            low[i, j] = (a[i, j] - low[i, :j] @ low[j, :j]) / low[j, j]
        low[i, i] = math.sqrt(a[i, i] - low[i, :i] @ low[i, :i])
    return low


@program(lambda: (RNG.normal(size=(150, 150)),))
def pivoted_lu(matrix):
    a = matrix.copy()
    for k in range(len(a) - 1):
        best = k + np.argmax(np.abs(a[k:, k]))
        if best != k:
            row = a[k].copy()
            a[k] = a[best]
            a[best] = row
        for i in range(k + 1, len(a)):
            a[i, k] /= a[k, k]
            a[i, k + 1 :] -= a[i, k] * a[k, k + 1 :]
    return a


@program(lambda: (RNG.random((80, 200)),))
def orthonormal_rows(matrix):
    q = matrix.copy()
    for k in range(len(q)):
        q[k] /= np.sqrt(q[k] @ q[k])
        for j in range(k + 1, len(q)):
            q[j] -= (q[k] @ q[j]) * q[k]
    return q


@program(lambda: (definite(200), RNG.random(200)))
def conjugate_gradient(a, right):
    x, residual, direction = np.zeros_like(right), right.copy(), right.copy()
    size = residual @ residual
    while size > 1e-20:
        image = a @ direction
        step = size / (direction @ image)
        x += step * direction
        residual -= step * image
        size, before = residual @ residual, size
        direction = residual + size / before * direction
    return x


# Dynamic programming


@program(lambda: (RNG.integers(0, 4, 400), RNG.integers(0, 4, 400)))
def edit_distance(x, y):
    table = np.zeros((len(x) + 1, len(y) + 1), np.int64)
    table[:, 0], table[0] = np.arange(len(x) + 1), np.arange(len(y) + 1)
    for i in range(len(x)):
        for j in range(len(y)):
            cost = 0 if x[i] == y[j] else 1
            table[i + 1, j + 1] = min(table[i, j] + cost, table[i, j + 1] + 1, table[i + 1, j] + 1)
    return table[-1]


@program(lambda: (RNG.integers(1, 50, 100), RNG.integers(1, 99, 100)))
def knapsack(weights, values):
    best = np.zeros(2001, np.int64)
    for weight, value in zip(weights, values):
        for room in range(2000, weight - 1, -1):
            best[room] = max(best[room], best[room - weight] + value)
    return best


@program(lambda: (RNG.integers(1, 99, (200, 200)),))
def shortest_paths(lengths):
    d = lengths.copy()
    for k in range(len(d)):
        for i in range(len(d)):
            d[i] = np.minimum(d[i], d[i, k] + d[k])
    return d


@program(lambda: (RNG.random((40, 40)), RNG.random((300, 40))))
def viterbi(moves, evidence):
    score = evidence[0].copy()
    for row in evidence[1:]:
        following = np.empty_like(score)
        for state in range(len(score)):
            following[state] = (score + moves[state]).max() + row[state]
        score = following
    return score


# Scalars and integers


@program(lambda: (RNG.integers(0, 256, 20_000),))
def checksum(data):
    state = 0xFFFFFFFF
    for byte in data:
        state ^= byte
        for _ in range(8):
            state = (state >> 1) ^ 0xEDB88320 if state & 1 else state >> 1
    return state ^ 0xFFFFFFFF


@program(lambda: (np.linspace(-2, 1, 100), np.linspace(-1, 1, 100)))
def mandelbrot(reals, imaginaries):
    counts = np.zeros((len(reals), len(imaginaries)), np.int64)
    for i in prange(len(reals)):
        for j in range(len(imaginaries)):
            x, y, count = 0.0, 0.0, 0
            while count < 100 and x * x + y * y < 4:
                x, y = x * x - y * y + reals[i], 2 * x * y + imaginaries[j]
                count += 1
            counts[i, j] = count
    return counts


@program(lambda: (RNG.random((300, 3)),))
def gravity(places):
    pull = np.zeros_like(places)
    for i in prange(len(places)):
        for j in range(len(places)):
            x = places[j, 0] - places[i, 0]
            y = places[j, 1] - places[i, 1]
            z = places[j, 2] - places[i, 2]
            square = x * x + y * y + z * z + 0.01
            weight = 1 / (square * math.sqrt(square))
            pull[i, 0] += x * weight
            pull[i, 1] += y * weight
            pull[i, 2] += z * weight
    return pull


@program(lambda: (np.array([2.0, 0.0]), 0.01, 10_000))
def oscillator(y, dt, steps):
    path = np.empty((steps, 2))
    for i in range(steps):
        middle = y + dt / 2 * np.array([y[1], (1 - y[0] ** 2) * y[1] - y[0]])
        y = y + dt * np.array([middle[1], (1 - middle[0] ** 2) * middle[1] - middle[0]])
        path[i] = y
    return path


# Sparse products


@program(lambda: sparse(10_000))
def sparse_by_slices(starts, columns, values, x):
    y = np.empty_like(x)
    for i in prange(len(y)):
        y[i] = values[starts[i] : starts[i + 1]] @ x[columns[starts[i] : starts[i + 1]]]
    return y


@program(lambda: sparse(10_000))
def sparse_by_elements(starts, columns, values, x):
    y = np.empty_like(x)
    for i in prange(len(y)):
        total = 0.0
        for k in range(starts[i], starts[i + 1]):
            total += values[k] * x[columns[k]]
        y[i] = total
    return y
