"""Writes docs/torch_ops.md from the definitions of ATen ops."""

# ruff: noqa: E501  (a table's rows cannot be wrapped)
import textwrap
from pathlib import Path

import torch
from torch import DispatchKey

from tenjit.frontends.torch.from_aot import decompositions
from tenjit.frontends.torch.registry import DEFINITIONS, overloads

PAGE = Path(__file__).parents[1] / "docs" / "torch_ops.md"
TEXT = """# PyTorch's ops

This page lists the ops that tenjit can compile from PyTorch. `python -m tools.torch_reference`
generates it from the definitions in `tenjit/frontends/torch/ops/`.

Every op of Core ATen is supported, including the backward ones. PyTorch first decomposes an op that
is not listed below into simpler ones, and that covers most of `torch` and `torch.nn.functional`. If
unsupported ops remain, one `UnsupportedError` lists them all, each with its file and line. Sparse and
quantized tensors, `lu`, `eig`, `lstsq`, and most of `torch.special` are not supported.

`tenjit.compile` can skip the decomposition, and so imports a program faster, if the program uses only
the ops below and writes in place to no tensor that is shared.

## Ops that are imported directly

{defined}

`lstm`, `gru`, `rnn_tanh` and `rnn_relu` become one loop over time for each layer and direction, in
both the forward and the backward pass.

These uses of supported ops are refused:

- Linear or cubic interpolation of integers.
- Interpolation with both `antialias` and `align_corners`.
- Sparse gradients.
- The gradient of an `embedding_bag` with `scale_grad_by_freq`.

A backward pass is compiled when it first runs, so a refused gradient raises its error in `backward()`.

## Complex tensors

Arguments, results, constants and gradients may be complex64 or complex128. An op takes them if
PyTorch's does, except for convolutions, sorting, and scatters that multiply. `torch.fft`, `stft` and
`istft` take any length, which may be symbolic.

## Errors

A call fails with a `tenjit.InputError` for the values that eager PyTorch rejects. With `tenjit.jit`
and the `torch.compile` back end, that error is also a `RuntimeError` or an `IndexError`.

| ops | rejected |
| --- | --- |
| indexing, `embedding`, `one_hot`, class targets | an index out of range, or negative where eager does not count from the end |
| `//`, `%`, `fmod` and `div` of integers | a divisor of 0; the check needs no kernel if the divisor is a constant or a size |
| `multinomial`, `bernoulli`, `normal` | weights, probabilities or deviations that define no distribution |
| `binary_cross_entropy` | values outside [0, 1] |
| `embedding_bag`, `repeat_interleave` | offsets or counts that are negative, out of order, or do not match the length |
| `inv`, `solve`, `cholesky` | a matrix that is singular, or not positive definite |

## Where results differ from eager PyTorch

- Random ops draw from tenjit's own generator. The distributions are PyTorch's, but the numbers are not.
- Where PyTorch leaves a result open, tenjit makes one choice: `empty` gives zeros, sorting is always
  stable, and `topk` is always sorted.
- With `tenjit.compile`, the layers of `nn.Transformer` add a mask of floats to the scores, as PyTorch
  documents and as it does in training. Eager's fused inference path, which `tenjit.jit` follows, instead
  hides each key whose entry is not 0. The two agree for masks of 0 and `-inf`.
- The gradient of `det` or `slogdet` fails the call if a matrix is singular.
- An int that comes from a tensor, as with `item`, must lie within 2**48 of zero, or the call fails.
- With `tenjit.compile`, `as_strided` counts in the memory layout that was traced, so the model refuses
  an argument of `as_strided` that is stored in another way. For a function or a module, the argument
  must be contiguous and start its storage. For an exported program, it must be stored as the example was.

## How it is checked

`python -m tests.frontends.torch.opinfo WAY` draws a seeded sample of PyTorch's own `OpInfo` test
cases, runs them in tenjit's interpreter, and compares the results with eager PyTorch. `WAY` is one of:

| `WAY` | route into tenjit |
| --- | --- |
| `export` | `torch.export`, as for `tenjit.compile` |
| `backend` | the `torch.compile` back end |
| `gradients` | the back end, with a backward pass |

`make test-slow` runs all three. It fails on a wrong value, and on the refusal of any op that is not
listed in `tests/frontends/torch/test_opinfo.py`. Random and recurrent ops have tests of their own. The
samples do not name PyTorch's internal ops, such as `_softmax` and `_unsafe_view`, but those share their
definitions with public ops that the samples do reach.
"""


def _listed(names) -> str:
    ordered = sorted(set(names), key=lambda name: (name.strip("_"), name))
    return textwrap.fill(", ".join(f"`{name}`" for name in ordered), 100)


def lacking_core_ops() -> list[str]:
    """The ops of Core ATen that have no definition, and that AOTAutograd does not decompose."""
    supported, lacking = DEFINITIONS | decompositions(), []
    for name in torch._C._dispatch_get_all_op_names():
        if name.startswith("aten::") and torch.Tag.core in (op := next(overloads(name))).tags:
            is_composite = op.has_kernel_for_dispatch_key(DispatchKey.CompositeImplicitAutograd)
            if not (op in supported or is_composite or op._schema.is_mutable):
                lacking.append(name)
    return lacking


def _names(table) -> str:
    ops = [op for op in table if getattr(op, "namespace", None) in ("aten", "higher_order")]
    return _listed(op.__name__.partition(".")[0] for op in ops)


def page() -> str:
    return TEXT.format(defined=_names(DEFINITIONS))


if __name__ == "__main__":
    PAGE.write_text(page())
