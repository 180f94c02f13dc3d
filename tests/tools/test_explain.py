"""`tenjit explain`: its facts, its text and its page."""

import html
import json
import os
import random
import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

import tenjit as library
from tenjit.compiler.pipeline import pipeline_for, run_passes
from tenjit.dialect import Graph
from tenjit.frontends.onnx import import_onnx
from tenjit.passes.fuse import Unfused
from tenjit.target import host
from tenjit.tools.explain import Wiring
from tests.support.cli_tools import CONTROL_FLOW, in_own_folder, saved, tenjit  # noqa: F401
from tests.support.onnx_tools import Builder, normal

HOSTILE = [
    "<script>document.title='run'</script>",
    '"><img src=x onerror=alert(1)>',
    "</style></details>{{ 7*7 }}&amp;",
    '\x1b[2J\u202e*/")\n// -----\n%0 = \\',
]


def residual(names=("x", "n", "first", "y")):
    op = Builder()
    x = op.input(names[0], names[1], 16)
    hidden = op.Relu(op.MatMul(x, normal(16, 16)))
    op.Softmax(op.Reshape(op.Add(op.MatMul(hidden, normal(16, 16, seed=1)), hidden), [-1, 8]))
    op.graph.node[0].name, op.graph.node[-1].output[0] = names[2:]
    return op.model()


def test_the_facts():
    found = tenjit("explain", *saved(residual()), "--size=n=40", "--threads=2", "--json").json
    first, second, third = launches = found["launches"]
    assert first["ops"] == ["MatMul 'first'", "Relu 'relu1'"]
    assert [(k["name"], tuple(k["ops"])) for k in launches] == [
        (k.name, k.ops) for k in library.compile("model.onnx").kernels
    ]
    assert (first["inputs"], first["reads"], third["outputs"]) == (["x"], [], ["y"])
    assert second["reads"] == [{"launch": 0, "not_fused_because": Unfused.TWO_ANCHORS}]
    assert first["results"] == ["float32[40, 16]"]
    assert found["ops_without_kernel"] == ["Reshape 'reshape4'"]
    assert found["arena_bytes"] >= 2 * 40 * 16 * 4 and found["weight_bytes"] >= 2 * 16 * 16 * 4
    assert found["seconds"] == pytest.approx(sum(k["seconds"] for k in launches))
    operations = first["gflops"] * first["seconds"] * 1e9
    assert operations == pytest.approx(40 * 16 * (2 * 16 + 1))
    assert first["roofline_seconds"] >= operations / found["peak_gflops"] / 1e9 * 0.999 > 0
    assert first["bound"] in ("compute", "memory") and found["peak_gbps"] > 0


def test_the_text():
    out = tenjit("explain", *saved(residual())).out
    for text in (
        "#0   matmul_0 -> float32[1, 16]\n     ops     MatMul 'first'\n             Relu 'relu1'\n",
        f"reads   #0, not fused: {Unfused.TWO_ANCHORS}",
        "of the roofline for",
        "3 launches of 3 kernels, for 5 source ops",
        "need no kernel  Reshape",
        "\narena  ",
    ):
        assert text in out


def test_another_cpu_can_be_explained_but_not_timed():
    other = "aarch64" if host().architecture == "x86_64" else "x86-64"
    arguments = "explain", *saved(residual()), "--target", other
    assert "--no-time" in tenjit(*arguments).err
    found = tenjit(*arguments, "--no-time", "--json").json
    assert len(found["launches"]) == 3 and found["seconds"] is found["arena_bytes"] is None


@pytest.mark.slow
def test_a_gpu_has_times_and_no_roofline():
    found = tenjit("explain", *saved(residual()), "--device=cuda", "--html=a.html", "--json").json
    assert found["device"] == "cuda" and found["seconds"] is not None
    assert found["peak_gflops"] is None and Path("a.html").exists()


