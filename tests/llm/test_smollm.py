"""SmolLM2-135M-Instruct, from the Hub."""

import os
import shutil
import signal
import subprocess
import sys

import gguf
import huggingface_hub
import pytest

from benchmarks import llm_reference
from tenjit import llm
from tenjit.llm import gguf_file
from tenjit.llm.tokenizer import Tokenizer
from tests.llm.test_llm import assert_rows_close, examples, expected
from tests.support.llm_tools import TEXTS, Type, write_gguf

pytestmark = pytest.mark.slow
NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture(scope="module")
def folder():
    files = ["*config.json", "tokenizer.json", "model.safetensors"]
    return huggingface_hub.snapshot_download(NAME, allow_patterns=files)


@pytest.fixture(scope="module")
def scratch(tmp_path_factory):
    yield (path := tmp_path_factory.mktemp("smollm"))
    shutil.rmtree(path)


@pytest.fixture(scope="module")
def halves(folder, scratch):
    return write_gguf(folder, scratch / "f16.gguf")


@pytest.fixture
def model(scratch, monkeypatch):
    monkeypatch.setenv("TENJIT_CACHE_DIR", str(scratch / "cache"))
    return llm.load(NAME)


def test_logits_at_every_step(model, folder):
    tokens = model.tokenizer.encode(llm_reference.TEXT)[:100]
    got = llm_reference.decoded_logits(model, tokens, 40)
    assert_rows_close(got, expected(folder, tokens), 1e-4)


def test_token_ids(model, folder, halves):
    import transformers

    # `AutoTokenizer` leaves out the step of `tokenizer.json` that splits off digits.
    reference = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
    messages = [{"role": "user", "content": TEXTS[0]}]
    chat = reference.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    for tokenizer in model.tokenizer, Tokenizer(gguf_file.read([halves]).vocabulary):
        assert list(map(tokenizer.encode, TEXTS)) == list(map(reference.encode, TEXTS))
        assert tokenizer.encode_chat(messages) == chat


@pytest.mark.usefixtures("model")
def test_a_conversation_that_ctrl_c_interrupts():
    command = [sys.executable, "-m", "tenjit.cli", "chat", NAME, "--temperature", "0"]
    pipes = dict.fromkeys(["stdin", "stdout"], subprocess.PIPE)
    with subprocess.Popen(command, text=True, bufsize=1, **pipes) as chat:
        print("What is the capital of France?", file=chat.stdin)
        assert "Paris" in chat.stdout.readline()
        print("And of Italy?", file=chat.stdin)
        assert "Rome" in chat.stdout.readline()
        print("Write a long story about that city.", file=chat.stdin)
        os.read(chat.stdout.fileno(), 1)
        chat.send_signal(signal.SIGINT)
        assert len(chat.stdout.readline()) < 200
        assert "Madrid" in chat.communicate("What is the capital of Spain?\n")[0]
    assert chat.returncode == 0


def test_the_manuals_example(capsys):
    exec(examples()[0], {})
    assert "Paris" in capsys.readouterr().out


@pytest.mark.parametrize("format", ["Q8_0", "Q4_0", "Q4_K_M"])
def test_perplexity(format, folder, halves, tmp_path):
    path = tmp_path / "quantized.gguf"
    if quantizer := shutil.which("llama-quantize"):
        subprocess.run([quantizer, halves, path, format], check=True, capture_output=True)
    elif format in gguf.GGMLQuantizationType.__members__:
        write_gguf(folder, path, Type[format])
    else:
        pytest.skip("only llama.cpp's llama-quantize writes K-quants, and it is not on the PATH")
    got, want = llm_reference.perplexities(llm.load(path), path)
    print(f"{format}: {got:.3f}, and {want:.3f} dequantized")
    assert got == pytest.approx(want, rel=llm_reference.TOLERANCE) and want < 30
