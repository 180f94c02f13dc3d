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
from tests.fuzz.frontends import load_torch  # noqa: E402
from tests.fuzz.moves import MOST_MOVES  # noqa: E402
from tests.fuzz.search import FRONTENDS, TARGETS, WEIGHTS, Bundle  # noqa: E402

#: After so many bundles the worker is replaced, as the emulator never unloads a module.
#: A new one takes seconds to warm up.
BUNDLES_PER_WORKER = 150
#: One bundle in so many is interpreted after each pass, and so is a single case that fails.
THOROUGH = 6
#: Seconds of CPU time after which a case is taken to hang.
PATIENCE = 60


def _check_in_time(case, after_each_pass):
    signal.setitimer(signal.ITIMER_PROF, PATIENCE)
    signal.alarm(10 * PATIENCE)  # A deadlock takes no CPU time.
    try:
        return check(case, after_each_pass)
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.alarm(0)


class Worker:
    """Checks cases in another process, so that a crash is a failure like any other."""

    pool = None

    def check(self, case, after_each_pass=True):
        context = multiprocessing.get_context("fork")
        self.pool = self.pool or ProcessPoolExecutor(1, context, initializer=gc.freeze)
        try:
            return self.pool.submit(_check_in_time, case, after_each_pass).result()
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

    def check(self, cases, bundle, after_each_pass):
        """Check `cases` as one. If that fails or is refused, check each half of them."""
        whole, failures = Case.joined(cases), self.counts["failed"]
        try:
            counts = self.worker.check(whole, after_each_pass)
        except Failure as found:
            counts, failure = None, found
        if counts and not counts["refused"]:
            self.counts += counts
            for case in cases:
                self.counts.update(["passed", *_kinds(case)])
            self.passed.update(case.digest for case in cases)
            with self.ledger.open("a") as file:
                file.write("".join(f"{case.digest}\n" for case in cases))
        elif len(cases) > 1:
            for half in cases[::2], cases[1::2]:
                self.check(half, bundle, after_each_pass or not counts)
            if not counts and failures == self.counts["failed"]:
                self.save(whole, failure)
        elif counts:
            self.counts += counts
        elif not after_each_pass:
            self.check(cases, bundle, after_each_pass=True)
        else:
            self.save(*bundle.shrink(whole, failure, self.worker.check, self.shrinks))

    def save(self, case, failure):
        self.counts["failed"] += 1
        path = self.folder / f"{case.digest}.case"
        path.write_text("".join(f"# {line}\n" for line in str(failure).splitlines()) + str(case))
        print(f"{path}: {failure}\n{case.settings}\n{case.source}", flush=True)

    def __str__(self):
        return (
            f"{self.counts['passed']} graphs passed and {self.counts['failed']} failed;"
            f" {len(self.passed)} distinct ones have passed in {self.folder}"
        )


def _kinds(case):
    yield from (f"on {case.target}", f"through {case.frontend}")
    if "narrowed" in repr(case):
        yield f"with weights {case.weights}"
    if "Place(" in case.source:
        yield "with random ops"
    if any(x.elements == "outliers" for x in case.inputs):
        yield "with outliers"


def _chosen(names, known):
    if unknown := set(names or ()) - set(known):
        choices = ", ".join(sorted(filter(None, set(known))))
        raise typer.BadParameter(f"{min(unknown)!r} is none of {choices}")
    return tuple(names or known)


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
    frontend: Annotated[list[str] | None, Option(help="Only these, such as onnx.")] = None,
    weights: Annotated[list[str] | None, Option(help="Only these, such as q4_0.")] = None,
    moves: Annotated[int, Option(min=2, help="The most in a program.")] = MOST_MOVES,
    keep_going: Annotated[bool, Option(help="Go on after a failure.")] = False,
    shrinks: Annotated[int, Option(help="How many smaller cases to try for a failure.")] = 200,
    folder: Annotated[Path, Option(help="For failures, and what has passed.")] = Path("build/fuzz"),
):
    """Compare random array programs, compiled, with NumPy."""
    if replay:
        raise typer.Exit(not all(list(map(_replay, replay))))
    settings = [*map(_chosen, (target, frontend, weights), (TARGETS, FRONTENDS, WEIGHTS))]
    if {"export", "backend"} & set(settings[1]):
        load_torch()
    gc.set_threshold(50_000)  # The default spends a fifteenth of the time on collections.
    folder.mkdir(parents=True, exist_ok=True)
    seed = random.randrange(10**6) if seed is None else seed
    print(f"--seed {seed}", flush=True)
    run, end = Run(folder, shrinks), time.monotonic() + 60 * minutes

    def is_over():
        failed = run.counts["failed"] and not keep_going
        return failed or run.counts["passed"] >= graphs or time.monotonic() > end

    for number in itertools.takewhile(lambda _: not is_over(), itertools.count(1)):
        bundle = Bundle(f"{seed}.{number}", *settings, moves)
        if cases := [case for case in bundle.cases if case.digest not in run.passed]:
            run.check(cases, bundle, after_each_pass=number % THOROUGH == 0)
        if number % BUNDLES_PER_WORKER == 0:
            run.worker.close()
        if number % 50 == 0:
            print(run, flush=True)
    run.worker.close()
    for _, names in itertools.groupby(sorted(run.counts), lambda name: name.split()[0]):
        print(", ".join(f"{name} {run.counts[name]}" for name in names))
    seconds = sum(os.times()[:4])
    print(
        f"{run}\n{seconds:.0f} seconds of CPU time, {run.counts['passed'] / seconds:.1f} a second"
    )
    raise typer.Exit(bool(run.counts["failed"]))


if __name__ == "__main__":
    app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)
    app.command()(main)
    app()
