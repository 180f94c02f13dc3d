"""`python -m tests.fuzz`: a long run. See docs/fuzzing.md."""

import gc
import itertools
import math
import multiprocessing
import os
import random
import signal
import time
import traceback
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from tests import emulate

emulate.install()  # Before the compiler is imported.

from tests.fuzz.cases import Case  # noqa: E402
from tests.fuzz.check import Failure, check  # noqa: E402
from tests.fuzz.moves import MOST_MOVES, TARGETS  # noqa: E402
from tests.fuzz.search import Batch, bundles  # noqa: E402

#: Cases are drawn so many at a time.
BATCH = 250
#: Seconds of CPU time after which a case is taken to hang.
PATIENCE = 60


def _check_in_time(case):
    signal.setitimer(signal.ITIMER_PROF, PATIENCE)
    try:
        return check(case)
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)


class Worker:
    """Checks cases in another process, so that a crash is a failure like any other."""

    pool = None

    def check(self, case):
        context = multiprocessing.get_context("fork")
        self.pool = self.pool or ProcessPoolExecutor(1, context, initializer=gc.freeze)
        try:
            return self.pool.submit(_check_in_time, case).result()
        except BrokenProcessPool:
            self.close()
            raise Failure("crashed or hung", "the process ended") from None
        except Failure:
            if case.target == "cuda":
                self.close()  # A fault on a GPU is sticky.
            raise

    def close(self):
        if self.pool:
            self.pool.shutdown()
        self.pool = None


class Run:
    def __init__(self, folder, shrinks):
        self.folder, self.shrinks, self.ledger = folder, shrinks, folder / "passed.txt"
        self.passed = set(self.ledger.read_text().split()) if self.ledger.exists() else set()
        self.counts, self.worker = Counter(), Worker()

    def check(self, bundle, batch):
        whole, failures = Case.joined(bundle), self.counts["failed"]
        try:
            counts = self.worker.check(whole)
        except Failure as found:
            counts, failure = None, found
        if counts and not counts["refused"]:
            self.counts += counts + Counter(
                {"passed": len(bundle), f"on {whole.target}": len(bundle)}
            )
            self.passed.update(case.digest for case in bundle)
            with self.ledger.open("a") as file:
                file.writelines(f"{case.digest}\n" for case in bundle)
        elif len(bundle) > 1:
            for case in bundle:
                self.check([case], batch)
            if not counts and failures == self.counts["failed"]:
                self.save(whole, failure)
        elif counts:
            self.counts += counts
        else:
            self.save(*batch.shrink(whole, failure, self.worker.check, self.shrinks))

    def save(self, case, failure):
        self.counts["failed"] += 1
        path = self.folder / f"{case.digest}.case"
        path.write_text("".join(f"# {line}\n" for line in str(failure).splitlines()) + str(case))
        print(f"{path}: {failure}\n{case.source}", flush=True)

    def __str__(self):
        return (
            f"{self.counts['passed']} graphs passed and {self.counts['failed']} failed;"
            f" {len(self.passed)} distinct ones have passed in {self.folder}"
        )


def _replay(path):
    try:
        check(Case.read(path.read_text()))
    except Failure as failure:
        if failure.__cause__:
            traceback.print_exception(failure.__cause__)
        print(f"{path}: {failure}")
        return False
    print(f"{path}: passes")
    return True


def main(
    replay: Annotated[list[Path] | None, typer.Argument(help="Only check these cases.")] = None,
    graphs: Annotated[int, Option(help="Stop when so many new graphs have passed.")] = 20_000,
    minutes: Annotated[float, Option(help="Or stop after this long.")] = math.inf,
    seed: Annotated[int | None, Option(help="By default a fresh one.")] = None,
    target: Annotated[list[str] | None, Option(help="Only these, such as cuda.")] = None,
    moves: Annotated[int, Option(min=2, help="The most in a program.")] = MOST_MOVES,
    keep_going: Annotated[bool, Option(help="Go on after a failure.")] = False,
    shrinks: Annotated[int, Option(help="How many smaller cases to try for a failure.")] = 200,
    folder: Annotated[Path, Option(help="For failures, and what has passed.")] = Path("build/fuzz"),
):
    """Compare random array programs, compiled, with NumPy."""
    if replay:
        raise typer.Exit(not all(list(map(_replay, replay))))
    if unknown := set(target or ()) - set(TARGETS):
        raise typer.BadParameter(f"{min(unknown)!r} is none of {sorted(set(TARGETS))}")
    folder.mkdir(parents=True, exist_ok=True)
    seed = random.randrange(10**6) if seed is None else seed
    print(f"--seed {seed}", flush=True)
    run, end = Run(folder, shrinks), time.monotonic() + 60 * minutes

    def is_over():
        failed = run.counts["failed"] and not keep_going
        return failed or run.counts["passed"] >= graphs or time.monotonic() > end

    for number in itertools.takewhile(lambda _: not is_over(), itertools.count()):
        batch = Batch(
            f"{seed}.{number}",
            min(BATCH, graphs - run.counts["passed"]),
            tuple(target or TARGETS),
            moves,
        )
        for bundle in bundles(case for case in batch.cases if case.digest not in run.passed):
            if not is_over():
                run.check(bundle, batch)
        run.worker.close()  # The emulator never unloads a module.
        print(run, flush=True)
    print(", ".join(f"{name} {count}" for name, count in sorted(run.counts.items())))
    print(f"{sum(os.times()[:4]):.0f} seconds of CPU time")
    raise typer.Exit(bool(run.counts["failed"]))


if __name__ == "__main__":
    typer.run(main)
