"""The table of architectures: how each family of models differs from Llama.

A row speaks in the keys of config.json, and says how a GGUF file's keys translate to those. The
keys that a row names are all that its models may have, beyond those that every model has.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any

import tenjit
from tenjit.llm.decoder import Architecture, Layer, gelu
from tenjit.llm.rope import Rope

#: The keys of config.json, as attributes.
Config = SimpleNamespace
#: Reads a key of a GGUF file by its name after the architecture's, with an optional default.
Getter = Callable[..., Any]


@dataclass(frozen=True)
class Gguf:
    """A family in GGUF files, as llama.cpp reads them."""

    name: str
    #: Whether the converter reorders Q and K, so that RoPE pairs adjacent features.
    interleaved: bool = False
    config: Callable[[Getter], dict[str, Any]] = lambda get: {}
    #: Patterns of keys that change nothing, and keys that are accepted only with one value.
    harmless: str = ""
    fixed: Mapping[str, Any] = field(default_factory=dict)
    #: The decoder's names for tensors, where they are not the file's.
    tensors: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Family:
    #: How the names of its classes in `transformers` start.
    classes: str
    gguf: Gguf | None = None
    #: Its own keys, with the values that `transformers` gives them if they are absent.
    defaults: Mapping[str, Any] = field(default_factory=dict)
    #: The fields of `Architecture` that are not Llama's.
    network: Callable[[Config], dict[str, Any]] = lambda c: {}
    layer: Callable[[Config, int], Layer] = lambda c, n: Layer()
    #: As for `Gguf`, but of a folder.
    harmless: str = ""
    fixed: Mapping[str, Any] = field(default_factory=dict)
    tensors: Mapping[str, str] = field(default_factory=dict)
    #: The tensors that have biases whatever the config says.
    biased: tuple[str, ...] = ()
    #: What a norm adds to its weights. GGUF files have added it already.
    norm_offset: float = 0

    def config(self, given: Mapping[str, Any]) -> Config:
        c = Config(**{**_DEFAULTS, **self.defaults, **given})
        c.num_key_value_heads = c.num_key_value_heads or c.num_attention_heads
        c.head_dim = c.head_dim or c.hidden_size // c.num_attention_heads
        return c

    def architecture(self, c: Config, rope: Rope, window_rope: Rope | None) -> Architecture:
        layers = tuple(self.layer(c, number) for number in range(c.num_hidden_layers))
        heads = c.num_attention_heads, c.num_key_value_heads, c.head_dim
        return Architecture(layers, *heads, c.rms_norm_eps, rope, window_rope, **self.network(c))


_DEFAULTS = {
    "num_key_value_heads": None,
    "head_dim": None,
    "rms_norm_eps": 1e-6,
    "rope_theta": 10_000,
    "tie_word_embeddings": False,
    "layer_types": None,
}


def _window(c: Config, number: int, usually: bool) -> int | None:
    """A layer's window. Without `layer_types`, it has one if it `usually` does."""
    slides = c.layer_types[number] == "sliding_attention" if c.layer_types else usually
    return c.sliding_window if slides else None


def _qwen_layer(c: Config, n: int) -> Layer:
    return Layer(_window(c, n, n >= c.max_window_layers) if c.use_sliding_window else None)


def _qwen_moe_layer(c: Config, n: int) -> Layer:
    routes = n not in (c.mlp_only_layers or ()) and (n + 1) % c.decoder_sparse_step == 0
    return Layer(c.sliding_window if c.use_sliding_window else None, routes=routes)


def _smollm3_layer(c: Config, n: int) -> Layer:
    rotates = bool(c.no_rope_layers[n] if c.no_rope_layers else (n + 1) % c.no_rope_layer_interval)
    return Layer(_window(c, n, c.use_sliding_window and not rotates), rotates)


def _smollm3_in_gguf(get: Getter) -> dict[str, Any]:
    """llama.cpp leaves out the RoPE of every fourth layer, whatever the file says."""
    given = get("attention.rope_pattern", [])
    if any(bool(rotates) != bool(n % 4) for n, rotates in enumerate(given, 1)):
        raise tenjit.UnsupportedError(f"attention.rope_pattern = {given} is not supported")
    return {}


def _gemma3_in_gguf(get: Getter) -> dict[str, Any]:
    pattern, is_27b = get("attention.sliding_window_pattern", 6), get("block_count") == 62
    kinds = "full_attention", "sliding_attention"
    usual_size = get("embedding_length") // get("attention.head_count")
    return {
        "sliding_window": get("attention.sliding_window", 0) or None,
        "sliding_window_pattern": pattern,
        "layer_types": [kinds[slides] for slides in pattern] if isinstance(pattern, list) else None,
        "rope_local_base_freq": get("rope.freq_base_swa", 10_000),
        "query_pre_attn_scalar": usual_size if is_27b else get("attention.key_length", usual_size),
        "final_logit_softcapping": get("final_logit_softcapping", None),
    }


def _gemma3_layer(c: Config, n: int) -> Layer:
    period = None if c.layer_types else c.sliding_window_pattern
    return Layer(_window(c, n, not period or (n + 1) % period != 0))


def _granite(c: Config) -> dict[str, Any]:
    return {
        "attention_scale": c.attention_multiplier,
        "embedding_scale": c.embedding_multiplier,
        "residual_scale": c.residual_multiplier,
        "logit_scale": 1 / c.logits_scaling,
    }


_BIASES = {"attention_bias": False, "mlp_bias": False}
_QWEN_WINDOWS = {"use_sliding_window": False, "sliding_window": 4096, "max_window_layers": 28}
_GRANITE_SCALES = dict.fromkeys(
    ["attention_multiplier", "embedding_multiplier", "residual_multiplier", "logits_scaling"], 1
)

