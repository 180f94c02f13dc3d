"""Makes `nn.Transformer` and its parts one graph, with the results of eager's fast paths."""

import contextlib
import math
from collections.abc import Iterator
from types import FunctionType
from typing import Any

import torch
from torch import fx, nn
from torch.backends import mha

_ENCODE = nn.TransformerEncoder.forward
_encode_densely = FunctionType(_ENCODE.__code__, _ENCODE.__globals__)


def _encode(
    self: Any, src: Any, mask: Any = None, src_key_padding_mask: Any = None, is_causal: Any = None
) -> Any:
    """In inference, eager drops the padding at the ends of the sequences, and gives zeros there."""
    if mask is not None or src_key_padding_mask is None or not _drops_padding(self, src):
        return _encode_densely(self, src, mask, src_key_padding_mask, is_causal)
    hidden = src_key_padding_mask.bool()
    dropped = torch.arange(src.shape[1], device=src.device) >= (~hidden).sum(1, keepdim=True)
    if getattr(self, "mask_check", True):
        dropped = dropped & (dropped == hidden).all()
    else:
        hidden = dropped
    x = src.masked_fill(dropped[..., None], 0)
    for layer in self.layers:
        x = layer(x, src_key_padding_mask=hidden, is_causal=is_causal is True)
    x = x.masked_fill(dropped[..., None], 0)
    return x if self.norm is None else self.norm(x)


# `substitute_in_graph` does not reach a module's `forward`.
_ENCODE._torchdynamo_inline = _encode  # type: ignore[attr-defined]


def _drops_padding(encoder: Any, x: Any) -> bool:
    first = encoder.layers[0]
    is_trained = torch.is_grad_enabled() and any(t.requires_grad for t in (x, *first.parameters()))
    if first.training or is_trained or torch.is_autocast_enabled() or x.ndim != 3:
        return False
    return mha.get_fastpath_enabled() and getattr(encoder, "use_nested_tensor", False)


@torch.compiler.substitute_in_graph(nn.functional._canonical_mask)
def _canonical_mask(
    mask: Any,
    mask_name: str,
    other_type: Any,
    other_name: str,
    target_type: Any,
    check_other: bool = True,
) -> Any:
    """Torch's warns when a mask of bools meets one of floats, which would break the graph."""
    if mask is None or mask.is_floating_point():
        return mask
    return torch.zeros_like(mask, dtype=target_type).masked_fill(mask, -math.inf)


def _is_causal_hint(mask: Any, is_causal: bool | None = None, size: Any = None) -> bool:
    """`nn.Transformer` reads a mask's elements, only to pass on a hint that it is causal."""
    return is_causal is True


torch.compiler.substitute_in_graph(nn.modules.transformer._detect_is_causal_mask)(_is_causal_hint)


@contextlib.contextmanager
def exportable() -> Iterator[None]:
    """Substitute `_encode` and `_is_causal_hint` for `torch.export`, which has no Dynamo."""
    module: Any = nn.modules.transformer
    forward, detect = module.TransformerEncoder.forward, module._detect_is_causal_mask
    module.TransformerEncoder.forward = _encode if forward is _ENCODE else forward
    module._detect_is_causal_mask = _is_causal_hint
    try:
        yield
    finally:
        module.TransformerEncoder.forward, module._detect_is_causal_mask = forward, detect


def follow_autocast(module: fx.GraphModule) -> None:
    """The fused layer's products are autocast, which its fake kernel does not know."""
    fused = torch._transformer_encoder_layer_fwd
    for node in module.graph.find_nodes(op="call_function", target=fused):
        with module.graph.inserting_before(node):
            node.update_arg(0, module.graph.call_function(_autocast, node.args[:1]))
        module.recompile()


def _autocast(x: Any) -> Any:
    is_cast = torch.is_autocast_enabled(x.device.type) and x.dtype != torch.float64
    return x.to(torch.get_autocast_dtype(x.device.type)) if is_cast else x
