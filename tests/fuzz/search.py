"""Has Hypothesis draw cases, and shrink one that has failed."""

import random
from contextlib import suppress

import hypothesis
from hypothesis import Phase
from hypothesis.errors import Flaky, NoSuchExample

from tests.fuzz.check import Failure
from tests.fuzz.moves import MOST_MOVES, cases

#: So many cases are drawn from one seed, and compiled as one to share the cost of the host
#: program. After so many, Hypothesis spends most draws on variants of earlier ones.
DRAWS = 12
#: The share of each setting is its share of its list.
TARGETS = ("host", "x86-64-v3", "x86-64", "x86-64-v4") * 3 + ("host", "x86-64-v3", "host", "cuda")
FRONTENDS = ("numpy",) * 7 + ("onnx",) * 6 + ("export", "backend")
WEIGHTS = (None,) * 28 + ("f16", "bf16", "q8_0", "q4_0")


class _Stop(BaseException):
    """Hypothesis would take an `Exception` for a result."""


class Bundle:
    """Distinct `cases` that have the same settings, which `seed` picks from the given ones."""

    def __init__(
        self, seed, targets=TARGETS, frontends=FRONTENDS, weights=WEIGHTS, most_moves=MOST_MOVES
    ):
        pick, drawn = random.Random(seed).choice, []
        target, frontend = pick(targets), pick(frontends)
        self._seed, self._strategy = (
            seed,
            cases(
                most_moves,
                # Symbolic sizes make PyTorch's tracing several times slower.
                calls=pick([1, 1, 2] if frontend in ("numpy", "onnx") else [1, 1, 1, 1, 2]),
                target=target,
                frontend=frontend,
                # In the back end's graphs every tensor is an input.
                weights=None if frontend == "backend" else pick(weights),
            ),
        )
        self._find(drawn.append)
        self.cases = list({case.digest: case for case in drawn if case.steps}.values())

    def _find(self, condition):
        phases = Phase.generate, Phase.shrink
        settings = hypothesis.settings(
            max_examples=DRAWS, database=None, deadline=None, phases=phases
        )
        with suppress(NoSuchExample, Flaky, _Stop):
            hypothesis.find(
                self._strategy, condition, settings=settings, random=random.Random(self._seed)
            )

    def shrink(self, case, failure, check, attempts):
        """The smallest case that `check` fails at the same stage, with its failure."""
        failures, tried = {case: failure}, set()

        def fails(other):
            if other == case or (tried and other not in tried):
                tried.add(other)
                try:
                    check(other)
                except Failure as found:
                    failures.update({other: found} if found.stage == failure.stage else {})
            if len(tried) > attempts:
                raise _Stop
            return other in failures

        if attempts:
            self._find(fails)
        return min(failures.items(), key=lambda pair: len(repr(pair[0])))
