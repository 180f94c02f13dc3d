"""Has Hypothesis draw cases, and shrink one that has failed."""

import random
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass

import hypothesis
from hypothesis import Phase
from hypothesis.errors import NoSuchExample

from tests.fuzz.check import Failure
from tests.fuzz.moves import TARGETS, cases

#: So many cases are compiled as one, which shares out the cost of the host program. It also shows
#: a kernel that is shared where it should not be, since Hypothesis draws cases that are much alike.
BUNDLE = 6


class _Stop(BaseException):
    """Hypothesis would take an `Exception` for a result."""


@dataclass(frozen=True)
class Search:
    seed: int | str
    draws: int
    targets: tuple[str, ...] = TARGETS

    def _find(self, condition):
        phases = Phase.generate, Phase.shrink
        settings = hypothesis.settings(max_examples=self.draws, database=None, phases=phases)
        with suppress(NoSuchExample, _Stop):
            rng = random.Random(self.seed)
            hypothesis.find(cases(self.targets), condition, settings=settings, random=rng)

    def cases(self):
        """With distinct graphs."""
        drawn = []
        self._find(drawn.append)
        return list({case.digest: case for case in drawn if case.steps}.values())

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


def bundles(cases):
    alike = defaultdict(list)
    for case in cases:
        alike[case.target, case.calls].append(case)
    return [each[n : n + BUNDLE] for each in alike.values() for n in range(0, len(each), BUNDLE)]
