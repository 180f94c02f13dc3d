"""The PyTorch front end, which translates FX graphs of ATen ops to `tj`.

- `from_export` takes a program of `torch.export`, for `tenjit.compile`.
- `from_aot` takes a graph of AOTAutograd, for `tenjit.jit` and the `torch.compile` back end.
- `tracer` walks either kind of graph, and calls a definition from `ops` for each node.
- `registry` has the decorators that make those definitions.
- `values` converts element types, constants and symbolic sizes.
"""
