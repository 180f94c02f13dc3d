"""Runs each .mlir file's RUN lines with the environment's `tenjit` and LLVM's test tools."""

# ruff: noqa: F821  (lit defines `config`)
import os
import sysconfig
from pathlib import Path

import lit.formats

config.name = "tenjit"
config.test_format = lit.formats.ShTest()
config.suffixes = [".mlir"]
config.test_source_root = str(Path(__file__).parent)
config.test_exec_root = str(Path(__file__).parents[2] / "build" / "lit")

tools = Path(sysconfig.get_path("platlib")) / "llvm" / "bin"
config.environment["PATH"] = os.pathsep.join(
    [sysconfig.get_path("scripts"), str(tools), config.environment["PATH"]]
)
# This tree's source, even if the environment was installed from another.
config.environment["PYTHONPATH"] = str(Path(__file__).parents[2])
