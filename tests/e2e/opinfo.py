"""Runs PyTorch's own samples for its ops through `torch.export`, the importer and the interpreter.

`python -m tests.e2e.opinfo [REGEX]` sweeps the ops whose names match, and prints what is not right.
"""

import contextlib
import functools
import gc
import io
import logging
import random
import re
import sys
import warnings
from collections import Counter
from dataclasses import dataclass

import numpy as np
import torch
from torch.utils import _pytree as pytree

import tenjit
from tenjit.dialect.interpreter import interpret
from tenjit.frontends.torch.elements import to_array
from tenjit.frontends.torch.importer import import_program
from tenjit.frontends.torch.registry import DEFINITIONS

#: How many of an op's samples to draw for each type.
DRAWS = {torch.float32: 10, torch.int64: 2, torch.bool: 1, torch.float16: 1, torch.uint8: 1}
#: For an op that PyTorch decomposes for us, which takes five times as long.
FEW_DRAWS = {torch.float32: 3, torch.int64: 1}
#: Relative and absolute.
TOLERANCES = {torch.float16: (1e-2, 1e-2), torch.bfloat16: (4e-2, 4e-2), None: (1e-4, 1e-4)}

#: Their results are random or uninitialised, so there is nothing to compare with.
_UNDEFINED = re.compile(
    r"(new_)?empty.*|rand.*|.*dropout.*|bernoulli|normal.*|uniform|cauchy|exponential|geometric"
    r"|log_normal|multinomial|resize_|resize_as_|.*(fractional_max_pool|rrelu|multi_head_att).*"
)
#: Families that take or give complex or sparse tensors, or need LAPACK, a GPU or special functions.
_FOREIGN = re.compile(
    r"(fft\.(?!irfft|hfft)|sparse|jiterator|signal|torch|_refs|_segment).*|to_sparse"
    r"|(svd|pca)_lowrank|cholesky.*|lu.*|qr|svd|geqrf|ormqr|pinverse|triangular_solve|logdet"
    r"|matrix_exp|.*complex|view_as_real|polar|i?stft|c(half|float|double)|.*gamma.*"
    r"|linalg\.(?!cross|diagonal|vec|vander|multi_dot|det|(slogdet|solve|inv|cholesky)$).*"
    r"|special\..*(bessel|poly|airy).*"
)


@functools.cache
def infos():
    from torch.testing._internal.common_methods_invocations import op_db

    named = {info.full_name: info for info in op_db}
    return {
        n: i for n, i in named.items() if not (_UNDEFINED.fullmatch(n) or _FOREIGN.fullmatch(n))
    }


def is_defined(name):
    """Whether the op goes by the name of one that has a definition."""
    packets = {op._opname.strip("_") for op in DEFINITIONS if hasattr(op, "_opname")}
    word = infos()[name].name.replace("linalg.", "linalg_").rpartition(".")[2].strip("_")
    return word in packets or word in ("interpolate", "grid_sample", "getitem", "std_mean")


@dataclass
class Case:
    op: object
    #: The arguments, flattened.
    leaves: list
    tree: object
    dtype: torch.dtype
    expected: list = None

    @property
    def tensors(self):
        return [leaf for leaf in self.leaves if isinstance(leaf, torch.Tensor)]

    def __call__(self, tensors):
        given = iter(tensors)
        leaves = [next(given) if isinstance(x, torch.Tensor) else x for x in self.leaves]
        args, kwargs = pytree.tree_unflatten(leaves, self.tree)
        return pytree.tree_leaves(self.op(*args, **kwargs))

    def __str__(self):
        def brief(leaf):
            return f"{leaf.dtype}{list(leaf.shape)}" if isinstance(leaf, torch.Tensor) else leaf

        return str(pytree.tree_unflatten([*map(brief, self.leaves)], self.tree))


def _is_size(value):
    return isinstance(value, torch.Size)


def cases(name, draws=None):
    """A seeded draw of the samples that eager PyTorch runs."""
    info, found = infos()[name], []
    for dtype, count in (draws or (DRAWS if is_defined(name) else FEW_DRAWS)).items():
        if not info.supports_dtype(dtype, "cpu"):
            continue
        samples = list(info.sample_inputs("cpu", dtype))
        for sample in random.Random(name).sample(samples, min(count, len(samples))):
            arguments = ((sample.input, *sample.args), sample.kwargs)
            case = Case(info.op, *pytree.tree_flatten(arguments, _is_size), dtype)
            case.leaves = [x.clone() if isinstance(x, torch.Tensor) else x for x in case.leaves]
            if sample.kwargs.get("dropout_p"):
                continue
            with contextlib.suppress(Exception):
                case.expected = case([tensor.clone() for tensor in case.tensors])
                found.append(case)
    return found


