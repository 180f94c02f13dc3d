"""The definitions of ATen ops, a family a file. Importing this registers them."""

from tenjit.frontends.torch.ops import (  # noqa: F401
    activations,
    complex_numbers,
    control,
    creation,
    elementwise,
    indexing,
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