#: By the `model_type` of config.json.
FAMILIES = {
    "llama": Family("Llama LLaMA", Gguf("llama", interleaved=True), _BIASES),
    # Its GGUF files are those of `llama`, and have no window.
    "mistral": Family(
        "Mistral",
        defaults={"sliding_window": 4096},
        layer=lambda c, n: Layer(_window(c, n, True)),
    ),
    "qwen2": Family(
        "Qwen2",
        Gguf("qwen2"),
        _QWEN_WINDOWS,
        layer=_qwen_layer,
        biased=("attn_q", "attn_k", "attn_v"),
    ),
    "qwen3": Family(
        "Qwen3",
        Gguf("qwen3"),
        {**_QWEN_WINDOWS, "head_dim": 128, "attention_bias": False},
        lambda c: {"head_norms": True},
        _qwen_layer,
    ),
    "qwen3_moe": Family(
        "Qwen3Moe",
        Gguf(
            "qwen3moe",
            config=lambda get: {
                "num_experts_per_tok": get("expert_used_count"),
                "norm_topk_prob": True,
            },
            harmless="expert_count expert_feed_forward_length expert_shared_feed_forward_length",
        ),
        {
            **_QWEN_WINDOWS,
            "attention_bias": False,
            "num_experts_per_tok": 8,
            "norm_topk_prob": False,
            "decoder_sparse_step": 1,
            "mlp_only_layers": None,
        },
        lambda c: {
            "head_norms": True,
            "used_experts": c.num_experts_per_tok,
            "normalizes_shares": c.norm_topk_prob,
        },
        _qwen_moe_layer,
        harmless="""num_experts num_local_experts moe_intermediate_size output_router_logits
            router_aux_loss_coef shared_expert_intermediate_size""",
        fixed={"qkv_bias": False, "use_qk_norm": True},
    ),
    "gemma3_text": Family(
        "Gemma3 Gemma3Text",
        Gguf("gemma3", config=_gemma3_in_gguf),
        {
            "num_attention_heads": 8,
            "num_key_value_heads": 4,
            "head_dim": 256,
            "max_position_embeddings": 131_072,
            "tie_word_embeddings": True,
            "attention_bias": False,
            "rope_theta": 1e6,
            "rope_local_base_freq": 10_000,
            "sliding_window": 4096,
            "sliding_window_pattern": 6,
            "query_pre_attn_scalar": 256,
            "final_logit_softcapping": None,
        },
        lambda c: {
            "activation": gelu,
            "head_norms": True,
            "post_norms": True,
            "attention_scale": c.query_pre_attn_scalar**-0.5,
            "embedding_scale": c.hidden_size**0.5,
            "logit_cap": c.final_logit_softcapping,
        },
        _gemma3_layer,
        harmless="hidden_act",
        fixed={"hidden_activation": "gelu_pytorch_tanh", "use_bidirectional_attention": False},
        tensors={
            "post_attention_layernorm": "post_attention_norm",
            "pre_feedforward_layernorm": "ffn_norm",
            "post_feedforward_layernorm": "post_ffw_norm",
        },
        norm_offset=1,
    ),
    "phi3": Family(
        "Phi3",
        # llama.cpp ignores the window, since converters have written wrong ones.
        Gguf("phi3", harmless="attention.sliding_window", tensors={"ffn_up": "ffn_gate_up"}),
        {
            "rms_norm_eps": 1e-5,
            "sliding_window": None,
            "partial_rotary_factor": 1,
            "original_max_position_embeddings": 4096,
        },
        layer=lambda c, n: Layer(c.sliding_window),
        harmless="auto_map",  # It names a copy of the code that `transformers` now has.
        fixed={"lm_head_bias": False, "full_attn_mod": 1, "interpolate_factor": 1},
        tensors={"self_attn.qkv_proj": "attn_qkv", "mlp.gate_up_proj": "ffn_gate_up"},
    ),
    "smollm3": Family(
        "SmolLM3",
        Gguf("smollm3", interleaved=True, config=_smollm3_in_gguf),
        {
            **_BIASES,
            "rope_theta": 2e6,
            "tie_word_embeddings": True,
            "use_sliding_window": False,
            "sliding_window": None,
            "no_rope_layers": None,
            "no_rope_layer_interval": 4,
        },
        layer=_smollm3_layer,
    ),
    "granite": Family(
        "Granite",
        Gguf(
            "granite",
            interleaved=True,
            config=lambda get: {
                "attention_multiplier": get("attention.scale", 0) or None,
                "embedding_multiplier": get("embedding_scale", 0) or 1,
                "residual_multiplier": get("residual_scale", 0) or 1,
                "logits_scaling": get("logit_scale"),
            },
            harmless="ssm.* expert_shared_feed_forward_length",
            fixed={"rope.scaling.finetuned": True},  # Here it is the switch for RoPE.
        ),
        _BIASES | _GRANITE_SCALES,
        _granite,
    ),
    # Granite 4 without Mamba layers or experts. Its GGUF files are those of `granite`.
    "granitemoehybrid": Family(
        "GraniteMoeHybrid",
        defaults={**_GRANITE_SCALES, "attention_bias": False, "position_embedding_type": None},
        network=_granite,
        layer=lambda c, n: Layer(rotates=c.position_embedding_type == "rope"),
        harmless="""mamba_* time_step_* init_method shared_intermediate_size num_experts_per_tok
            output_router_logits router_aux_loss_coef""",
        fixed={"num_local_experts": 0, "normalization_function": "rmsnorm"},
        tensors={"shared_mlp.input_linear": "ffn_gate_up", "shared_mlp.output_linear": "ffn_down"},
    ),
}
