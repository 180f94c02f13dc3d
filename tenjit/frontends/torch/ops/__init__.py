"""The definitions of ATen ops, one family in each file. Importing this package registers them."""

from tenjit.frontends.torch.ops import (  # noqa: F401
    complex_numbers,
    control,
    creation,
    elementwise,
    indexing,
    linalg,
    nn,
    reductions,
    sequence,
    views,
    windows,
)
