"""Has Hypothesis draw cases, and shrink one that has failed."""

import random
from collections import defaultdict
from contextlib import suppress

import hypothesis
from hypothesis import Phase
from hypothesis.errors import NoSuchExample

from tests.fuzz.check import Failure
from tests.fuzz.moves import MOST_MOVES, TARGETS, cases

#: From one seed. After so many, Hypothesis spends most draws on variants of earlier ones.
DRAWS = 10
#: So many cases are compiled as one, which shares out the cost of the host program.
BUNDLE = 6


class _Stop(BaseException):
    """Hypothesis would take an `Exception` for a result."""


class Batch:
    """`count` cases with distinct graphs."""

    def __init__(self, seed, count, targets=TARGETS, most_moves=MOST_MOVES):
        self._strategy, self._seeds, found = cases(targets, most_moves), {}, {}
        seeds = random.Random(seed)
        while len(found) < count:
            self._find((drawn := []).append, seed := seeds.getrandbits(64))
            self._seeds |= dict.fromkeys(drawn, seed)
            found |= {case.digest: case for case in drawn if case.steps}
        self.cases = list(found.values())[:count]

    def _find(self, condition, seed):
        phases = Phase.generate, Phase.shrink
        settings = hypothesis.settings(
            max_examples=DRAWS, database=None, deadline=None, phases=phases
        )
        with suppress(NoSuchExample, _Stop):
            hypothesis.find(
                self._strategy, condition, settings=settings, random=random.Random(seed)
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
            self._find(fails, self._seeds[case])
        return min(failures.items(), key=lambda pair: len(repr(pair[0])))


def bundles(cases):
    alike = defaultdict(list)
    for case in cases:
        alike[case.target, case.calls].append(case)
    return [each[n : n + BUNDLE] for each in alike.values() for n in range(0, len(each), BUNDLE)]
