"""Shows the emulator every module that tenjit compiles to PTX.

Python imports this file when it starts, if the folder is on PYTHONPATH. It loads nothing more until
the code generator is imported, so a start from the compile cache stays as light as it is.
"""

import os
import sys
from importlib.machinery import PathFinder, SourceFileLoader

ROOT = os.path.abspath(os.path.join(__file__, "../../../.."))


class Watcher(SourceFileLoader):
    @classmethod
    def find_spec(cls, name, path, target=None):
        if name != "tenjit.codegen.native":
            return None
        spec = PathFinder.find_spec(name, path)
        spec.loader = cls(name, spec.origin)
        return spec

    def exec_module(self, module):
        super().exec_module(module)
        if ROOT not in sys.path:
            sys.path.append(ROOT)
        from tests.emulate import modules

        module.to_ptx = modules.watched(module.to_ptx)


sys.meta_path.insert(0, Watcher)