class Together(torch.nn.Module):
    """Many cases in one program, since exporting costs more than all else."""

    def __init__(self, cases):
        super().__init__()
        self.run = lambda groups: [case(group) for case, group in zip(cases, groups)]

    def forward(self, groups):
        return self.run(groups)


@contextlib.contextmanager
def quietly():
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(), contextlib.redirect_stderr(io.StringIO()):
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(logging.NOTSET)


def export(cases):
    groups = [[tensor.clone() for tensor in case.tensors] for case in cases]
    return torch.export.export(Together(cases), (groups,))


def interpreted(program, leaves):
    imported = import_program(program)
    arrays = interpret(imported.graph, [to_array(leaves[number]) for number in imported.inputs])
    return [o.constant if o.number is None else arrays[o.number] for o in imported.outputs]


def problem(case, results):
    """What is wrong with `results`, if anything. Some of PyTorch's kernels sum halves as halves,
    so there the result in float32, rounded, is right too."""
    found = _difference(case, results, case.expected)
    if found and case.dtype == torch.float16:
        exact = case([x.float() if x.dtype == torch.float16 else x for x in case.tensors])
        return _difference(case, results, [x.to(y.dtype) for x, y in zip(exact, case.expected)])
    return found


def _difference(case, results, references):
    for actual, expected in zip(results, references, strict=True):
        if not isinstance(expected, torch.Tensor):
            actual, expected = np.asarray(actual, float), np.asarray(expected, float)
        else:
            actual, expected = np.asarray(actual), to_array(expected)
        if (actual.dtype, actual.shape) != (expected.dtype, expected.shape):
            return f"{actual.dtype}{actual.shape} for {expected.dtype}{expected.shape}"
        rtol, atol = TOLERANCES.get(case.dtype, TOLERANCES[None])
        if expected.dtype.kind in "biu":
            same = actual == expected
        else:
            same = np.isclose(actual.astype(float), expected.astype(float), rtol, atol, True)
        if not same.all():
            return f"{actual[~same][:4]} for {expected[~same][:4]}"
    return None


def _runs(program, case):
    """PyTorch exports some samples with assertions that they do not meet."""
    try:
        program.module()([[tensor.clone() for tensor in case.tensors]])
    except RuntimeError:
        return False
    return True


def verdicts(cases, run=interpreted):
    """For each case "right", "wrong", "refused" or "not exported" (by PyTorch), and the reason."""
    if not cases:
        return []
    verdict = "not exported"
    try:
        program, verdict = export(cases), "wrong"
        results = iter(run(program, [tensor for case in cases for tensor in case.tensors]))
    except Exception as error:
        verdict = "refused" if isinstance(error, tenjit.UnsupportedError) else verdict
        if len(cases) == 1:
            if verdict == "wrong" and not _runs(program, cases[0]):
                verdict = "not exported"
            return [(verdict, f"{type(error).__name__}: {error}")]
        half = len(cases) // 2
        return verdicts(cases[:half], run) + verdicts(cases[half:], run)
    problems = [problem(case, [next(results) for _ in case.expected]) for case in cases]
    return [("wrong" if reason else "right", reason) for reason in problems]


def main(pattern=".*"):
    counts = Counter()
    infos()
    gc.freeze()  # Or else each collection walks through all of PyTorch's tests.
    for name in sorted(
        filter(re.compile(pattern).fullmatch, infos()), key=is_defined, reverse=True
    ):
        with quietly():
            drawn = cases(name)
            found = verdicts(drawn)
        counts.update(verdict for verdict, _ in found)
        counts["ops"] += 1
        counts["ops all right"] += {verdict for verdict, _ in found} - {"not exported"} == {"right"}
        for kind in ("wrong", "refused"):
            bad = [(case, why) for case, (verdict, why) in zip(drawn, found) if verdict == kind]
            for case, why in bad[: 2 if kind == "wrong" else 1]:
                why = " ".join(why.split())[:230]
                print(f"{name}: {len(bad)}/{len(drawn)} {kind}: {why} <- {case}"[:480], flush=True)
    print(dict(counts))


if __name__ == "__main__":
    main(*sys.argv[1:])
