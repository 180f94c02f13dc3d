"""The options `precision` and `weights`, against float32 and against OpenVINO's default."""

import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Annotated

import numpy as np
import typer
from huggingface_hub import hf_hub_download

import tenjit
from benchmarks import engines
from benchmarks.models import WORKLOADS, Feeds, Workload
from benchmarks.report import check, header, row
from benchmarks.timing import race, timed

MODELS = ["minilm 1x16", "minilm 1x128", "resnet-50", "vit-b16", "distilgpt2 1x128"]
PRECISIONS = {"bf16": 0.01, "int8": 0.06}  # With the relative error that each may have.
WEIGHTS = {"f16": 0.01, "bf16": 0.02, "q8_0": 0.06}


def race_precisions(workload: Workload, threads: int, rounds: int) -> None:
    path, feeds = workload.path, workload.feeds()
    rivals: dict[str, engines.Run] = {
        str(name): partial(engines.compile_pinned(path, feeds, threads, precision=name), **feeds)
        for name in [None, *PRECISIONS]
    }
    rivals["OpenVINO"] = engines.open_vino(path, feeds, threads, precision=None)
    want = rivals["None"]()
    errors = {
        name: check(name, run(), want, PRECISIONS.get(name, 1)) for name, run in rivals.items()
    }
    times = race({name: timed(run) for name, run in rivals.items()}, rounds)
    cells = [f"{times[name] * 1e3:.1f} ({errors[name]:.3f})" for name in list(rivals)[1:]]
    speeds = [times["None"] / times[name] for name in PRECISIONS]
    speeds.append(times["OpenVINO"] / times["bf16"])
    ratios = (f"{speed:.2f}" for speed in speeds)
    print(row(workload, threads, f"{times['None'] * 1e3:.1f}", *cells, *ratios), flush=True)


def race_weights(workload: Workload, threads: int, rounds: int) -> None:
    path, feeds = workload.path, workload.feeds()
    rivals = {
        str(name): partial(engines.compile_pinned(path, feeds, threads, weights=name), **feeds)
        for name in [None, *WEIGHTS]
    }
    for name, tolerance in WEIGHTS.items():
        check(name, rivals[name](), rivals["None"](), tolerance)
    times = race({name: timed(run) for name, run in rivals.items()}, rounds)
    print(row(workload, threads, *(f"{times['None'] / times[n]:.2f}" for n in WEIGHTS)), flush=True)


def sentences() -> Iterator[Feeds]:
    """Those of the project's guide, as MiniLM takes them."""
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(hf_hub_download("Xenova/all-MiniLM-L6-v2", "tokenizer.json"))
    tokenizer.no_padding()
    guide = (Path(__file__).parents[1] / "docs/guide.md").read_text()
    for sentence in re.findall(r"[A-Z][^.|#]{30,}\.", re.sub(r"(?s)```.*?```", "", guide)):
        ids = np.array([tokenizer.encode(sentence).ids])
        yield {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0}


def images() -> Iterator[Feeds]:
    """Crops of the photographs that come with scikit-learn and Matplotlib."""
    from matplotlib import cbook, image
    from sklearn.datasets import load_sample_images

    portrait = image.imread(cbook.get_sample_data("grace_hopper.jpg"))
    mean, deviation = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])
    for photograph in [*load_sample_images().images, portrait]:
        pixels = (photograph.astype(np.float32) / 255 - mean) / deviation
        crops = np.lib.stride_tricks.sliding_window_view(pixels, (224, 224), (0, 1))[::96, ::96]
        yield from ({"pixel_values": crop[None]} for crop in crops.reshape(-1, 3, 224, 224))


def agreement(name: str, examples: list[Feeds]) -> None:
    """Compare a sentence's mean embedding, or an image's logits, with those in float32."""
    results = {}
    for precision in None, *PRECISIONS:
        model = tenjit.compile(Workload(name).path, precision=precision, cache=False)
        outputs = [model(**feeds) for feeds in examples]
        results[precision] = np.array([y.reshape(-1, y.shape[-1]).mean(0) for y in outputs])
    want = results.pop(None)
    for precision, got in results.items():
        lengths = np.linalg.norm(got, axis=1) * np.linalg.norm(want, axis=1)
        cosine = (np.vecdot(got, want) / lengths).min()
        same = f"{(got.argmax(1) == want.argmax(1)).mean():.0%}" if name != "minilm" else ""
        print(row(name, len(examples), precision, f"{cosine:.4f}", same), flush=True)


def main(
    only: Annotated[str, typer.Option(help="Run the workloads whose name contains this.")] = "",
    threads: Annotated[list[int], typer.Option(min=1)] = [1],  # noqa: B006
    rounds: Annotated[int, typer.Option(min=1, help="Turns for each engine.")] = 5,
    precisions: bool = True,
    weights: bool = True,
    accuracy: bool = True,
) -> None:
    chosen = [each for each in WORKLOADS if str(each) in MODELS and only in str(each)]
    if precisions:
        times = (f"{name} ms" for name in ["float32", *PRECISIONS, "OpenVINO"])
        speeds = (f"{name} over float32" for name in PRECISIONS)
        header("model", "threads", *times, *speeds, "bf16 over OpenVINO")
        for workload in chosen:
            for count in threads:
                race_precisions(workload, count, rounds)
    if weights:
        header("model", "threads", *(f"weights={name}" for name in WEIGHTS))
        for workload in (each for each in chosen if each.length):
            for count in threads:
                race_weights(workload, count, rounds)
    if accuracy:
        header("model", "examples", "precision", "lowest cosine", "same top class")
        agreement("minilm", list(sentences()))
        agreement("resnet-50", list(images()))


if __name__ == "__main__":
    typer.run(main)
