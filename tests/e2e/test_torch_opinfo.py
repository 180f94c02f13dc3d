"""PyTorch's own samples for its ops: no wrong value, and a clear refusal or none."""

import random

import pytest
import torch
from torch.utils import _pytree as pytree

import tenjit
from tenjit.frontends.torch.elements import to_array
from tests.e2e import opinfo
from tools import torch_reference

#: Ops of every family, which each device compiles as one program.
COMPILED = (
    "remainder",
    "cumsum",
    "scatter_reduce.amax",
    "unfold",
    "topk",
    "nn.functional.group_norm",
    "nn.functional.conv_transpose1d",
    "nn.functional.interpolate.bilinear",
)


def compiled(program, leaves):
    args, _ = pytree.tree_unflatten(leaves, program.call_spec.in_spec)
    results = pytree.tree_leaves(tenjit.compile(program)(*args))
    return [to_array(x) if isinstance(x, torch.Tensor) else x for x in results]


def judge(names, draws=None, run=opinfo.interpreted):
    """The cases that are not right, by verdict."""
    with opinfo.quietly():
        cases = [(name, case) for name in names for case in opinfo.cases(name, draws)]
        verdicts = opinfo.verdicts([case for _, case in cases], run)
    found = {"right": [], "wrong": [], "refused": [], "not exported": []}
    for (name, case), (verdict, reason) in zip(cases, verdicts, strict=True):
        found[verdict].append(f"{name}{case}: {reason}")
    return found


def test_a_seeded_part_of_the_samples():
    names = random.Random(0).sample([*filter(opinfo.is_defined, opinfo.infos())], 16)
    found = judge(names, {torch.float32: 1, torch.int64: 1})
    assert found["wrong"] == found["refused"] == []
    assert len(found["right"]) >= len(names)


def test_samples_compile(device):
    found = judge(COMPILED, {torch.float32: 1}, compiled)
    assert len(found["right"]) == len(COMPILED), found


@pytest.mark.slow
@pytest.mark.parametrize("part", range(8))
def test_the_samples_of_every_op(part):
    for name in list(opinfo.infos())[part::8]:
        found = judge([name])
        assert found["wrong"] == []
        assert not (found["refused"] and opinfo.is_defined(name) and not found["right"])


@pytest.mark.slow
@pytest.mark.parametrize("part", range(16))
def test_a_sample_of_every_defined_op_compiles(part, device):
    names = [*filter(opinfo.is_defined, opinfo.infos())][part::16]
    assert judge(names, {torch.float32: 1}, compiled)["wrong"] == []


def test_the_list_of_ops_is_current_and_covers_core_aten():
    assert torch_reference.PAGE.read_text() == torch_reference.page(), (
        "run python -m tools.torch_reference"
    )
    assert all("backward" in name for name in torch_reference.lacking_core_ops())
