"""Compiles a PyTorch model to native code that behaves like eager PyTorch at every input size."""

import sys

if sys.platform == "win32":
    raise ImportError("samewise does not support Windows: use Linux or macOS, or run it under WSL")

from samewise.api import accelerate, compile, load
from samewise.api.compiled import CompiledModel
from samewise.errors import CompileError, FallbackWarning, LoadError
from samewise.resizing import interpolate
from samewise.verifying import verify

__all__ = [
    "CompileError",
    "CompiledModel",
    "FallbackWarning",
    "LoadError",
    "accelerate",
    "compile",
    "interpolate",
    "load",
    "verify",
]
