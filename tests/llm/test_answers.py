"""`generate`, `chat` and `bench`, from Python and from the command line."""

import io
import itertools
import json
import mmap
import signal
import subprocess
import sys

import huggingface_hub
import numpy as np
import pytest

import tenjit
from benchmarks import llm_reference
from tenjit import llm
from tenjit.cli import main
from tenjit.llm.tokenizer import Tokenizer
from tests.support.cache_tools import output_of, python
from tests.support.llm_tools import CONTEXT, TEXTS, seeded

PROMPT = "The lighthouse stood"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return seeded("llama3", tmp_path_factory.mktemp("model"), layers=1)


@pytest.fixture
def path(folder, monkeypatch):
    """These tests share a cache, and so one compilation."""
    monkeypatch.setenv("TENJIT_CACHE_DIR", str(folder / "cache"))
    return str(folder / "model.gguf")


@pytest.fixture
def model(path):
    return llm.load(path)


@pytest.fixture
def command(path, capsys, monkeypatch):
    """Gives the exit status, the standard output and the standard error."""

    def call(name, *arguments, typed=""):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(typed.encode())))
        with pytest.raises(SystemExit) as stop:
            main([name, path, *map(str, arguments)])
        return stop.value.code, *capsys.readouterr()

    return call


def turns(*texts):
    roles = itertools.cycle(["user", "assistant"])
    return [{"role": role, "content": text} for role, text in zip(roles, texts)]


def say(model, tokens, monkeypatch):
    """Has the model put these tokens first, one after another."""
    rows = (np.eye(1, 700, token, np.float32) for token in tokens)
    monkeypatch.setattr(model, "logits", lambda *_, **__: next(rows))


def test_greedy_text_is_that_of_transformers(model, folder):
    import transformers

    answer = model.generate(PROMPT, 30, temperature=0)
    text, prompt = "".join(answer), model.tokenizer.encode(PROMPT)
    reference = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype="float32")
    logits = llm_reference.logits(reference, prompt + answer.tokens)
    assert answer.tokens == logits.argmax(-1)[-31:-1].tolist()
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    assert (text, answer.reason) == (tokenizer.decode(answer.tokens, True), "max_tokens")


def test_a_repetition_penalty_is_that_of_transformers(model, folder):
    import torch
    import transformers

    prompt = model.tokenizer.encode(llm_reference.TEXT[:400])
    reference = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype="float32")
    want = reference.generate(torch.tensor([prompt]), max_new_tokens=20, repetition_penalty=1.5)
    plain, penalized = (
        model.generate(llm_reference.TEXT[:400], 20, temperature=0, repetition_penalty=penalty)
        for penalty in (1, 1.5)
    )
    assert list(plain) != list(penalized) and penalized.tokens == want[0, len(prompt) :].tolist()


@pytest.mark.parametrize(
    ("stop", "text", "reason"),
    [
        ("use st", "The lightho", "stop"),
        (["x", "<|im_start|>"], PROMPT, "stop"),
        (["stood up"], f"{PROMPT} st", "end"),
    ],
)
def test_a_stop_is_left_out(stop, text, reason, model, monkeypatch):
    say(model, model.tokenizer.encode(f"{PROMPT}<|im_start|> st<|im_end|>")[1:], monkeypatch)
    answer = model.generate(PROMPT, temperature=0, stop=stop)
    assert ("".join(answer), answer.reason) == (text, reason)


def test_a_seed_repeats_an_answer(model):
    first, again, other = ("".join(model.generate(PROMPT, 20, seed=seed)) for seed in (1, 1, 2))
    assert first == again != other


def test_pieces_are_whole_characters_until_an_end_token(model, monkeypatch):
    text = f"{TEXTS[1]} 🦙 𝄞 ŋ"
    tokens = model.tokenizer.encode(f"{text}<|im_end|>never")[1:]
    say(model, tokens, monkeypatch)
    answer = model.generate(PROMPT, temperature=0)
    pieces = list(answer)
    assert ("".join(pieces), answer.reason) == (text, "end")
    assert len(answer.tokens) > len(pieces) > 4


def test_answers_may_take_turns(model):
    answers = [[model.generate(text, 12, temperature=0) for text in TEXTS[:2]] for _ in "ab"]
    alone = list(map(list, answers[0]))
    assert list(itertools.zip_longest(*answers[1])) == list(itertools.zip_longest(*alone))


