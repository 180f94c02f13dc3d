"""Runs ONNX's own node tests: `python -m tools.conformance [PATTERN]`."""

import argparse
import copy
import importlib
import pickle
import re
import sys
import warnings
from collections import Counter
from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper
from onnx.backend.test.case import node as node_cases
from onnx.backend.test.loader import load_model_tests
from onnx.backend.test.runner import Runner

import tenjit
from tenjit import onnx_backend
from tenjit.dialect.interpreter import interpret
from tenjit.errors import ValuesNeeded
from tenjit.frontends.onnx import import_onnx
from tenjit.frontends.onnx.files import ELEMENT_TYPES
from tools import onnx_reference

RANDOM = re.compile("bernoulli|random|multinomial|training_dropout")
VERDICTS = ("passed", "refused", "disputed", "wrong")
#: Tests whose expected values are themselves inaccurate, each with a looser tolerance. A result
#: that needs the looser tolerance is "disputed" rather than "passed". One outside it is "wrong".
DISPUTED = {"test_dft_inverse(_opset19)?": {"atol": 3e-7}}
#: These expect an op's accuracy from its expanded function body, in which each step rounds. The
#: compiler recognises the op again, but the interpreter and constant folding run the steps.
DISPUTED_STEP_BY_STEP = {
    "test_logsoftmax_small_log_probability_float16_.*_expanded.*": {"atol": 2**-10},
    "test_logsoftmax_small_log_probability_float32_.*_expanded.*": {"atol": 2**-23},
    "test_logsoftmax_small_log_probability_float64_.*_expanded.*": {"atol": 2**-52},
    "test_attention_4d_causal_fp16_expanded": {"rtol": 2**-9},
}


def load(modules=()):
    """The tests in scope. Building all takes seconds, so `modules` can name the files of a few."""
    with warnings.catch_warnings(action="ignore"):
        for module in modules:
            importlib.import_module(f"{node_cases.__name__}.{module}")
        cases = node_cases._NodeTestCases if modules else load_model_tests(kind="node")
        return list(filter(is_in_scope, cases))


def is_in_scope(case):
    """Whether a test is in the default domain, is not random, and has only supported tensors."""
    graph = case.model.graph
    standard = all(node.domain in ("", "ai.onnx") for node in graph.node)
    types = [info.type.tensor_type.elem_type for info in (*graph.input, *graph.output)]
    return standard and not RANDOM.search(case.name) and all(t in ELEMENT_TYPES for t in types)


def arrays(values):
    return [
        numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else np.asarray(value)
        for value in values
    ]


def as_given(model, feeds):
    return model, feeds


def as_symbolic(model, feeds):
    """Make the inputs' sizes symbolic, with one symbol for all sizes that are equal.

    Sizes of 1 stay fixed, since they decide what is broadcast. So do vectors of int64, which hold
    shapes, so that their length is a rank.
    """
    model = copy.deepcopy(model)
    for info in model.graph.input:
        is_shape = feeds[info.name].ndim == 1 and feeds[info.name].dtype == np.int64
        for size in () if is_shape else info.type.tensor_type.shape.dim:
            if size.dim_value > 1:
                size.dim_param = f"n{size.dim_value}"
    return model, feeds


def as_constant(model, feeds):
    model = copy.deepcopy(model)
    model.graph.initializer.extend(numpy_helper.from_array(x, name) for name, x in feeds.items())
    return model, {}


INPUTS = {"given": as_given, "symbolic": as_symbolic, "constant": as_constant}


def interpreted(model, feeds):
    values = {}
    while True:
        try:
            graph = import_onnx(model, values=values)
        except ValuesNeeded as error:
            values |= {name: feeds[name] for name in error.names}
        else:
            return interpret(graph, list(feeds.values()))


def judge(case, inputs="given", device="cpu"):
    """Run a test, and return one of `VERDICTS` and the reason. `device` may be "interpreter"."""
    tolerance = {"rtol": case.rtol, "atol": case.atol}
    verdict, reason = attempt(case, inputs, device, tolerance)
    stepwise = inputs == "constant" or device == "interpreter"
    for pattern, looser in (DISPUTED | (DISPUTED_STEP_BY_STEP if stepwise else {})).items():
        suspect = verdict == "wrong" and re.fullmatch(pattern, case.name)
        if suspect and attempt(case, inputs, device, tolerance | looser)[0] == "passed":
            return "disputed", f"it agrees only within {looser}"
    return verdict, reason


def attempt(case, inputs, device, tolerance):
    names = [info.name for info in case.model.graph.input]
    for given, expected in case.data_sets:
        model, feeds = INPUTS[inputs](case.model, dict(zip(names, arrays(given))))
        try:
            if device == "interpreter":
                got = interpreted(model, feeds)
            else:
                got = onnx_backend.run_model(model, feeds, device, cache=False)
            Runner.assert_similar_outputs(arrays(expected), got, **tolerance)
        except tenjit.Error as error:
            return "refused", str(error)
        except Exception as error:
            return "wrong", f"{type(error).__name__}: {error}"
    return "passed", ""


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="a regular expression for names")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument(
        "--interpret",
        action="store_const",
        dest="device",
        const="interpreter",
        help="run the imported graph with NumPy, before any pass",
    )
    parser.add_argument("--inputs", choices=list(INPUTS), default="given")
    parser.add_argument("--every", type=int, default=1, metavar="N", help="run each Nth test")
    parser.add_argument("--cases", type=Path, help="a pickle of the tests, which loads faster")
    parser.add_argument("--write", action="store_true", help="put the results into docs/onnx.md")
    options = parser.parse_args()
    cases = (
        filter(is_in_scope, pickle.loads(options.cases.read_bytes())) if options.cases else load()
    )
    chosen = [case for case in cases if re.search(options.pattern, case.name)][:: options.every]
    verdicts = {}
    for case in chosen:
        verdicts[case.name], reason = judge(case, options.inputs, options.device)
        if reason:
            print(
                f"{verdicts[case.name]} {case.name}: {' '.join(reason.split())[:300]}", flush=True
            )
    tally = Counter(verdicts.values())
    print(", ".join(f"{tally[verdict]} {verdict}" for verdict in VERDICTS))
    if options.write:
        onnx_reference.write(results=onnx_reference.results(verdicts, VERDICTS))
    sys.exit(bool(tally["wrong"]))


if __name__ == "__main__":
    main()
