"""A thin builder over `scf`, `arith`, `vector` and `llvm`, so that a kernel reads as its loops.

Ops go wherever the innermost `with` block says. Index arithmetic is written with symbolic
integers, and `number` emits each part of it in the outermost loop that it can stand in.
"""

# ruff: noqa: F403
from tenjit.codegen.builder.control import *
from tenjit.codegen.builder.memory import *
from tenjit.codegen.builder.program import *
from tenjit.codegen.builder.state import *
from tenjit.codegen.builder.values import *
