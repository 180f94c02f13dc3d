"""Checks a result before it is timed, and prints Markdown tables."""

import numpy as np

TOLERANCE = 1e-4


def check(name: str, got: np.ndarray, want: np.ndarray, tolerance: float = TOLERANCE) -> float:
    error = float(np.linalg.norm(got - want) / np.linalg.norm(want))
    if not error <= tolerance:
        raise SystemExit(f"{name} is off by a relative error of {error:.1e}")
    return error


def row(*cells: object) -> str:
    return f"| {' | '.join(map(str, cells))} |"


def header(*titles: str) -> None:
    print(f"\n{row(*titles)}\n{row(*['---'] * len(titles))}")
