"""One case's inputs, and each way of computing it."""

from collections.abc import Callable
from typing import Any

import torch
from suites import WINDOW_KEYS, Case
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

import tilewise

DTYPES = {"fp16": torch.float16, "bf16": torch.bfloat16, "fp32": torch.float32}
PYTORCH_BACKENDS = {
    "cudnn": SDPBackend.CUDNN_ATTENTION,
    "flash": SDPBackend.FLASH_ATTENTION,  # FlashAttention-2 on a GPU; PyTorch's own on the CPU.
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
}
PEERS = (*PYTORCH_BACKENDS, "unfused")

SOFTCAP = 30.0
DROPOUT = 0.1


class Problem:
    """Normal random inputs in (B, S, H, D) layout."""

    def __init__(self, case: Case, device: torch.device) -> None:
        self.case = case
        generator = torch.Generator(device).manual_seed(0)

        def normal(*shape: int) -> torch.Tensor:
            return torch.randn(shape, generator=generator, device=device, dtype=DTYPES[case.type])

        self.q = normal(case.batch, case.queries, case.heads, case.head_size)
        self.k = normal(case.batch, case.keys, case.kv_heads, case.head_size)
        self.v = normal(case.batch, case.keys, case.kv_heads, case.value_size)
        self.options: dict[str, Any] = {"causal": case.causal}
        if case.option == "window":
            self.options["window"] = (WINDOW_KEYS - 1, 0)
        elif case.option == "softcap":
            self.options["softcap"] = SOFTCAP
        elif case.option == "alibi":
            self.options["alibi_slopes"] = 2 ** -torch.linspace(1, 8, case.heads, device=device)
        elif case.option == "padding":
            self.options["mask"] = normal(case.batch, 1, 1, case.keys) > -1.5
        elif case.option == "bias":
            self.options["bias"] = normal(case.batch, case.heads, case.queries, case.keys)
        elif case.option == "dropout":
            self.options["dropout"] = DROPOUT

    def contender(self, name: str, *, dropout: bool = True) -> Callable[[], torch.Tensor]:
        """A peer, or a Tilewise backend. Calling it raises RuntimeError if it refuses the case."""
        options = self.options if dropout else {**self.options, "dropout": 0.0}
        if name == "unfused":
            return lambda: self._unfused(self.q, self.k, self.v, slice(None), options)
        if name in PYTORCH_BACKENDS:
            return lambda: self._sdpa(PYTORCH_BACKENDS[name], options)
        backend = "auto" if name == "tilewise" else name
        return lambda: tilewise.attention(
            self.q, self.k, self.v, backend=backend, seed=1, **options
        )

    def error(self, name: str) -> float:
        """The largest error against fp64, on 64 rows of every head. Dropout is left out."""
        rows = slice(0, None, max(self.case.queries // 64 - 1, 1))
        exact = self._unfused(
            self.q.double(), self.k.double(), self.v.double(), rows, {**self.options, "dropout": 0}
        )
        return float((self.contender(name, dropout=False)()[:, rows] - exact).abs().max())

    def _sdpa(self, backend: SDPBackend, options: dict[str, Any]) -> torch.Tensor:
        if self.case.option in ("window", "softcap", "alibi"):
            raise RuntimeError(f"PyTorch's attention has no {self.case.option}")
        with sdpa_kernel(backend):
            return scaled_dot_product_attention(
                self.q.transpose(1, 2),
                self.k.transpose(1, 2),
                self.v.transpose(1, 2),
                attn_mask=options.get("mask", options.get("bias")),
                dropout_p=options.get("dropout", 0.0),
                is_causal=self.case.causal,
                enable_gqa=self.case.heads != self.case.kv_heads,
            ).transpose(1, 2)

    def _unfused(
        self,
        q: torch.Tensor,
        k: torch.Tensor,
        v: torch.Tensor,
        rows: slice,
        options: dict[str, Any],
    ) -> torch.Tensor:
        """A product, a softmax and a product, for some of the query rows."""
        case = self.case
        if case.heads != case.kv_heads:
            k, v = (x.repeat_interleave(case.heads // case.kv_heads, dim=2) for x in (k, v))
        scores = (q[:, rows] * case.head_size**-0.5).transpose(1, 2) @ k.permute(0, 2, 3, 1)
        if case.causal or case.option == "alibi":
            behind = torch.arange(case.queries, device=q.device)[rows, None] - torch.arange(
                case.keys, device=q.device
            )
        if "softcap" in options:
            scores = options["softcap"] * torch.tanh(scores / options["softcap"])
        if "alibi_slopes" in options:
            scores -= options["alibi_slopes"][:, None, None] * behind.abs()
        if "bias" in options:
            scores += options["bias"][:, :, rows]
        if "mask" in options:
            scores.masked_fill_(~options["mask"], -torch.inf)
        if "window" in options:
            scores.masked_fill_(behind >= WINDOW_KEYS, -torch.inf)
        if case.causal:
            scores.masked_fill_(behind < 0, -torch.inf)
        weights = torch.nn.functional.dropout(scores.softmax(-1), options.get("dropout", 0.0))
        return (weights @ v.transpose(1, 2)).transpose(1, 2)
