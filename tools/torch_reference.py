"""Writes docs/torch_ops.md from the definitions of ATen ops."""

# ruff: noqa: E501  (a table's rows cannot be wrapped)
import textwrap
from pathlib import Path

import torch

from tenjit.frontends.torch.from_aot import decompositions
from tenjit.frontends.torch.registry import DEFINITIONS, OF_COMPLEX, overloads

PAGE = Path(__file__).parents[1] / "docs" / "torch_ops.md"
TEXT = """# PyTorch's ops

`python -m tools.torch_reference` writes this page from the definitions.

Every op of Core ATen is supported, the backward ones included. An op that is not listed below is
first decomposed by PyTorch, which covers most of `torch` and `torch.nn.functional`. What is then
still unknown is listed in one `UnsupportedError`, with file and line. Sparse and quantized tensors,
factorisations other than Cholesky's, and most of `torch.special` are not supported.

`compile` imports a program faster if it uses only the ops below, and changes no shared tensor in
place.

## Ops that are imported directly

{defined}

`lstm`, `gru`, `rnn_tanh` and `rnn_relu` become one loop over time for each layer and direction, in
the backward pass too.

Some uses are refused: smooth interpolation of integers, `antialias` together with `align_corners`,
sparse gradients, and the gradient of an `embedding_bag` with `scale_grad_by_freq`. A backward pass
compiles when it first runs, so that is when its refusal comes.

## Ops on complex tensors

Complex tensors can be constants and live inside a function, as in `torch.fft`, `stft` and rotary
embeddings. Under `compile` they cannot be its arguments or results: use `torch.view_as_real` there.

{of_complex}

## Errors

A call fails with a `tenjit.InputError` for the values that eager PyTorch rejects. Under `jit` and
the back end it is also a `RuntimeError` or an `IndexError`.

| ops | rejected |
| --- | --- |
| indexing, `embedding`, `one_hot`, class targets | an index out of range, or negative where eager does not count from the end |
| `//`, `%`, `fmod` and `div` of integers | a divisor of 0; a constant or a size costs no kernel |
| `multinomial`, `bernoulli`, `normal` | weights, probabilities or deviations that define no distribution |
| `binary_cross_entropy` | values outside [0, 1] |
| `embedding_bag`, `repeat_interleave` | offsets or counts that do not fit |
| `inv`, `solve`, `cholesky`, and the gradients of `det` and `slogdet` | a matrix that is singular, or not positive definite |

## Where results differ from eager PyTorch

- Random ops draw from tenjit's own generator: the distributions agree, and the numbers do not.
- Under `compile`, `nn.TransformerEncoder` computes its padded positions, which eager sets to 0.
- `empty` gives zeros, sorting is always stable, and `topk` is always sorted.
- An int that comes from a tensor, as with `item`, must lie within 2**48 of zero.
- Under `compile`, `as_strided` counts in the layout that its tensor had when the program was exported.

## How it is checked

`python -m tests.frontends.torch.opinfo WAY` runs a seeded draw of PyTorch's own `OpInfo` samples against eager
PyTorch, in the interpreter. `WAY` is `export`, `backend`, or `gradients`: the back end with a
backward pass. `make test-slow` fails on a wrong value, and on a refusal of any op but those listed
in `tests/frontends/torch/test_opinfo.py`.
Random and recurrent ops have tests of their own. Names that PyTorch uses only inside, such as
`_softmax` and `_unsafe_view`, share the definitions of the public ones, which the samples reach.
"""


def _listed(names) -> str:
    ordered = sorted(set(names), key=lambda name: (name.strip("_"), name))
    return textwrap.fill(", ".join(f"`{name}`" for name in ordered), 100)


def lacking_core_ops() -> list[str]:
    """Those that have no definition, and that AOTAutograd does not take apart either."""
    known, lacking = DEFINITIONS | OF_COMPLEX | decompositions(), []
    for name in torch._C._dispatch_get_all_op_names():
        if name.startswith("aten::") and torch.Tag.core in (op := next(overloads(name))).tags:
            is_composite = op.has_kernel_for_dispatch_key(
                torch.DispatchKey.CompositeImplicitAutograd
            )
            if not (op in known or is_composite or op._schema.is_mutable):
                lacking.append(name)
    return lacking


def _names(table) -> str:
    ops = [op for op in table if getattr(op, "namespace", None) in ("aten", "higher_order")]
    return _listed(op.__name__.partition(".")[0] for op in ops)


def page() -> str:
    return TEXT.format(defined=_names(DEFINITIONS), of_complex=_names(OF_COMPLEX))


if __name__ == "__main__":
    PAGE.write_text(page())
