"""The definitions of ATen ops, a family a file. Importing this registers them."""

from tenjit.frontends.torch.ops import (  # noqa: F401
    activations,
    attention,
    complex_numbers,
    control,
    creation,
    elementwise,
    indexing,
    linalg,
    normalization,
    padding,
    products,
    recurrent,
    reductions,
    scalars,
    strides,
    views,
    windows,
)
