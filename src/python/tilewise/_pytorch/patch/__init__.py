"""tilewise.patch(): PyTorch's own attention operators, with Tilewise's kernels.

The kernels are replaced in PyTorch's dispatcher, so it does not matter how a caller imported the
function, or whether it calls from C++. There are three places:

- `composite`: scaled_dot_product_attention itself, for eager calls on plain tensors.
- `fused`: the flash, memory-efficient and cuDNN operators that it decomposes into. Compiled graphs,
  DTensor, context_parallel, modes and transforms see PyTorch's operators, and end up here.
- `multi_head`: the inference fast path of nn.MultiheadAttention and nn.TransformerEncoderLayer.
"""

import warnings
from typing import Any

import torch
from torch.nn import attention as hook

from .. import report
from . import composite, fused, multi_head

_NAME = "tilewise"
_previous: str | None = None  # The flash attention implementation that was active before ours.


class _Overrides:
    """The handle that PyTorch's registry of flash attention implementations keeps."""

    def __init__(self) -> None:
        self.library: Any = torch.library.Library("aten", "IMPL")  # type: ignore[no-untyped-call]
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
            for operator, key, kernel in composite.KERNELS + fused.KERNELS + multi_head.KERNELS:
                if "CUDA" not in key or torch.backends.cuda.is_built():  # type: ignore[no-untyped-call]
                    self.override(operator, key, kernel)

    def override(self, operator: Any, key: str, kernel: Any) -> None:
        """The kernel takes the operator's arguments, and returns None to leave the call to the
        kernel that it replaces."""
        original = torch.library.get_kernel(operator, "CPU" if key == composite.KEY else key)

        def run(keyset: Any, *arguments: Any, **keywords: Any) -> Any:
            result = kernel(*arguments, **keywords)
            return original.call_boxed(keyset, *arguments, **keywords) if result is None else result

        # After a graph break, Dynamo would otherwise try to compile the kernel's Python.
        uncompiled = torch.compiler.disable(run)  # type: ignore[no-untyped-call]
        self.library.impl(operator, uncompiled, key, with_keyset=True)

    def remove(self) -> None:
        self.library._destroy()
        report.active.clear()


class Patch(report.Report):
    """What `patch()` returns. Print it to see which calls Tilewise took."""

    def remove(self) -> None:
        """Stops counting. PyTorch gets its kernels back once every patch is removed."""
        if self not in report.active:
            return
        report.active.remove(self)
        if not report.active:
            hook.restore_flash_attention_impl()
            if _previous is not None:
                hook.activate_flash_attention_impl(_previous)

    def __enter__(self) -> "Patch":
        return self

    def __exit__(self, *exception: object) -> None:
        self.remove()


def patch() -> Patch:
    """Runs PyTorch's own attention on Tilewise, in every thread, until the patch is removed.

    That covers torch.nn.functional.scaled_dot_product_attention however it was imported,
    nn.MultiheadAttention and nn.Transformer, eager or compiled. Results have PyTorch's strides. A
    call that Tilewise cannot take stays PyTorch's, with one RuntimeWarning for each cause.

    Returns:
        A context manager, with `remove()` and the counters `taken` and `handed_back`.
    """
    global _previous
    if torch.__version__ < "2.11":
        raise RuntimeError(f"tilewise.patch() needs PyTorch 2.11 or later, not {torch.__version__}")
    if not report.active:
        _previous = hook.current_flash_attention_impl()
        hook.register_flash_attention_impl(_NAME, register_fn=_Overrides)
        hook.activate_flash_attention_impl(_NAME)
    report.active.append(result := Patch())
    return result
