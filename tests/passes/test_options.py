"""The options of passes, as `tenjit opt --passes` takes them. tests/lit checks their effects."""

import dataclasses

import numpy as np
import pytest
from typer.testing import CliRunner

from tenjit.cli import app
from tenjit.compiler.pipeline import pipeline_for
from tenjit.dialect import functions as fn
from tenjit.dialect.groups import groups
from tenjit.dialect.interpreter import interpret
from tenjit.options import Options
from tenjit.passes.fuse import Fuse
from tenjit.target import TARGETS, Gpu
from tests.support.harness import compile_graph, random, trace


def opt(*arguments):
    return CliRunner().invoke(app, ["opt", "-", *arguments], "func.func @f() { return }")


@pytest.mark.parametrize("processor", [*TARGETS.values(), Gpu("sm_80")])
@pytest.mark.parametrize("options", [Options(weights="bf16", seed=-1), Options(weights="q4_0")])
def test_every_option_in_a_pipeline_can_be_written_as_text(processor, options):
    for step in pipeline_for(processor, options):
        texts = [str(value).lower() for value in dataclasses.astuple(step)]
        assert type(step)().with_options(dict(zip(step.option_types(), texts))) == step


@pytest.mark.parametrize(
    "passes", ["", "dce, cse,", "dce{}", "fuse{max_ops=3,cast-while-packing=true} , plan-memory"]
)
def test_lists_that_are_understood(passes):
    assert opt("--passes", passes).exit_code == 0


def test_a_pass_that_the_gpu_does_without_can_be_named():
    assert opt("--passes", "split-symmetric", "--device", "cuda").exit_code == 0


@pytest.mark.parametrize(
    ("passes", "message"),
    [
        ("dce,fuze{max-ops=1}", "there is no pass 'fuze'; there are fix-seed, dce"),
        ("fuse{size=1}", "fuse has no option 'size'; it has cast-while-packing, max-ops"),
        ("dce{size=1}", "dce has no option 'size'; it has none"),
        ("fuse{max-ops=many}", "max-ops must be an integer, got 'many'"),
        ("fuse{max-ops=0}", "max-ops must be from 1 to 128, got 0"),
        ("fuse{cast-while-packing=1}", "must be true or false, got '1'"),
        ("narrow-weights{storage=q4_0}", "storage must be f16 or bf16 or none, got 'q4_0'"),
        ("fix-seed{seed=}", "seed must be an integer or none, got ''"),
        (f"fix-seed{{seed={2**64}}}", "seed must be an integer of 64 bits"),
        ("pack-quantized{panel-width=0}", "panel-width must be from 1 to 1024"),
        ("pack-weights{vector-bytes=2}", "vector-bytes must be 16, 32 or 64"),
        ("pack-weights{registers=2}", "registers must be from 16 to 64"),
        ("fuse{max-ops}", "expected OPTION=VALUE, got 'max-ops'"),
        ("fuse{max-ops=1 max_ops=2}", "'max-ops' is given twice"),
        ("dce,fuse{max-ops=1", "expected NAME or NAME{OPTION=VALUE}, got 'fuse{max-ops=1'"),
        ("dce cse", "expected NAME or"),
    ],
)
def test_a_wrong_list_is_explained(passes, message):
    result = opt("--passes", passes)
    assert result.exit_code == 2 and message in result.output


def test_one_device_must_be_chosen():
    result = opt("--device", "auto")
    assert result.exit_code == 2 and "choose one device" in result.output


@pytest.mark.parametrize("max_ops", [1, 2])
def test_small_groups_compute_the_same(monkeypatch, max_ops):
    def function(x):
        joined = fn.concat([fn.exp(fn.matmul(x, x) * 0.1), x + 1, -x], 0)
        return joined - fn.reduce(joined * joined, "sum", [1], keepdims=True)

    x, run = random(9, 9), Fuse.run
    monkeypatch.setattr(Fuse, "run", lambda _, graph: run(Fuse(max_ops=max_ops), graph))
    graph = trace(function, ([9, 9], np.float32))
    (expected,) = interpret(graph, [x])
    np.testing.assert_allclose(compile_graph(graph)(x), expected, rtol=1e-5)
    assert len(groups(graph)) > 3