def test_values_are_followed_through_control_flow():
    launches = tenjit("explain", *saved(CONTROL_FLOW), "--html=a.html", "--json").json["launches"]
    number = {op.split()[0]: n for n, launch in enumerate(launches) for op in launch["ops"]}
    reads = launches[number["Tanh"]]["reads"]
    assert [edge["launch"] for edge in reads] == [number["Neg"], number["Tanh"]]
    assert {edge["not_fused_because"] for edge in reads} == {Unfused.OTHER_SEGMENT}
    assert {number["Sin"], number["Cos"]} < {x["launch"] for x in launches[number["Exp"]]["reads"]}
    assert launches[number["Cos"]]["seconds"] == 0 and "not run" in Path("a.html").read_text()


def reasons(graph):
    run_passes(graph, pipeline_for(host()))
    wiring = Wiring(graph)
    return [edge.not_fused_because for group in wiring.groups for edge in wiring.edges(group)]


def chain(op, x):
    for _ in range(60):
        x = op.Cos(op.Sin(x))


REASONS = {
    Unfused.OTHER_ROWS: lambda op, x: op.ReduceMax(op.ReduceSum(x, [0]), [1]),
    Unfused.GATHER: lambda op, x: op.Gather(op.MatMul(x, x), op.input("i", 3, dtype=np.int64)),
    Unfused.TABLE: lambda op, x: op.Gather(op.Exp(x), op.input("i", 3, dtype=np.int64)),
    Unfused.NOT_ONE_TO_ONE: lambda op, x: op.Add(y := op.MatMul(x, x), op.Transpose(y)),
    Unfused.FROM_MEMORY: lambda op, x: op.MatMul(op.Exp(x), x),
    Unfused.RECOMPUTED: lambda op, x: op.Add(op.Exp(x), op.input("z", 9, 8, 8)),
    Unfused.TOO_LARGE: chain,
}


@pytest.mark.parametrize("reason", REASONS, ids=lambda reason: reason.name)
def test_why_a_neighbour_did_not_fuse(reason):
    REASONS[reason](op := Builder(), op.input("x", 8, 8))
    assert reasons(import_onnx(op.model())) == [reason]


SQUARE_STEPS = [
    lambda op, x, y: op.Add(x, y),
    lambda op, x, y: op.Mul(op.Exp(x), op.Transpose(y)),
    lambda op, x, y: op.MatMul(x, y),
    lambda op, x, y: op.Sub(y, op.ReduceSum(x, [0])),
    lambda op, x, y: op.Softmax(x),
    lambda op, x, y: op.CumSum(x, 1),
    lambda op, x, y: op.Slice(op.Concat(x, y, axis=0), [3], [11]),
    lambda op, x, y: op.Gather(x, op.ArgMax(y, keepdims=0)),
    lambda op, x, y: op.ScatterND(x, np.arange(8)[::-1, None], y),
]


@pytest.mark.parametrize("count", [6, pytest.param(100, marks=pytest.mark.slow)])
def test_fusion_has_a_reason_for_every_edge_that_it_leaves(count):
    rng, found = random.Random(0), set()
    for _ in range(count):
        op = Builder()
        values = [op.input(name, 8, 8) for name in "xz"]
        for _ in range(12):
            values.append(rng.choice(SQUARE_STEPS)(op, *rng.choices(values[-4:], k=2)))
        found.update(reasons(import_onnx(op.model())))
    assert len(found) > 3 and Unfused.OTHER_SEGMENT not in found


def test_names_stay_text_on_a_terminal_and_in_ir():
    out = tenjit("explain", *saved(residual(HOSTILE[::-1])), "--no-time").out
    assert HOSTILE[2] in out and out.replace("\n", "").isprintable()
    assert "\n// -----" not in out

    model, plain = library.compile("model.onnx"), library.compile(residual())
    for stage in "imported", "fused":
        graph = Graph(model.ir(stage))
        assert (graph.input_names, graph.output_names) == (HOSTILE[3:], HOSTILE[:1])
        assert model.ir(stage).count("\n") == plain.ir(stage).count("\n")
    Path("fused.mlir").write_text(model.ir("fused"))
    assert tenjit("opt", "fused.mlir").status == 0
    assert model.ir("llvm") == plain.ir("llvm")


