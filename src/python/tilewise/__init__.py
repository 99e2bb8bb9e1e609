"""Exact attention in linear memory, for PyTorch tensors and NumPy arrays."""

import importlib
from typing import TYPE_CHECKING, Any

from ._append import append
from ._attention import attention, attention_paged, attention_varlen
from ._block_mask import BlockMask
from ._inspect import Backend, Explanation, backends, explain
from ._merge import merge
from ._native import abi as _abi
from ._native.abi import Unsupported

if TYPE_CHECKING:
    from ._pytorch.flex import flex_attention as flex_attention
    from ._pytorch.patch import patch as patch
    from ._pytorch.sdpa import sdpa as sdpa

__all__ = [
    "Backend",
    "BlockMask",
    "Explanation",
    "Unsupported",
    "append",
    "attention",
    "attention_paged",
    "attention_varlen",
    "backends",
    "explain",
    "merge",
]
__version__ = _abi.version()


def __getattr__(name: str) -> Any:
    """What needs PyTorch is imported on first use."""
    if name in ("sdpa", "flex_attention"):
        module = importlib.import_module(f"._pytorch.{name.removesuffix('_attention')}", __name__)
        return globals().setdefault(name, getattr(module, name))
    if name == "patch":
        return importlib.import_module("._pytorch.patch", __name__).patch
    if name in ("distributed", "flash_attn", "flash_attn_3", "ops", "transformers"):
        return importlib.import_module(f".{name}", __name__)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
