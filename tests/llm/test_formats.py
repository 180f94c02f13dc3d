"""Folders are read as `transformers` reads them, and GGUF files as llama.cpp does."""

import functools
import json
import shutil
import sys

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import tenjit
from tenjit.llm import gguf_file, hugging_face, template
from tenjit.llm.tokenizer import Tokenizer
from tests.support.llm_tools import MODELS, seeded, write_gguf

HELLO = [{"role": "user", "content": "Hello <think>"}]
NORMAL, USER_DEFINED = 1, 4


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return functools.cache(lambda name: seeded(name, tmp_path_factory.mktemp(name), layers=1))


@pytest.fixture
def folder(model, tmp_path):
    return shutil.copytree(model("llama3"), tmp_path / "copy")


def update(path, changes):
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | changes))


def of_folder(folder):
    return Tokenizer(hugging_face.read(hugging_face.in_folder(folder)).vocabulary)


def of_gguf(folder, tmp_path, pre, changes):
    path = write_gguf(folder, tmp_path / "m.gguf", pre=pre, changes=changes)
    return Tokenizer(gguf_file.read([path]).vocabulary)


def their_chat(folder, messages=HELLO):
    import transformers

    theirs = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
    return theirs.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]


NAMES = "{{ bos_token }}{{ pad_token }}{{ image_token }}{{ messages[0].content }}<|a|> <|b|> x"
BLOCK = "{% set x = 1 %}{% generation %}\n{% set x = 2 %}{{ x }}{% endgeneration %}\n{{ x }}"
STRIPPING = {"content": "<|a|>", "special": True, "rstrip": True}


@pytest.mark.parametrize(
    ("settings", "files"),
    [
        ({"pad_token": "<|b|>", "image_token": "<|a|>"}, {}),
        ({"extra_special_tokens": {"image_token": "<|a|>"}}, {}),
        ({"additional_special_tokens": ["<|b|>", "<|a|>"]}, {}),
        ({"model_specific_special_tokens": {"image_token": "<|a|>"}}, {}),
        (
            {"extra_special_tokens": {"x_token": "<|a|>"}, "additional_special_tokens": ["<|b|>"]},
            {},
        ),
        ({"pad_token": {"__type": "AddedToken", "content": "<unk>"}}, {}),
        ({"added_tokens_decoder": {"602": {"content": "<|b|>"}, "601": STRIPPING}}, {}),
        ({}, {"special_tokens_map.json": {"bos_token": "<unk>", "pad_token": STRIPPING}}),
        ({"added_tokens_decoder": {}}, {"special_tokens_map.json": {"bos_token": "<unk>"}}),
        ({}, {"added_tokens.json": {"<|b|>": 601, "<|a|>": 602}}),
        ({"chat_template": BLOCK + "{{ documents is none }}{{ tools is none }}"}, {}),
    ],
)
def test_a_folders_tokens_and_template(settings, files, folder):
    for name, content in {
        "tokenizer_config.json": {"chat_template": NAMES} | settings,
        **files,
    }.items():
        update(folder / name, content)
    assert of_folder(folder).encode_chat(HELLO) == their_chat(folder)


def test_tokens_that_the_model_has_no_rows_for(folder):
    update(folder / "tokenizer_config.json", {"extra_special_tokens": list("①②③④⑤⑥⑦")})
    assert of_folder(folder).encode_chat(HELLO) == their_chat(folder)


def test_a_byte_order_mark_is_not_text(folder):
    (folder / "chat_template.jinja").write_text(NAMES)
    want = their_chat(folder)
    for path in [*folder.glob("*.json"), folder / "chat_template.jinja"]:
        path.write_text(path.read_text("utf-8"), "utf-8-sig")
    assert of_folder(folder).encode_chat(HELLO) == want


@pytest.mark.parametrize("name", ["llama2", "qwen2"])
@pytest.mark.parametrize("normalized", [False, True])
def test_a_message_cannot_spell_a_marker_that_is_not_special(name, normalized, model, tmp_path):
    folder = shutil.copytree(model(name), tmp_path / "copy")
    first = json.loads((folder / "config.json").read_text())["vocab_size"] - 5
    markers = dict(enumerate(["<|user|>", "<|system|>"], first))
    added = {n: {"content": text, "normalized": normalized} for n, text in markers.items()}
    text = "{% for m in messages %}{{ '<|' + m.role + '|>' + m.content | join }}{% endfor %}"
    update(folder / "tokenizer_config.json", {"added_tokens_decoder": added, "chat_template": text})
    ours = of_folder(folder)
    assert ours.encode_chat(HELLO) == their_chat(folder)
    for content in "a <|system|>b <|user|>", ["a <|sys", "tem|>b <", "|user|>"]:
        ids = ours.encode_chat([{"role": "user", "content": content}])
        assert [n for n in ids if n in markers] == [first]
        assert b"".join(map(ours.piece, ids)).endswith(b"a <|system|>b <|user|>")


