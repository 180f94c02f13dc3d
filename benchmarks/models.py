"""The benchmark's models, fetched by name and exported once, and inputs for them."""

import os
import tempfile
import warnings
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from huggingface_hub import cached_assets_path, hf_hub_download

Feeds = dict[str, np.ndarray]

_EXPORTED = {
    "resnet-50": ("microsoft/resnet-50", "AutoModelForImageClassification"),
    "vit-b16": ("google/vit-base-patch16-224", "AutoModelForImageClassification"),
    "distilgpt2": ("distilbert/distilgpt2", "AutoModelForCausalLM"),
}


@dataclass(frozen=True)
class Workload:
    model: str
    batch: int = 1
    #: Tokens in a sequence, or None for an image model.
    length: int | None = None

    def __str__(self) -> str:
        return f"{self.model} {self.batch}x{self.length}" if self.length else self.model

    @property
    def path(self) -> Path:
        if self.model == "minilm":
            return Path(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"))
        folder = cached_assets_path("tenjit", "onnx") / self.model
        if not folder.exists():
            with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
                (staging := Path(scratch) / self.model).mkdir()
                _export(self, staging / "model.onnx")
                os.rename(staging, folder)
        return folder / "model.onnx"

    def feeds(self) -> Feeds:
        rng = np.random.default_rng(0)
        if self.length is None:
            return {"pixel_values": rng.standard_normal((self.batch, 3, 224, 224), np.float32)}
        ids = rng.integers(1000, 30000, (self.batch, self.length))
        if self.model == "minilm":
            return {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0}
        return {"input_ids": ids}


WORKLOADS = [
    Workload("minilm", 1, 16),
    Workload("minilm", 1, 128),
    Workload("minilm", 8, 128),
    Workload("resnet-50"),
    Workload("vit-b16"),
    Workload("distilgpt2", 1, 128),
]


def _export(workload: Workload, path: Path) -> None:
    """Write the model with a symbolic batch size and length."""
    import torch
    import transformers

    repository, loader = _EXPORTED[workload.model]
    text = workload.length is not None
    # At size 1, the exporter would take the batch for a constant.
    ((name, example),) = Workload(workload.model, 2, 8 if text else None).feeds().items()

    class Logits(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.model = getattr(transformers, loader).from_pretrained(repository)

        def forward(self, x: torch.Tensor) -> torch.Tensor:
            return self.model(x, **{"use_cache": False} if text else {}).logits

    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            Logits().eval(),
            (torch.from_numpy(example),),
            path,
            input_names=[name],
            output_names=["logits"],
            dynamic_shapes=({0: "batch", 1: "length"} if text else {0: "batch"},),
            verbose=False,
        )
