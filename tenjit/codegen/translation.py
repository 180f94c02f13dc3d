"""MLIR's `translate_module_to_llvmir`, by its C interface: the binding never frees the text."""

import ctypes

from mlir import ir
from mlir._mlir_libs import _mlirDialectsLLVM

_library = ctypes.PyDLL(_mlirDialectsLLVM.__file__)  # Symbols are looked for in what it needs too.
_translate = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p)(
    ("mlirTranslateModuleToLLVMIRToString", _library)
)
_dispose = ctypes.PYFUNCTYPE(None, ctypes.c_void_p)(("LLVMDisposeMessage", _library))
_unwrap = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def translate_module_to_llvmir(module: ir.Operation) -> str:
    text = _translate(_unwrap(module._CAPIPtr, b"mlir.ir.Operation._CAPIPtr"))
    try:
        return ctypes.string_at(text).decode()
    finally:
        _dispose(text)
