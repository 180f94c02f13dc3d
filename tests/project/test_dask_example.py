"""examples/embed_with_dask.py, on a cluster of processes on 127.0.0.1."""

import contextlib
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from distributed import Client
from tokenizers import Tokenizer, models, pre_tokenizers

import tenjit
from examples import embed_with_dask as example

WORDS = [f"w{n}" for n in range(50)]
TABLE = np.random.default_rng(0).standard_normal((len(WORDS), 24), np.float32)


class Watched(example.Encoder):
    """Notes each arrival, and ends the first worker that meets the text `fatal`."""

    def __init__(self, model, tokenizer, folder, fatal):
        super().__init__(model, tokenizer)
        self.folder, self.fatal = folder, fatal

    def __setstate__(self, state):
        vars(self).update(state)
        with open(self.folder / "arrivals", "a") as file:
            print(os.getpid(), file=file)

    def encode(self, texts):
        if self.fatal in texts:
            with contextlib.suppress(FileExistsError), open(self.folder / "lost", "x") as file:
                print(os.getpid(), file=file, flush=True)
                os._exit(1)
        rows = super().encode(texts)
        assert not {"mlir", "onnx"} & sys.modules.keys()
        return rows


def small_model():
    from tests.support.onnx_tools import Builder  # Not in the workers, which import this file.

    op = Builder()
    names = "input_ids", "attention_mask", "token_type_ids"
    ids, *_ = [op.input(name, "batch", "length", dtype=np.int64) for name in names]
    op.Tanh(op.Gather(TABLE, ids))
    return tenjit.compile(op.model(), threads=1)


def test_no_row_is_lost_with_a_worker(tmp_path):
    rng = np.random.default_rng(1)
    ids = [rng.integers(len(WORDS), size=rng.integers(1, 12)) for _ in range(403)]
    texts = [" ".join(WORDS[n] for n in row) for row in ids]
    tokenizer = Tokenizer(models.WordLevel({word: n for n, word in enumerate(WORDS)}))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.enable_padding()
    encoder = Watched(small_model(), tokenizer, tmp_path, fatal=sorted(texts, key=len)[200])
    with (
        example.local_cluster(n_workers=2, threads_per_worker=2) as cluster,
        Client(cluster) as client,
    ):
        assert cluster.scheduler_address.startswith("tcp://127.0.0.1:")
        assert cluster.scheduler.http_server.address == "127.0.0.1"
        workers = list(client.run(os.getpid).values())
        got = example.embed(client, encoder, texts)
        assert example.embed(client, example.Encoder(encoder.model, tokenizer), []).shape == (0, 24)

    want = np.array([np.tanh(TABLE[row]).sum(axis=0) for row in ids])
    np.testing.assert_allclose(got, want / np.linalg.norm(want, axis=1)[:, None], atol=1e-6)
    assert int((tmp_path / "lost").read_text()) in workers
    arrivals = [int(line) for line in (tmp_path / "arrivals").read_text().split()]
    assert [arrivals.count(worker) for worker in workers] == [1, 1]


@pytest.mark.slow
def test_the_example_with_minilm(tmp_path):
    lines = ["The cat naps in the sun.", "A compiler emits machine code.", "A kitten is asleep."]
    (tmp_path / "corpus.txt").write_text("\n".join(lines * 12))
    command = [sys.executable, Path(example.__file__), "corpus.txt", "out.npy"]
    subprocess.run(command, cwd=tmp_path, check=True, timeout=600)
    rows = np.load(tmp_path / "out.npy")
    assert rows.shape == (36, 384)
    np.testing.assert_allclose(rows, np.tile(rows[:3], (12, 1)), atol=1e-5)
    assert rows[0] @ rows[2] > rows[0] @ rows[1] + 0.2