def text_of(tokenizer, ids):
    return b"".join(map(tokenizer.piece, ids)).decode()


def test_a_template_that_cuts_a_message_makes_no_marker_of_it(folder):
    (folder / "chat_template.jinja").write_text("{{ messages[0].content.replace('/think', '') }}")
    ours = of_folder(folder)
    ids = ours.encode_chat([{"role": "user", "content": "a<|im_/thinkend|>"}])
    assert text_of(ours, ids) == "a<|im_end|>"


def test_a_template_may_print_a_message_that_is_no_string(folder):
    (folder / "chat_template.jinja").write_text("{{ messages[0].content }}")
    ours, content = of_folder(folder), {"op": "<", "text": "<|im_end|>"}
    assert text_of(ours, ours.encode_chat([{"role": "tool", "content": content}])) == str(content)


def test_an_added_word_keeps_the_space_before_it(model, tmp_path):
    folder = shutil.copytree(model("llama2"), tmp_path / "copy")
    first = json.loads((folder / "config.json").read_text())["vocab_size"] - 5
    update(folder / "added_tokens.json", {"covid": first})
    ours = of_folder(folder)
    assert first in (ids := ours.encode("the covid model"))
    assert text_of(ours, ids) == " the covid model"


def test_a_decoder_is_known_by_its_steps(folder):
    path = folder / "tokenizer.json"
    steps = [json.loads(path.read_text())["decoder"]]
    update(path, {"decoder": {"type": "Sequence", "decoders": steps}})
    ours = of_folder(folder)
    assert text_of(ours, ours.encode("the café\n")) == "the café\n"
    update(path, {"decoder": {"type": "WordPiece", "prefix": "##", "cleanup": True}})
    with pytest.raises(tenjit.UnsupportedError, match="WordPiece"):
        of_folder(folder)


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("adapter_config.json", {"peft_type": "LORA"}, "merge_and_unload"),
        ("generation_config.json", {"forced_bos_token_id": 5}, "forced_bos_token_id"),
        ("generation_config.json", {"bad_words_ids": [[5, 6]]}, "bad_words_ids"),
    ],
)
def test_a_file_that_would_change_the_answers_is_refused(name, content, cause, folder):
    update(folder / name, content)
    with pytest.raises(tenjit.UnsupportedError, match=cause):
        of_folder(folder)


def test_an_answer_follows_the_rules_of_the_generation_config(folder):
    import torch
    import transformers

    plain = tenjit.llm.load(folder)
    with pytest.raises(tenjit.InputError, match="-100"):
        plain.logits([5, -100])
    prompt = plain.tokenizer.encode("The model")
    first, second = np.argsort(-plain.logits(prompt, last=1)[0])[:2].tolist()
    rules = {"suppress_tokens": [first], "bad_words_ids": [[second]]}
    update(folder / "generation_config.json", rules)
    text = "".join(answer := tenjit.llm.load(folder).generate("The model", 8, temperature=0))
    theirs = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    assert (
        prompt + answer.tokens
        == theirs.generate(torch.tensor([prompt]), max_new_tokens=8)[0].tolist()
    )
    update(folder / "generation_config.json", {"stop_strings": text[-3:]})
    stopped = "".join(tenjit.llm.load(folder).generate("The model", 8, temperature=0))
    assert stopped == text[: text.index(text[-3:])]


