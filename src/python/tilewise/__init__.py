"""Exact attention in linear memory, for PyTorch tensors and NumPy arrays."""

from ._abi import Unsupported, version
from ._attention import attention
from ._inspect import Backend, Explanation, backends, explain

__all__ = ["Backend", "Explanation", "Unsupported", "attention", "backends", "explain"]
__version__ = version()
