"""The benchmark's models, fetched by name and exported once, and inputs for them."""

import os
import tempfile
import warnings
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from huggingface_hub import cached_assets_path, hf_hub_download

Feeds = dict[str, np.ndarray]

_MINILM_FILES = {"minilm": "onnx/model.onnx", "minilm-int8": "onnx/model_quantized.onnx"}


@dataclass(frozen=True)
class Workload:
    model: str
    batch: int = 1
    #: Tokens in a sequence, for a model of text.
    length: int | None = None
    #: Height and width, for a model of images that takes any. The others take 224 by 224.
    image: tuple[int, int] | None = None

    def __str__(self) -> str:
        sizes = (self.batch, self.length) if self.length else self.image
        return f"{self.model} {sizes[0]}x{sizes[1]}" if sizes else self.model

    @property
    def path(self) -> Path:
        if self.model in _MINILM_FILES:
            return Path(hf_hub_download("Xenova/all-MiniLM-L6-v2", _MINILM_FILES[self.model]))
        folder = cached_assets_path("tenjit", "onnx") / self.model
        if not folder.exists():
            with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
                (staging := Path(scratch) / self.model).mkdir()
                _export(self, staging / "model.onnx")
                os.rename(staging, folder)
        return folder / "model.onnx"

    def feeds(self) -> Feeds:
        rng = np.random.default_rng(0)
        if self.model == "whisper-tiny-encoder":
            return {"input_features": rng.standard_normal((self.batch, 80, 3000), np.float32)}
        if self.length is None:
            shape = self.batch, 3, *(self.image or (224, 224))
            return {"pixel_values": rng.standard_normal(shape, np.float32)}
        ids = rng.integers(1000, 30000, (self.batch, self.length))
        if self.model in _MINILM_FILES:
            return {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0}
        return {"input_ids": ids}


WORKLOADS = [
    Workload("minilm", 1, 16),
    Workload("minilm", 1, 128),
    Workload("minilm", 8, 128),
    Workload("resnet-50"),
    Workload("vit-b16"),
    Workload("distilgpt2", 1, 128),
    Workload("mobilenet-v2", image=(224, 224)),
    Workload("convnext-t", image=(224, 224)),
    Workload("u-net", image=(240, 320)),
    Workload("whisper-tiny-encoder"),
]
#: They are left out of the mean.
QUANTIZED = [Workload("minilm-int8", *size) for size in [(1, 16), (1, 128), (8, 128)]]


def _export(workload: Workload, path: Path) -> None:
    """Write the model with a symbolic batch size, and length or size of image."""
    import torch

    from benchmarks.networks import network

    # At size 1, the exporter would take the batch for a constant.
    ((name, array),) = replace(workload, batch=2, length=workload.length and 8).feeds().items()
    example = torch.from_numpy(array)
    axes = {1: "length"} if workload.length else {2: "height", 3: "width"} if workload.image else {}
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            network(workload.model, example),
            (example,),
            path,
            input_names=[name],
            output_names=["logits"],
            dynamic_shapes=({0: "batch", **axes},),
            verbose=False,
        )
