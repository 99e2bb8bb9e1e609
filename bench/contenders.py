"""One case's inputs, and each way of computing it."""

import functools
from collections.abc import Callable
from typing import Any, cast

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
PYTORCH_PEERS = (*PYTORCH_BACKENDS, "unfused")
# Tilewise itself, without the option that a case is about.
OWN_PEERS = ("dense", "nondeterministic")
PEERS = (*PYTORCH_PEERS, *OWN_PEERS)

# Outputs are averages of unit normal values, so a right one is within a few roundings of fp64's.
# Gradients shrink as sequences grow, so theirs are counted from the largest one.
MOST_ERROR_IN_EPSILONS = 32

SOFTCAP = 30.0
DROPOUT = 0.1

Tensors = tuple[torch.Tensor, ...]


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
        if case.backward:
            self.d_out = normal(case.batch, case.queries, case.heads, case.value_size)
        self.starts = [
            torch.arange(case.batch + 1, device=device, dtype=torch.int32) * length
            for length in (case.queries, case.keys)
        ]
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

    def contender(self, name: str, *, dropout: bool = True) -> Callable[[], Tensors]:
        """A peer, or a Tilewise backend, which gives (out,) or else (d_q, d_k, d_v).

        For the backward pass, the forward pass is run here, once. If the contender refuses the
        case, either pass raises RuntimeError.
        """
        options = self.options if dropout else {**self.options, "dropout": 0.0}
        if not self.case.backward:
            return lambda: (self._forward(name, self.q, self.k, self.v, options),)
        q, k, v = (x.detach().requires_grad_() for x in (self.q, self.k, self.v))
        out = self._forward(name, q, k, v, options)
        return lambda: torch.autograd.grad(out, (q, k, v), self.d_out, retain_graph=True)

    def error(self, name: str) -> float:
        """The largest error against fp64, in a sample of the results. Dropout is left out."""
        results = self.contender(name, dropout=False)()
        if not all(result.isfinite().all() for result in results):
            return torch.inf
        pairs = zip(self._sample(results), self._exact, strict=True)
        return max(float((found - exact).abs().max()) for found, exact in pairs)

    @property
    def most_error(self) -> float:
        size = min(float(x.abs().max()) for x in self._exact) if self.case.backward else 1
        return MOST_ERROR_IN_EPSILONS * torch.finfo(self.q.dtype).eps * size

    @property
    def _rows(self) -> slice:
        return slice(0, None, max(self.case.queries // 64 - 1, 1))

    def _sample(self, tensors: Tensors) -> Tensors:
        """Forward, 64 rows of every head. Backward, the last sequence's last group of heads."""
        if self.case.backward:
            return tuple(x[-1:, :, -(x.shape[2] // self.case.kv_heads) :] for x in tensors)
        return tuple(x[:, self._rows] for x in tensors)

    @functools.cached_property
    def _exact(self) -> Tensors:
        options = {**self.options, "dropout": 0}
        if not self.case.backward:
            q, k, v = (x.double() for x in (self.q, self.k, self.v))
            return (self._unfused(q, k, v, self._rows, options),)
        sample = self._sample((self.q, self.k, self.v, self.d_out))
        q, k, v, d_out = (x.double().requires_grad_() for x in sample)
        return torch.autograd.grad(self._unfused(q, k, v, slice(None), options), (q, k, v), d_out)

    def _forward(
        self, name: str, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, options: dict[str, Any]
    ) -> torch.Tensor:
        case = self.case
        if name == "unfused":
            return self._unfused(q, k, v, slice(None), options)
        if name in PYTORCH_BACKENDS:
            return self._sdpa(PYTORCH_BACKENDS[name], q, k, v, options)
        options = {
            **options,
            "backend": "auto" if name in ("tilewise", *OWN_PEERS) else name,
            "deterministic": case.option == "deterministic" and name != "nondeterministic",
            "seed": 1,
        }
        if case.option != "packed" or name == "dense":
            return cast(torch.Tensor, tilewise.attention(q, k, v, **options))
        q, k, v = (x.flatten(0, 1) for x in (q, k, v))
        q_starts, k_starts = self.starts
        out: torch.Tensor = tilewise.attention_varlen(
            q, k, v, q_starts, k_starts, case.queries, case.keys, **options
        )
        return out.view(case.batch, case.queries, case.heads, case.value_size)

    def _sdpa(
        self,
        backend: SDPBackend,
        q: torch.Tensor,
        k: torch.Tensor,
        v: torch.Tensor,
        options: dict[str, Any],
    ) -> torch.Tensor:
        if self.case.option in ("window", "softcap", "alibi"):
            raise RuntimeError(f"PyTorch's attention has no {self.case.option}")
        with sdpa_kernel(backend):
            return scaled_dot_product_attention(
                q.transpose(1, 2),
                k.transpose(1, 2),
                v.transpose(1, 2),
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