def test_a_turn_computes_only_what_is_new(model, path, monkeypatch):
    said, computed, step = ["Hello there"], [], model._step
    monkeypatch.setattr(model, "_step", lambda *inputs: computed.extend(inputs[1]) or step(*inputs))
    known = 0
    for question in "And the lamp?", "Why?", "":
        computed.clear()
        answer = "".join(model.chat(turns(*said), 8, temperature=0))
        assert answer == "".join(llm.load(path).chat(turns(*said), 8, temperature=0))
        assert min(computed) >= known - 1  # White space at the end of a prompt may merge anew.
        known = len(model.tokenizer.encode_chat(turns(*said)))
        said += answer, question


def test_a_prompt_must_fit(model):
    with pytest.raises(tenjit.InputError, match=f"401 tokens, but the context holds {CONTEXT}"):
        model.generate("<think>" * 400)
    with pytest.raises(tenjit.InputError, match="the prompt is empty"):
        model.logits([])
    with pytest.raises(tenjit.InputError, match="index 9999 is out of range"):
        model.logits([1, 9999])
    with pytest.raises(tenjit.InputError, match="max_tokens must be a count"):
        model.generate(PROMPT, -1)


def test_a_full_context_ends_the_answer_and_says_so(model, command):
    prompt, full = "<think>" * (CONTEXT - 5), f"the context of {CONTEXT} tokens is full"
    answer = model.generate(prompt, temperature=0)
    with pytest.warns(RuntimeWarning, match=full):
        text = "".join(answer)
    assert (len(answer.tokens), answer.reason) == (5, "context")
    status, out, err = command("generate", "--prompt", prompt, "--temperature", 0)
    assert (status, out) == (0, f"{text}\n") and full in err


def test_generate_prints_only_the_text(model, command):
    flags = ["--temperature", 1.5, "--top-k", 9, "--top-p", 0.9, "--seed", 3, "--max-tokens", 11]
    text = "".join(model.generate(PROMPT, 11, temperature=1.5, top_k=9, top_p=0.9, seed=3))
    assert command("generate", "--prompt", PROMPT, *flags) == (0, f"{text}\n", "")


def test_generate_from_the_standard_input(model, command):
    how = {"seed": 1, "min_p": 0.5, "repetition_penalty": 1.2}
    pieces = list(model.generate(f"{PROMPT}\né\n", 12, **how))
    text = "".join(pieces).partition(stop := "".join(pieces[4:7]))[0]
    flags = "--seed", 1, "--min-p", 0.5, "--repetition-penalty", 1.2, "--stop", "\t\t\t"
    result = command("generate", *flags, "--stop", stop, typed=f"\ufeff{PROMPT}\né\n")
    assert result == (0, f"{text}\n", "")


def test_wrong_calls_and_failures(command):
    assert command("generate", "--prompt", PROMPT, "--top-p", 2)[0] == 2
    assert command("chat", "--stop", "")[0] == 2
    assert command("bench", "--profile")[0] == command("check", "--dim", "count=1")[0] == 2
    assert "--input tokens=FILE.npy, got none" in command("run")[2]
    assert "only the size 'count'" in command("explain", "--size", "batch=2")[2]
    error = f"tenjit: error: the prompt has 401 tokens, but the context holds {CONTEXT}\n"
    assert command("generate", "--prompt", "<think>" * 400) == (1, "", error)


def test_chat_remembers_until_it_is_cleared(model, command):
    def reply(*said):
        system = {"role": "system", "content": "Be brief."}
        return "".join(model.chat([system, *turns(*said)], 6, temperature=0))

    first = reply("Hello")
    answers = [first, reply("Hello", first, "Why?"), reply("Why?")]
    flags = ["--system", "Be brief.", "--temperature", 0, "--max-tokens", 6]
    status, out, _ = command("chat", *flags, typed="\ufeffHello\r\n\nWhy?\n/clear\nWhy?\n")
    assert (status, out) == (0, "".join(f"{answer}\n" for answer in answers))
    assert answers[1] != answers[2]


def test_ctrl_c_ends_only_the_answer(model, command, monkeypatch):
    whole = model.chat(turns("Hello"), 9, temperature=0)
    first = next(whole) + next(whole)
    second = "".join(model.chat(turns("Hello", first, "Why?"), 9, temperature=0))
    calls, piece = itertools.count(), Tokenizer.piece

    def interrupted(self, token):
        if next(calls) == len(whole.tokens):
            signal.raise_signal(signal.SIGINT)
        return piece(self, token)

    monkeypatch.setattr(Tokenizer, "piece", interrupted)
    result = command("chat", "--temperature", 0, "--max-tokens", 9, typed="Hello\nWhy?\n")
    assert result == (0, f"{first}\n{second}\n", "")


