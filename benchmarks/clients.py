"""Two of ONNX Runtime's clients, as they are, on ONNX Runtime and on `tenjit.onnxruntime`."""

import importlib
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Annotated

import numpy as np
import onnxruntime
import typer
from huggingface_hub import hf_hub_download

import tenjit.onnxruntime
from benchmarks.report import check, header, row
from benchmarks.timing import race, timed

Run = Callable[[], np.ndarray]

TEXTS = [
    "A tensor compiler turns a model into machine code.",
    "It fuses what would otherwise go through memory, and packs the weights once.",
    "Nothing else in the program has to change.",
    "Short texts too.",
]


def imported_over(runtime: ModuleType, client: str) -> ModuleType:
    """A fresh copy of the package `client`, whose `import onnxruntime` finds `runtime`."""
    for name in [name for name in sys.modules if name.partition(".")[0] == client]:
        del sys.modules[name]
    sys.modules["onnxruntime"] = runtime
    try:
        return importlib.import_module(client)
    finally:
        sys.modules["onnxruntime"] = onnxruntime


def fastembed(runtime: ModuleType) -> Run:
    repository = "Xenova/all-MiniLM-L6-v2"
    for name in "tokenizer", "tokenizer_config", "special_tokens_map", "config":
        folder = Path(hf_hub_download(repository, f"{name}.json")).parent
    hf_hub_download(repository, "onnx/model.onnx")
    embedding = imported_over(runtime, "fastembed").TextEmbedding
    kinds = sys.modules["fastembed.common.model_description"]
    embedding.add_custom_model(
        repository, kinds.PoolingType.MEAN, True, kinds.ModelSource(repository), 384
    )
    model = embedding(repository, specific_model_path=str(folder))
    return lambda: np.array(list(model.embed(TEXTS * 4)))


def piper(runtime: ModuleType) -> Run:
    voice_file = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
    files = [hf_hub_download("rhasspy/piper-voices", voice_file + end) for end in ("", ".json")]
    client = imported_over(runtime, "piper")
    voice = client.PiperVoice.load(*files)
    no_noise = client.SynthesisConfig(noise_scale=0, noise_w_scale=0)
    return lambda: np.concatenate(
        [x.audio_float_array for x in voice.synthesize(TEXTS[0], no_noise)]
    )


def main(rounds: Annotated[int, typer.Option(min=1, help="Turns for each engine.")] = 5) -> None:
    header("client", "tenjit ms", "ONNX Runtime ms", "speed", "error")
    for client in fastembed, piper:
        ours, theirs = client(tenjit.onnxruntime), client(onnxruntime)
        error = check(client.__name__, ours(), theirs(), tolerance=1e-3)
        times = list(race({"ours": timed(ours), "theirs": timed(theirs)}, rounds).values())
        cells = (f"{seconds * 1e3:.1f}" for seconds in times)
        print(
            row(client.__name__, *cells, f"{times[1] / times[0]:.2f}", f"{error:.0e}"), flush=True
        )


if __name__ == "__main__":
    typer.run(main)
