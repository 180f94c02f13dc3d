"""Snapshots of functions whose results depend on how their arguments lie in memory."""

import pickle

import pytest
import torch
from torch import nn
from torch.export import Dim

import tenjit
from tenjit.compiler import driver
from tests.support.torch_tools import assert_same, check, seeded


class Calling(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


STRIDED = {
    "transposed": lambda n: seeded(n, 2, 3).transpose(0, 1),
    "column-major": lambda n: seeded(3, n, 2).permute(2, 1, 0),
    "short rows": lambda n: seeded(2, n, 5)[..., :3],
    "short matrices": lambda n: seeded(2, 9, 3)[:, :n],
    "stepped": lambda n: seeded(2, n, 6)[..., ::2],
}


def update_through_reshapes(x):
    rows, flat, turned = x.reshape(-1, 3), x.flatten(1), x.transpose(0, 1).contiguous()
    rows *= 2
    flat += 1
    x -= 8
    return rows + 0, flat + 0, turned + 0


@pytest.mark.parametrize("layout", STRIDED)
def test_a_reshape_of_an_updated_argument_is_a_view_where_eagers_is(layout):
    model = tenjit.compile(update_through_reshapes, STRIDED[layout](4))
    for make in STRIDED[layout], STRIDED["stepped"]:
        ours, theirs = make(4), make(4)
        theirs.copy_(ours)
        assert_same((model(ours), ours), (update_through_reshapes(theirs), theirs))


def test_an_argument_is_updated_through_a_reshape_that_only_its_strides_make_a_view():
    def function(x):
        return x.T.reshape(-1).chunk(2)[0].mul_(2) + 0

    ours = seeded(3, 4).T
    theirs = ours.clone()
    for example in ours, ours.contiguous():
        assert_same((tenjit.compile(function, example)(ours), ours), (function(theirs), theirs))

    def cast(x):
        return x.double().mul_(2)

    assert_same(tenjit.compile(cast, ours.contiguous())(ours), cast(ours))


@pytest.mark.parametrize("layout", STRIDED)
def test_an_updated_argument_may_be_strided_at_any_size(layout):
    make = STRIDED[layout]
    model = tenjit.compile(update_through_reshapes, make(4), dynamic={"x": {1: "n"}})
    for n in 5, 1:
        ours, theirs = make(n), make(n)
        theirs.copy_(ours)
        assert_same((model(ours), ours), (update_through_reshapes(theirs), theirs))


def test_as_strided_takes_only_an_argument_that_lies_as_it_was_traced():
    def f(x):
        return x.as_strided((2, 2), (1, 2), 1) + 0

    model = tenjit.compile(f, seeded(3, 3))
    check(model, f, seeded(3, 3))
    for other in seeded(3, 3).T, seeded(4, 3)[1:]:
        with pytest.raises(tenjit.InputError, match="as_strided"):
            model(other)
        with pytest.raises(tenjit.InputError, match="as_strided"):
            model.run({"x": other})


def test_as_strided_in_an_exported_program_takes_only_the_exported_layout():
    strided = Calling(lambda x: x.as_strided((2, 2), (1, 2), 1) + 0)
    layouts = seeded(3, 3), seeded(3, 3).T
    for example, other in layouts, layouts[::-1]:
        model = tenjit.compile(torch.export.export(strided, (example,)))
        assert_same(model(example), strided(example))
        with pytest.raises(tenjit.InputError, match="as_strided"):
            model(other)


def write_to_a_reshape(x):
    y = x * 2
    y.reshape(-1).add_(1)
    return y


def write_behind_a_reshape(x):
    flat = (y := x * 2).flatten()
    y += 1
    return flat


def write_to_a_contiguous(x):
    y = x * 2
    y.contiguous().add_(1)
    return y


def write_in_a_region(x):
    y = x * 2
    with torch.autocast("cpu"):
        torch.neg(flat := y.ravel(), out=flat)
    return y


def address_a_result(x):
    return (x * 2).as_strided((2, 2), (1, 2)) + 0


IN_THE_GRAPH = [write_to_a_reshape, write_behind_a_reshape, write_in_a_region, address_a_result]
IN_PYTHON = [
    write_to_a_contiguous,
    torch.inference_mode()(write_to_a_reshape),
    lambda x: x * 2 if x.is_contiguous() else x * 3,
    lambda x: x + (x * 2).stride(0),
]
ROWS, COLUMNS = seeded(4, 3), seeded(3, 4).T


@pytest.mark.crossed
@pytest.mark.parametrize("function", IN_THE_GRAPH + IN_PYTHON)
@pytest.mark.parametrize("example", [ROWS, COLUMNS], ids=["rows", "columns"])
def test_a_function_that_observes_strides_is_right_for_any(function, example):
    model = tenjit.compile(function, example)
    for x in ROWS, COLUMNS, seeded(4, 5)[:, :3]:
        assert_same(model(x), function(x))


@pytest.mark.parametrize("function", IN_THE_GRAPH)
def test_an_exported_program_that_observes_strides_takes_only_its_examples(function):
    for example, other in (ROWS, COLUMNS), (COLUMNS, ROWS):
        model = tenjit.compile(torch.export.export(Calling(function), (example,)))
        assert_same(model(example), function(example))
        with pytest.raises(tenjit.InputError, match="just as the examples were"):
            model(other)


@pytest.mark.parametrize("function", [write_to_a_reshape, IN_PYTHON[2]])
def test_a_run_by_names_takes_only_the_strides_that_were_observed(function):
    for example, other in (ROWS, COLUMNS), (COLUMNS, ROWS):
        model = tenjit.compile(function, example)
        assert_same(model.run({"x": example})["output"], function(example))
        for x in other, other.numpy():
            with pytest.raises(tenjit.InputError, match="just as the examples were"):
                model.run({"x": x})


def test_a_saved_program_observes_strides_at_any_size(tmp_path):
    shapes = {"x": {0: Dim("n")}}
    program = torch.export.export(Calling(write_to_a_reshape), (COLUMNS,), dynamic_shapes=shapes)
    torch.export.save(program, tmp_path / "program.pt2")
    model, x = tenjit.compile(tmp_path / "program.pt2"), seeded(3, 7).T
    assert_same(model(x), write_to_a_reshape(x))
    with pytest.raises(tenjit.InputError, match="just as the examples were"):
        model(x.contiguous())


def test_an_argument_that_is_only_updated_may_have_any_strides():
    model = tenjit.compile(
        lambda x: x.add_(1), STRIDED["short matrices"](4), dynamic={"x": {1: "n"}}
    )
    for make in STRIDED.values():
        expected = (x := make(5)) + 1
        model(x)
        assert_same(x, expected)


def test_other_strides_are_refused_when_the_function_is_not_as_it_was():
    scale = torch.ones(())

    def function(x):
        return write_to_a_reshape(x) * scale

    model = tenjit.compile(function, ROWS)
    scale += 1
    for each in model, pickle.loads(pickle.dumps(model)):
        with pytest.raises(tenjit.InputError, match="just as the examples were"):
            each(COLUMNS)


@pytest.mark.parametrize(
    ("function", "others", "versions"),
    [
        (lambda x: torch.relu_(x * 2).flatten().double() + 1, [COLUMNS], 0),
        (write_to_a_reshape, [seeded(n, 5)[:, :3] for n in (4, 6)], 0),
        (write_to_a_reshape, [seeded(3, n).T for n in (4, 6)], 1),
        (lambda x: x + x.is_contiguous(), [seeded(n, 5)[:, :3] for n in (4, 6, 4)], 2),
        (torch.vmap(write_to_a_reshape), [seeded(6, 3)], 0),
    ],
)
def test_only_strides_that_matter_compile_a_version(function, others, versions, monkeypatch):
    model = tenjit.compile(function, ROWS, dynamic={"x": {0: "n"}})
    compiled, original = [], driver.compile_graph
    monkeypatch.setattr(driver, "compile_graph", lambda *x: compiled.append(x) or original(*x))
    for x in others:
        assert_same(model(x), function(x))
    assert len(compiled) == versions
