"""Code generation: from fused `tj` to loops, and from loops to machine code.

Each fusion group becomes a kernel. A *schedule* (in `cpu/` or `cuda/`) chooses the kernel's loops,
and `elements.py` emits what happens inside them, both through `builder/`. `host/` emits the program
that calls the kernels, and `native.py` hands it all to LLVM. The other files here hold the
arithmetic that the two devices' schedules share.
"""