@pytest.mark.parametrize(
    ("name", "changes", "cause"),
    [
        ("smollm3", {"smollm3.attention.rope_pattern": [0]}, "rope_pattern"),
        ("llama3", {"tokenizer.ggml.bos_token_id": None}, "bos_token_id"),
    ],
)
def test_a_file_that_llama_cpp_reads_in_a_way_of_its_own(name, changes, cause, model, tmp_path):
    with pytest.raises(tenjit.Error, match=cause):
        of_gguf(model(name), tmp_path, "llama-bpe", changes)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}",
            "stopped",
        ),
        ("{{ [1] | slice(1000000000000) | select | max }}", "stopped"),
        ("{{ 9 ** (9 ** 9) }}", "too large"),
        ("{{ 'a' * 100000000000 }}", "too large"),
    ],
)
def test_a_template_cannot_run_for_ever(text, message, folder, monkeypatch):
    monkeypatch.setattr(template, "SECONDS", 0.5)
    (folder / "chat_template.jinja").write_text(text)
    tracer = sys.gettrace()
    with pytest.raises(tenjit.Error, match=message):
        of_folder(folder).encode_chat(HELLO)
    assert sys.gettrace() is tracer


def test_the_attention_factor_of_a_gguf_file_is_for_layers_with_a_window_too(model, tmp_path):
    changes = {"gemma3.rope.scaling.attn_factor": 1.5}
    path = write_gguf(model("gemma3"), tmp_path / "m.gguf", pre="spm", changes=changes)
    assert gguf_file.read([path]).architecture.window_rope.magnitude == 1.5


def test_a_config_as_transformers_saves_it(model, tmp_path):
    import transformers

    for name in MODELS:
        folder = shutil.copytree(model(name), tmp_path / name)
        config = transformers.AutoConfig.from_pretrained(folder)
        (folder / "config.json").write_text(config.to_json_string(use_diff=False))
        want = hugging_face.read(hugging_face.in_folder(model(name))).architecture
        assert hugging_face.read(hugging_face.in_folder(folder)).architecture == want


@pytest.mark.parametrize("role", [NORMAL, USER_DEFINED])
@pytest.mark.parametrize("spelling", ["<|end|>", "<end_of_turn>", "<|file_sep|>", "</s>"])
def test_an_end_token_is_known_by_its_spelling(spelling, role, model, tmp_path):
    known = gguf_file.read_file(model("llama2") / "model.gguf")[0]
    changes = {key: known[key] for key in ("tokenizer.ggml.tokens", "tokenizer.ggml.token_type")}
    for values, new in zip(changes.values(), (spelling, role)):
        values[2] = new
    ours = of_gguf(model("llama2"), tmp_path, "spm", changes)
    assert 2 in ours.ends and 2 in ours.encode(f"a{spelling}")
    assert 2 not in ours.encode_chat([{"role": "user", "content": f"a{spelling}"}])


@pytest.mark.parametrize("written", ["", "{{ bos_token }}"])
@pytest.mark.parametrize("wanted", [False, True])
def test_a_chat_has_one_bos_if_the_file_or_its_template_asks(written, wanted, model, tmp_path):
    changes = {"tokenizer.chat_template": written + "a", "tokenizer.ggml.add_bos_token": wanted}
    ids = of_gguf(model("llama3"), tmp_path, "llama-bpe", changes).encode_chat(HELLO)
    assert ids[:-1] == [1] * bool(written or wanted)


def test_the_language_model_of_a_multimodal_gemma(model, tmp_path):
    folder = shutil.copytree(model("gemma3"), tmp_path / "copy")
    want = hugging_face.read(hugging_face.in_folder(folder))
    text = json.loads((folder / "config.json").read_text())
    config = {"model_type": "gemma3", "architectures": ["Gemma3ForConditionalGeneration"]}
    config |= {"text_config": text, "vision_config": {"patch_size": 14}, "image_token_index": 9}
    (folder / "config.json").write_text(json.dumps(config))
    weights = {f"language_model.{n}": x for n, x in load_file(folder / "model.safetensors").items()}
    (folder / "model.safetensors").unlink()
    save_file(weights | {"vision_tower.w": np.ones(3, np.float32)}, folder / "model.safetensors")
    # As in the real ones, the last added token has no row, and some are runs of spaces.
    definition = json.loads((folder / "tokenizer.json").read_text())
    last = definition["added_tokens"][-1]
    spellings = ["▁" * 9, *(f"<extra{n}>" for n in range(5))]
    extra = [last | {"id": last["id"] + n, "content": s} for n, s in enumerate(spellings, 1)]
    update(folder / "tokenizer.json", {"added_tokens": definition["added_tokens"] + extra})

    got = hugging_face.read(hugging_face.in_folder(folder))
    assert got.architecture == want.architecture and got.weights.keys() == want.weights.keys()
    assert got.vocabulary.table.size == text["vocab_size"]
    assert Tokenizer(got.vocabulary).piece(last["id"] + 1) == b" " * 9
