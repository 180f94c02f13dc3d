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
