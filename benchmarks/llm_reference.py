"""What a GGUF file should compute: `transformers` in float32, on weights that `gguf` decodes."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import gguf
import numpy as np

from tenjit.llm import LanguageModel

#: How far a perplexity may lie from the reference's.
TOLERANCE = 0.02

TEXT = """\
The lighthouse stood on a shelf of granite at the mouth of the harbour, and for ninety years a \
keeper climbed its stairs every evening to light the lamp. The work was simple but it could not be \
put off. The glass had to be cleaned, the wick trimmed, and the clockwork that turned the lens \
wound once every four hours. In winter the supply boat often failed to come for weeks, so the \
keepers grew potatoes behind a stone wall and kept a few hens in the oil store.

When electricity reached the coast in 1954, the lamp was replaced by a bulb no larger than a pear. \
The last keeper stayed on for another twenty years, mostly to record the weather. His notebooks, \
which are now in the town library, give the wind, the temperature and the height of the waves for \
every morning of that time. Scientists have since used them to study how the storms have changed.

A compiler translates a program from one language into another. It first reads the source text and \
checks that it makes sense, and then builds a simpler description of what the program does. Most \
of its time goes into improving that description: it removes work whose result is never used, \
moves calculations out of loops, and decides which values should be kept in registers. Only at the \
very end does it write the instructions that the processor will run.

To make bread, mix 500 grams of flour with 10 grams of salt, a little yeast and about 350 grams of \
water. Leave the dough in a warm place until it has doubled in size, fold it a few times, and bake \
it in a hot oven for forty minutes. The loaf is done when it sounds hollow if you tap the bottom.
"""


def dequantized(path: Path) -> Any:
    import torch
    import transformers
    from transformers.initialization import no_init_weights

    reader = gguf.GGUFReader(path)
    kind = reader.fields["general.architecture"].contents()
    weights = {t.name: gguf.dequantize(t.data, t.tensor_type) for t in reader.tensors}

    def setting(name: str, default: Any = None) -> Any:
        return field.contents() if (field := reader.get_field(f"{kind}.{name}")) else default

    (tokens, width), heads = weights["token_embd.weight"].shape, setting("attention.head_count")
    size = setting("attention.key_length", width // heads)
    config = transformers.AutoConfig.for_model(
        kind,
        vocab_size=tokens,
        hidden_size=width,
        intermediate_size=setting("feed_forward_length"),
        num_hidden_layers=setting("block_count"),
        num_attention_heads=heads,
        num_key_value_heads=setting("attention.head_count_kv", heads),
        head_dim=size,
        rms_norm_eps=setting("attention.layer_norm_rms_epsilon"),
        rope_theta=setting("rope.freq_base", 10000.0),
        tie_word_embeddings=False,
    )
    with no_init_weights():
        model = transformers.AutoModelForCausalLM.from_config(config)
    factors = weights.get("rope_freqs.weight", 1) * setting("rope.scaling.factor", 1)
    model.model.rotary_emb.inv_freq /= torch.tensor(factors)
    weights.setdefault("output.weight", weights["token_embd.weight"])
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, parameter in model.named_parameters():
        array = weights[names.get_name(name, (".weight", ".bias"))]
        if kind == "llama" and ("q_proj" in name or "k_proj" in name):
            # GGUF's Llama rotates neighbours, and `transformers` one feature from each half.
            array = array.reshape(-1, size // 2, 2, width).swapaxes(1, 2).reshape(-1, width)
        parameter.data = torch.tensor(array)
    return model.eval()


def logits(reference: Any, tokens: Sequence[int]) -> np.ndarray:
    import torch

    with torch.no_grad():
        return reference(torch.tensor([tokens])).logits[0].numpy()


def decoded_logits(model: LanguageModel, tokens: Sequence[int], prompt: int) -> np.ndarray:
    """Ours: the first `prompt` tokens at once, and then one at a time."""
    rows = [model.logits(tokens[:prompt])]
    rows += (model.logits(tokens[: n + 1], last=1) for n in range(prompt, len(tokens)))
    return np.concatenate(rows)


def perplexity(logits: np.ndarray, tokens: Sequence[int]) -> float:
    shifted = logits[:-1] - logits[:-1].max(-1, keepdims=True)
    surprise = np.log(np.exp(shifted).sum(-1)) - shifted[np.arange(len(shifted)), tokens[1:]]
    return float(np.exp(surprise.mean(dtype=float)))


def perplexities(model: LanguageModel, path: Path) -> tuple[float, float]:
    """On `TEXT`: ours, with its last 128 tokens decoded one by one, and the reference's."""
    tokens = model.tokenizer.encode(TEXT)
    ours = decoded_logits(model, tokens, len(tokens) - 128)
    return perplexity(ours, tokens), perplexity(logits(dequantized(path), tokens), tokens)
