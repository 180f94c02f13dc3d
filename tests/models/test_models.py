"""The real models, against ONNX Runtime. The first run downloads and exports them."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import onnxruntime
import pytest

import tenjit
from benchmarks.models import Workload
from tests.emulate import modules, ptxas


def relative_error(model, session, feeds):
    (want,), got = session.run(None, feeds), model(**feeds)
    assert (got.shape, got.dtype) == (want.shape, want.dtype)
    return np.linalg.norm(got - want) / np.linalg.norm(want)


def test_one_compilation_of_minilm_serves_every_size():
    path = Workload("minilm").path
    model, session = tenjit.compile(path), onnxruntime.InferenceSession(path)
    assert len(model.kernels) <= 80
    for batch, length in (1, 1), (1, 16), (3, 37), (2, 128), (1, 512):
        feeds = Workload("minilm", batch, length).feeds()
        feeds["attention_mask"][-1, length // 2 + 1 :] = 0
        assert relative_error(model, session, feeds) < 1e-4

    with pytest.raises(tenjit.InputError, match="sequence_length = 513"):
        model.run(Workload("minilm", 1, 513).feeds())
    feeds = Workload("minilm", 1, 8).feeds()
    with pytest.raises(tenjit.InputError, match=r"word_embeddings.*index 30522 .* size 30522"):
        model.run({**feeds, "input_ids": feeds["input_ids"] * 0 + 30522})
    assert relative_error(model, session, feeds) < 1e-4


@pytest.mark.parametrize(
    "sizes",
    [
        [Workload("resnet-50", 1), Workload("resnet-50", 2)],
        pytest.param([Workload("vit-b16", 1), Workload("vit-b16", 2)], marks=pytest.mark.slow),
        [
            Workload("distilgpt2", 1, 128),
            Workload("distilgpt2", 3, 1),
            Workload("distilgpt2", 2, 19),
        ],
    ],
    ids=lambda sizes: sizes[0].model,
)
def test_exported_models(sizes):
    path = sizes[0].path
    model, session = tenjit.compile(path), onnxruntime.InferenceSession(path)
    for workload in sizes:
        assert relative_error(model, session, workload.feeds()) < 1e-4


@pytest.mark.parametrize(
    "name",
    ["minilm", *(pytest.param(name, marks=pytest.mark.slow) for name in ("resnet-50", "vit-b16"))],
)
def test_ptxas_assembles_them_without_spills(name, monkeypatch):
    monkeypatch.setattr(modules, "admit", lambda *_: None)  # They are too large to emulate.
    model = tenjit.compile(Workload(name).path, device="cuda", cache=False)
    usages = ptxas.check(model.ir("ptx"))
    assert tuple(usages) == ptxas.ARCHITECTURES
    assert all({kernel.name for kernel in model.kernels} <= set(each) for each in usages.values())


def test_the_demo_finds_the_sentences_that_mean_the_same():
    demo = Path(__file__).parents[2] / "examples" / "demo.py"
    lines = subprocess.check_output([sys.executable, demo], text=True).splitlines()
    assert lines[1].startswith("637 nodes -> ")
    similarities = np.array([line.split()[:4] for line in lines[-4:]], float)
    assert (similarities - np.eye(4)).argmax(axis=1).tolist() == [1, 0, 3, 2]
