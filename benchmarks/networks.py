"""The benchmark's networks as PyTorch modules that take one tensor and give one."""

from collections.abc import Callable

import torch
import transformers
from torch import nn


class FirstOutput(nn.Module):
    """A `transformers` model without its wrapping."""

    def __init__(self, model: nn.Module, **settings: bool) -> None:
        super().__init__()
        self.model, self.settings = model, settings

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.model(x, **self.settings)[0]


def _two_convolutions(channels: int, filters: int) -> nn.Module:
    layers: list[nn.Module] = []
    for depth in channels, filters:
        layers += nn.Conv2d(depth, filters, 3, padding=1, bias=False), nn.BatchNorm2d(filters)
        layers.append(nn.ReLU())
    return nn.Sequential(*layers)


class UNet(nn.Module):
    """One level of a U-Net, with those below it inside."""

    def __init__(self, channels: int, filters: int, levels: int) -> None:
        super().__init__()
        self.down = _two_convolutions(channels, filters)
        self.below = nn.Sequential(
            nn.MaxPool2d(2),
            UNet(filters, 2 * filters, levels - 1)
            if levels > 1
            else _two_convolutions(filters, 2 * filters),
            nn.ConvTranspose2d(2 * filters, filters, 2, stride=2),
        )
        self.up = _two_convolutions(2 * filters, filters)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        skip = self.down(x)
        return self.up(torch.cat([skip, self.below(skip)], 1))


def _classifier(repository: str) -> nn.Module:
    return FirstOutput(transformers.AutoModelForImageClassification.from_pretrained(repository))


def _distilgpt2() -> nn.Module:
    model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    return FirstOutput(model, use_cache=False)


def _mobilenet() -> nn.Module:
    config = transformers.MobileNetV2Config(num_labels=1000, tf_padding=False)
    return FirstOutput(transformers.MobileNetV2ForImageClassification(config))


def _convnext() -> nn.Module:
    # At its initial scale of 1e-6, no block would show in the result that is checked.
    config = transformers.ConvNextConfig(num_labels=1000, layer_scale_init_value=0.5)
    return FirstOutput(transformers.ConvNextForImageClassification(config))


TRAINED: dict[str, Callable[[], nn.Module]] = {
    "resnet-50": lambda: _classifier("microsoft/resnet-50"),
    "vit-b16": lambda: _classifier("google/vit-base-patch16-224"),
    "distilgpt2": _distilgpt2,
}
SEEDED: dict[str, Callable[[], nn.Module]] = {
    "mobilenet-v2": _mobilenet,
    "convnext-t": _convnext,
    "u-net": lambda: nn.Sequential(UNet(3, 32, levels=4), nn.Conv2d(32, 2, 1)),
    "whisper-tiny-encoder": lambda: FirstOutput(
        transformers.WhisperModel(transformers.WhisperConfig()).encoder
    ),
}


def network(name: str, example: torch.Tensor) -> nn.Module:
    if name in TRAINED:
        return TRAINED[name]().eval()
    torch.manual_seed(0)
    model = SEEDED[name]()
    # BatchNorm learns its statistics, or the activations would fade into slow subnormals.
    torch.optim.swa_utils.update_bn([example], model)
    return model.eval()
