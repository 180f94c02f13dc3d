"""Language models against llama.cpp: the prompt, decoding, the first token and memory."""

import itertools
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from benchmarks import llm_reference
from benchmarks.timing import SETTLE_SECONDS
from tenjit import llm
from tenjit.cli.measure import DECODE_TOKENS, PROMPT_TOKENS, decode_rate, prefill_rate

REPEATS = 3
PROMPT = "The three things that matter most in a compiler are"

#: A child's peak memory starts at its parent's, so a small process stands in between.
_WATCH = """
import resource, subprocess, sys, time
start = time.perf_counter()
with subprocess.Popen(sys.argv[1:], stdout=subprocess.PIPE) as child:
    child.stdout.read(1)
    first = time.perf_counter()
    child.stdout.read()
print(first - start, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1024)
sys.exit(child.returncode)
"""

Figure = Callable[[], float]


def output(*command: object) -> str:
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(f"{command[0]} failed with status {done.returncode}:\n{done.stderr}")
    return done.stdout


def cost(*command: object) -> list[float]:
    """The seconds until it first prints, and its peak resident memory in MiB."""
    return list(map(float, output(sys.executable, "-S", "-c", _WATCH, *command).split()))


def in_turns(rounds: int, *rivals: Figure) -> list[float]:
    def turn(rival: Figure) -> float:
        time.sleep(SETTLE_SECONDS)
        return rival()

    turns = [list(map(turn, rivals)) for _ in range(rounds)]
    return [statistics.median(figures) for figures in zip(*turns)]


@dataclass(frozen=True)
class Race:
    path: Path
    llama_bench: Path
    threads: int
    rounds: int

    def ours(self, command: str, *flags: object) -> list[object]:
        start = [sys.executable, "-m", "tenjit.cli", command, self.path]
        return [*start, "--threads", self.threads, *flags]

    def theirs(self, prompt: int, decode: int, *flags: object) -> list[object]:
        start = [self.llama_bench, "-m", self.path, "-t", self.threads, "-o", "jsonl"]
        return [*start, "-p", prompt, "-n", decode, *flags]

    def speeds(self, rate: Figure, prompt: int, decode: int, depth: int) -> list[float]:
        """llama.cpp races with or without flash attention, whichever a first try finds faster."""

        def ours() -> float:
            return statistics.median([rate() for _ in range(1 + REPEATS)][1:])

        def theirs(flash: str) -> float:
            command = self.theirs(prompt, decode, "-d", depth, "-r", REPEATS, "-fa", flash)
            return statistics.median(json.loads(output(*command))["samples_ts"])

        return in_turns(self.rounds, ours, partial(theirs, max(["on", "off"], key=theirs)))

    def rows(self, depth: int) -> Iterator[tuple[str, list[float]]]:
        model, turns = llm.load(self.path, threads=self.threads), itertools.count(1)
        got, want = llm_reference.perplexities(model, self.path)
        if not abs(got / want - 1) <= llm_reference.TOLERANCE:
            raise SystemExit(f"{self.path}: the perplexity is {got:.3f}, and should be {want:.3f}")
        print(f"\n{self.path.name}: perplexity {got:.3f}, and {want:.3f} dequantized in float32")
        print("\n| figure | tenjit | llama.cpp | ratio |\n| --- | --- | --- | --- |")

        prompt = self.speeds(lambda: prefill_rate(model, next(turns)), PROMPT_TOKENS, 0, 0)
        yield f"prompt of {PROMPT_TOKENS}, tokens/s", prompt
        for start in 0, depth:
            decode = self.speeds(partial(decode_rate, model, 0, start), 0, DECODE_TOKENS, start)
            yield f"decode {DECODE_TOKENS} after {start}, tokens/s", decode

        starts = (
            self.ours("generate", "--prompt", PROMPT, "--max-tokens", 1),
            self.theirs(len(model.tokenizer.encode(PROMPT)), 0, "-r", 1, "--no-warmup"),
        )
        cost(*starts[0])  # Writes the bytecode.
        firsts = (lambda start=start: 1e3 * cost(*start)[0] for start in starts)
        yield "first token, ms", in_turns(self.rounds, *firsts)
        benches = (
            self.ours("bench", "--seconds", 0),
            self.theirs(PROMPT_TOKENS, DECODE_TOKENS, "-r", 1),
        )
        yield "peak memory, MiB", [cost(*bench)[1] for bench in benches]


def main(
    files: Annotated[list[Path], typer.Argument(exists=True, help="GGUF files.")],
    llama_bench: Annotated[Path, typer.Option(exists=True, help="Compiled for this CPU.")],
    threads: Annotated[int, typer.Option(min=1)] = 2,
    rounds: Annotated[int, typer.Option(min=1, help="Turns for each engine.")] = 5,
    depth: Annotated[int, typer.Option(min=1, help="The tokens before a long decode.")] = 2048,
) -> None:
    print(f"Medians of {rounds} turns with {threads} threads")
    with tempfile.TemporaryDirectory() as bytecode:
        # Every package gets its bytecode, as after `pip install`.
        os.environ |= {"PYTHONPYCACHEPREFIX": bytecode, "PYTHONDONTWRITEBYTECODE": ""}
        for path in files:
            race = Race(path, llama_bench.resolve(), threads, rounds)
            for figure, (ours, theirs) in race.rows(depth):
                ratio = ours / theirs if figure.endswith("/s") else theirs / ours
                print(f"| {figure} | {ours:.0f} | {theirs:.0f} | {ratio:.2f} |", flush=True)


if __name__ == "__main__":
    typer.run(main)
