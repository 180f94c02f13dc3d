"""Runs ONNX's own node tests: `python -m tools.conformance [PATTERN]`."""

import argparse
import pickle
import re
import sys
import warnings
from collections import Counter
from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper
from onnx.backend.test.loader import load_model_tests
from onnx.backend.test.runner import Runner

import tenjit
from tenjit.dialect.interpreter import interpret
from tenjit.errors import ValuesNeeded
from tenjit.frontends.onnx import import_onnx
from tenjit.frontends.onnx.files import ELEMENT_TYPES

RANDOM = re.compile("bernoulli|random|multinomial|training_dropout")


def counts(case):
    """Whether it is in the default domain, not random, and takes and gives plain tensors."""
    graph = case.model.graph
    standard = all(node.domain in ("", "ai.onnx") for node in graph.node)
    types = [info.type.tensor_type.elem_type for info in (*graph.input, *graph.output)]
    return standard and not RANDOM.search(case.name) and all(t in ELEMENT_TYPES for t in types)


def arrays(values):
    return [
        numpy_helper.to_array(v) if isinstance(v, onnx.TensorProto) else np.asarray(v)
        for v in values
    ]


def interpreted(model, feeds):
    values = {}
    while True:
        try:
            graph = import_onnx(model, values=values)
        except ValuesNeeded as error:
            values |= {name: feeds[name] for name in error.names}
        else:
            return interpret(graph, list(feeds.values()))


def judge(case, device="cpu", interpreter=False):
    """ "passed", "refused" or "wrong", and why."""
    for inputs, outputs in case.data_sets:
        feeds = dict(zip((info.name for info in case.model.graph.input), arrays(inputs)))
        try:
            if interpreter:
                got = interpreted(case.model, feeds)
            else:
                model = tenjit.compile(case.model, device=device, cache=False)
                got = model.execute(list(feeds.values()))
            Runner.assert_similar_outputs(arrays(outputs), got, case.rtol, case.atol)
        except tenjit.Error as error:
            return "refused", str(error)
        except Exception as error:
            return "wrong", f"{type(error).__name__}: {error}"
    return "passed", ""


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="a regular expression for names")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--interpret", action="store_true", help="use NumPy instead of compiling")
    parser.add_argument("--cases", type=Path, help="a pickle of the tests, which loads faster")
    options = parser.parse_args()
    with warnings.catch_warnings(action="ignore"):
        saved = options.cases
        cases = pickle.loads(saved.read_bytes()) if saved else load_model_tests(kind="node")
    tally = Counter()
    for case in cases:
        if counts(case) and re.search(options.pattern, case.name):
            verdict, reason = judge(case, options.device, options.interpret)
            tally[verdict] += 1
            if reason:
                print(f"{verdict} {case.name}: {' '.join(reason.split())[:300]}", flush=True)
    print(", ".join(f"{tally[verdict]} {verdict}" for verdict in ("passed", "refused", "wrong")))
    sys.exit(bool(tally["wrong"]))


if __name__ == "__main__":
    main()
