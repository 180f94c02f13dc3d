"""The definitions of ONNX's ops, in a file for each family. Importing this package registers them.

ONNX Runtime's `com.microsoft` ops are filed with the standard ops that they resemble. The `onnx`
package has no schemas for them, so their definitions check their own inputs.
"""

import importlib
import pkgutil

for _family in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_family.name}")