def test_a_page_that_cannot_be_written():
    result = tenjit("explain", *saved(residual()), "--no-time", "--html", "nowhere/page.html")
    assert result.status == 1 and "cannot write the page" in result.err


_PROBE = """<script>
const all = (selector) => [...document.querySelectorAll(selector)];
const box = (element) => element.getBoundingClientRect();
all("script")[all("script").length - 1].remove();
const facts = {
    title: document.title,
    tags: [...new Set(all("*").map((element) => element.localName))],
    overflows: document.documentElement.scrollWidth > document.documentElement.clientWidth,
    rows: all(".launch").map((row) => ({
        top: box(row).top,
        bottom: box(row).bottom,
        dot: box(row.querySelector("circle")).right,
        start: box(row.querySelector("summary")).left,
        edges: row.querySelectorAll("path").length,
        bar: box(row.querySelector(".bar")).width,
    })),
    deadLinks: all("a").filter((a) => !document.querySelector(a.getAttribute("href"))).length,
};
all("details").forEach((details) => (details.open = true));
facts.text = document.body.innerText;
document.body.textContent = JSON.stringify(facts);
</script>"""


def in_chromium(page):
    """What the browser makes of it. Its policy is removed, so that only its escaping protects."""
    if not (browser := shutil.which("chromium")):
        pytest.skip("needs Chromium")
    text, count = re.subn("<meta [^>]*default-src 'none'[^>]*>", "", page.read_text())
    assert count == 1
    (probed := page.resolve().with_name("probed.html")).write_text(text + _PROBE)
    flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-sync --dump-dom"
    flags += " --disable-background-networking --disable-component-update --window-size=1280,900"
    flags += " --no-sandbox" * (os.geteuid() == 0)
    profile = f"--user-data-dir={probed.with_name('profile')}"
    command = [browser, *flags.split(), profile, probed.as_uri()]
    dom = subprocess.run(command, capture_output=True, text=True, check=True, timeout=300).stdout
    return json.loads(html.unescape(re.search("<body.*?>(.*)</body>", dom, re.DOTALL)[1]))


def assert_drawn(page, launches):
    rows = page["rows"]
    assert len(rows) == len(launches) and not page["overflows"] and not page["deadLinks"]
    assert not {"script", "img", "link", "iframe"} & set(page["tags"])
    assert all(row["bottom"] <= below["top"] for row, below in zip(rows, rows[1:]))  # noqa: RUF007
    scale = max(row["bar"] for row in rows) / max(launch["seconds"] for launch in launches)
    for row, launch in zip(rows, launches):
        assert 20 < row["bottom"] - row["top"] < 40 and row["dot"] < row["start"]
        assert row["edges"] == len(launch["reads"])
        assert row["bar"] == pytest.approx(launch["seconds"] * scale, abs=1.1)
        assert all(op in page["text"] for op in launch["ops"])


def test_the_page_is_drawn_and_names_stay_text_in_it():
    saved(residual(HOSTILE[::-1]))
    model = Path("model.onnx").rename("<i>&.onnx")
    found = tenjit("explain", model, "--html", "page.html", "--json").json
    page = in_chromium(Path("page.html"))
    assert_drawn(page, found["launches"])
    assert page["title"] == "<i>&.onnx: tenjit explain" and "i" not in page["tags"]
    assert all(name in page["text"] for name in [*HOSTILE[:3], r"\x1b[2J\u202e*/"])


@pytest.mark.slow
def test_the_page_of_a_model_of_600_nodes():
    source = "hf://Xenova/all-MiniLM-L6-v2/onnx/model.onnx"
    found = tenjit("explain", source, "--html", "page.html", "--json").json
    assert (
        len({op for k in found["launches"] for op in k["ops"]} | {*found["ops_without_kernel"]})
        > 600
    )
    assert_drawn(in_chromium(Path("page.html")), found["launches"])