def test_bench(command):
    status, out, _ = command("bench", "--json", "--seconds", 0)
    figures = json.loads(out)
    assert status == 0 and figures["prefill_tokens_per_s"] > 0 < figures["decode_tokens_per_s"]
    assert ", from the cache" in command("bench", "--seconds", 0)[1]


def test_run_gives_the_logits(model, command, path, tmp_path):
    np.save(tmp_path / "ids.npy", np.int32([1, 40, 7]))
    given = "-i", f"tokens={tmp_path}/ids.npy"
    assert command("run", *given, "-o", tmp_path / "out.npz")[1] == "logits: float32[3, 606]\n"
    assert np.array_equal(np.load(tmp_path / "out.npz")["logits"], model.logits([1, 40, 7]))
    assert "cannot be its output" in command("run", *given, "-o", path)[2]


def decoded_in_c(folder, count, prompt):
    script = "cc -Wall -Wextra -Werror net_main.c ./net.so -Wl,-rpath,'$ORIGIN'"
    script += f" && ./a.out {count} {' '.join(map(str, prompt))}"
    return list(map(int, subprocess.check_output(script, shell=True, cwd=folder).split()))


def test_an_exported_example_decodes(model, command, tmp_path):
    assert command("export", "-o", tmp_path / "net.so")[0] == 0
    text = "<think>a" * 140  # More than a batch.
    list(answer := model.generate(text, 20, temperature=0))
    assert decoded_in_c(tmp_path, 20, model.tokenizer.encode(text)) == answer.tokens


@pytest.mark.slow
def test_an_exported_example_follows_longrope(tmp_path):
    model, text = llm.load(seeded("phi4-mini", tmp_path / "model")), "<think>a" * 45
    model.export(tmp_path / "net.so")
    list(answer := model.generate(text, 30, temperature=0))
    assert decoded_in_c(tmp_path, 30, model.tokenizer.encode(text)) == answer.tokens


@pytest.mark.slow
@pytest.mark.parametrize("name", ["qwen3-moe", "phi4-mini"])
def test_a_folder_is_explained_checked_and_timed(name, tmp_path, capsys):
    def figures(*arguments):
        with pytest.raises(SystemExit, match="0"):
            main([*arguments, str(tmp_path), "--weights", "q8_0", "--context", "128", "--json"])
        return json.loads(capsys.readouterr().out)

    seeded(name, tmp_path, layers=1)
    explained, checked = figures("explain"), figures("check", "--size", "count=9")
    assert explained["sizes"] == {"count": 1, "context": 128} and explained["seconds"] > 0
    assert checked["ok"] and checked["launches_checked"] == len(explained["launches"])
    assert figures("bench", "--seconds", "0")["launches"] == checked["launches"]


WARM_START = """
import re, sys, tenjit
print(ascii("".join(tenjit.llm.load(sys.argv[1]).generate(sys.argv[2], 5, temperature=0))))
assert not {"mlir", "gguf", "onnx", "jinja2", "huggingface_hub"} & sys.modules.keys()
parts = re.findall(r"libllvmlite.so\\n(?s:.*?)Rss: +(\\d+)", open("/proc/self/smaps").read())
assert 0 < sum(map(int, parts)) < 16 << 10, "LLVM is resident"
"""


def test_a_warm_start_loads_no_compiler_and_no_reader(model, path):
    text = "".join(model.generate(PROMPT, 5, temperature=0))
    assert output_of(python(WARM_START, path, PROMPT)) == ascii(text)


@pytest.mark.slow
def test_the_cache_is_resident_only_where_it_is_filled(path):
    def resident():
        with open("/proc/self/statm") as sizes:
            return int(sizes.read().split()[1]) * mmap.PAGESIZE

    model = llm.load(path, context=1 << 16)
    before = resident()
    model.logits([1])
    assert resident() - before < 4 << 20  # Huge pages would take 2 MiB for each of four heads.


def test_a_name_that_the_hub_refuses(monkeypatch):
    def refuse(*_, **__):
        raise OSError("404 Repository Not Found")

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", refuse)
    with pytest.raises(tenjit.Error, match=r"owner/absent: there is no such folder.*404"):
        llm.load("owner/absent")
