"""One case's inputs, and each way of computing it."""

import functools
import importlib
import importlib.util
from collections.abc import Callable
from typing import Any

import accuracy
import layouts
import torch
from suites import Case
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

DTYPES = {"fp16": torch.float16, "bf16": torch.bfloat16, "fp32": torch.float32}
DTYPES["fp8"] = torch.bfloat16  # Until it is quantised.
PYTORCH_BACKENDS = {
    "cudnn": SDPBackend.CUDNN_ATTENTION,
    "flash": SDPBackend.FLASH_ATTENTION,  # FlashAttention-2 on a GPU; PyTorch's own on the CPU.
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
}
PYTORCH_PEERS = (*PYTORCH_BACKENDS, "unfused")
# Tilewise itself, without the option that a case is about.
OWN_PEERS = ("dense", "nondeterministic", "separate")
# The module of FlashAttention-3, which is a peer where it is installed.
FA3 = "flash_attn_interface"
PEERS = (*PYTORCH_PEERS, "fa3", *OWN_PEERS)

Tensors = tuple[torch.Tensor, ...]


def _is_dense(name: str) -> bool:
    return name in (*PYTORCH_PEERS, "fa3", "dense")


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
        self._fp8 = case.fp8_operands
        self._lengths = torch.tensor([case.q_lengths, case.kv_lengths], device=device)
        self._is_ragged = case.has("uneven") or case.has("mixed")
        self.options: dict[str, Any] = {"causal": case.causal}
        if case.window:
            self.options["window"] = (case.window - 1, 0)
        if case.softcap:
            self.options["softcap"] = case.softcap
        if case.has("alibi"):
            self.options["alibi_slopes"] = 2 ** -torch.linspace(1, 8, case.heads, device=device)
        if case.has("padding"):
            self.options["mask"] = normal(case.batch, 1, 1, case.keys) > -1.5
        if case.has("bias"):
            self.options["bias"] = normal(case.batch, case.heads, case.queries, case.keys)
        if case.dropout:
            self.options["dropout"] = case.dropout

    def calls(self, name: str) -> list[layouts.Call]:
        """What a contender is given."""
        if name == "separate":
            return layouts.separated(self.case, self._own_call)
        if _is_dense(name):
            return [layouts.dense(self.case, self.q, self.k, self.v)]
        return [self._own_call]

    def own_options(self, name: str) -> dict[str, Any]:
        return {
            "backend": "auto" if name in ("tilewise", *OWN_PEERS) else name,
            "deterministic": self.case.has("deterministic") and name not in OWN_PEERS,
            "batch_invariant": self.case.has("invariant") and name not in OWN_PEERS,
            "seed": 1,
        }

    def kv_bytes(self, name: str) -> int:
        return self.case.kv_elements * self.calls(name)[0].k.itemsize

    def contender(self, name: str, *, dropout: bool = True) -> Callable[[], Tensors]:
        """A peer, or a Tilewise backend, which gives each call's out or else (d_q, d_k, d_v).

        For the backward pass, the forward pass is run here, once. If the contender refuses the
        case, either pass raises RuntimeError.
        """
        options = self.options if dropout else {**self.options, "dropout": 0.0}
        calls = self.calls(name)
        if not self.case.backward:
            return lambda: tuple(self._forward(name, call, options) for call in calls)
        q, k, v = (x.detach().requires_grad_() for x in calls[0][:3])
        out = self._forward(name, calls[0]._replace(q=q, k=k, v=v), options)
        d_out = self.d_out if q.ndim == 4 else layouts.packed(self.d_out, self.case.q_lengths)
        return lambda: torch.autograd.grad(out, (q, k, v), d_out, retain_graph=True)

    def error(self, name: str) -> float:
        """The largest error against fp64 on the same rounded inputs, in a sample of the results.
        Dropout is left out. Raises WrongResult unless they pass the gate."""
        results = self.contender(name, dropout=False)()
        if not all(result.isfinite().all() for result in results):
            raise accuracy.WrongResult("it is not finite")
        if name == "separate":
            results = (torch.cat([part.flatten(0, 1) for part in results]),)
        case = self.case
        sides = (case.q_lengths, case.queries), *[(case.kv_lengths, case.keys)] * 2
        results = tuple(
            x if x.ndim == 4 else layouts.padded(x, *side)
            for x, side in zip(results, sides, strict=False)
        )
        exact = self._exact if _is_dense(name) or not self._fp8 else self._exact_from_fp8
        dtype = self.calls(name)[0].q.dtype
        pairs = zip(self._sample(results), exact, strict=True)
        return max(accuracy.check(found, expected, dtype) for found, expected in pairs)

    @functools.cached_property
    def _own_call(self) -> layouts.Call:
        return layouts.as_the_case_says(self.case, self.q, self.k, self.v)

    @property
    def _rows(self) -> slice:
        return slice(0, None, max(self.case.queries // 64 - 1, 1))

    @property
    def _sequences(self) -> slice:
        if self.case.backward:
            return slice(-1, None)
        is_cache = self.case.queries < self.case.keys  # A whole one is too large for fp64.
        return slice(0, None, max(self.case.batch // 4, 1) if is_cache else 1)

    def _sample(self, tensors: Tensors) -> Tensors:
        """Forward, 64 rows of every head. Backward, the last group of heads."""
        tensors = tuple(x[self._sequences] for x in tensors)
        if self.case.backward:
            return tuple(x[:, :, -(x.shape[2] // self.case.kv_heads) :] for x in tensors)
        return tuple(x[:, self._rows] for x in tensors)

    @functools.cached_property
    def _exact(self) -> Tensors:
        if not self.case.backward:
            return self._exact_forward(fp8="")
        sample = self._sample((self.q, self.k, self.v, self.d_out))
        q, k, v, d_out = (x.double().requires_grad_() for x in sample)
        out = self._unfused(q, k, v, self._sequences, slice(None), self.options | {"dropout": 0})
        return torch.autograd.grad(out, (q, k, v), d_out)

    @functools.cached_property
    def _exact_from_fp8(self) -> Tensors:
        return self._exact_forward(self._fp8)

    def _exact_forward(self, fp8: str) -> Tensors:
        def rounded(name: str) -> torch.Tensor:
            x: torch.Tensor = getattr(self, name)[self._sequences]
            if name not in fp8:
                return x.double()
            scale: torch.Tensor = self._own_call.keywords[f"{name}_scale"]
            return layouts.quantised(x, scale).double() * scale

        q, k, v = map(rounded, "qkv")
        return (self._unfused(q, k, v, self._sequences, self._rows, self.options | {"dropout": 0}),)

    def _forward(self, name: str, call: layouts.Call, options: dict[str, Any]) -> torch.Tensor:
        q, k, v, _ = call
        if name == "unfused":
            return self._unfused(q, k, v, slice(None), slice(None), options)
        if name in PYTORCH_BACKENDS:
            return self._sdpa(PYTORCH_BACKENDS[name], q, k, v, options)
        if name == "fa3":
            return self._flash_attention_3(q, k, v)
        return call.run(**options, **self.own_options(name))

    def _flash_attention_3(self, *operands: torch.Tensor) -> torch.Tensor:
        if not importlib.util.find_spec(FA3):
            raise RuntimeError(f"there is no module {FA3}")
        if self.case.option:
            raise RuntimeError(f"it is not timed with {self.case.option}")
        out: torch.Tensor = importlib.import_module(FA3).flash_attn_func(
            *operands, causal=self.case.causal
        )
        return out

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
        if self._is_ragged or (self.case.causal and self.case.queries != self.case.keys):
            raise RuntimeError("PyTorch's attention needs a mask for these lengths")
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
        sequences: slice,
        rows: slice,
        options: dict[str, Any],
    ) -> torch.Tensor:
        """A GEMM, a softmax and a GEMM, for some of the query rows of some sequences."""
        case = self.case
        if case.heads != case.kv_heads:
            k, v = (x.repeat_interleave(case.heads // case.kv_heads, dim=2) for x in (k, v))
        scores = (q[:, rows] * case.head_size**-0.5).transpose(1, 2) @ k.permute(0, 2, 3, 1)
        if case.causal or case.option == "alibi" or self._is_ragged:
            row = torch.arange(case.queries, device=q.device)[rows, None]
            key = torch.arange(case.keys, device=q.device)
            queries, keys = case.queries, case.keys
            if self._is_ragged:
                queries, keys = self._lengths[:, sequences, None, None, None]
                scores.masked_fill_(key >= keys, -torch.inf)
            behind = row + (keys - queries) - key
        if "softcap" in options:
            scores = options["softcap"] * torch.tanh(scores / options["softcap"])
        if "alibi_slopes" in options:
            scores -= options["alibi_slopes"][:, None, None] * behind.abs()
        if "bias" in options:
            scores += options["bias"][:, :, rows]
        if "mask" in options:
            scores.masked_fill_(~options["mask"], -torch.inf)
        if "window" in options:
            scores.masked_fill_(behind >= case.window, -torch.inf)
        if case.causal:
            scores.masked_fill_(behind < 0, -torch.inf)
        weights = torch.nn.functional.dropout(scores.softmax(-1), options.get("dropout", 0.0))
        if self._is_ragged:
            weights = weights * (row < queries)
        return (weights @ v.transpose(1, 2)).transpose(1, 2)
