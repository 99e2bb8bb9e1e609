"""The ladder's problem, and each way of solving it. As a program, this is what ncu profiles."""

import ctypes
import functools
from collections.abc import Callable
from pathlib import Path

import torch

import tilewise

BATCH, LENGTH, HEADS, HEAD_SIZE = 8, 2048, 32, 64

TITLES = {
    "unfused": "Unfused cuBLAS",
    "fa1": "FlashAttention-1's loop order",
    "fa2": "FlashAttention-2's loop order",
    "unswizzled": "Tensor cores, no swizzle",
    "sm75": "sm75: swizzled",
    "sm80": "sm80: cp.async",
    "sm90": "sm90: TMA and wgmma",
    "kokkos": "kokkos: portable",
}

Rung = Callable[[torch.Tensor, torch.Tensor, torch.Tensor], torch.Tensor]


class _Operands(ctypes.Structure):
    _fields_ = (("pointers", ctypes.c_void_p * 5), ("extents", ctypes.c_int * 3))


def operands(length: int = LENGTH) -> list[torch.Tensor]:
    shape = (BATCH, length, HEADS, HEAD_SIZE)
    return [torch.randn(shape, device="cuda", dtype=torch.float16) for _ in "qkv"]


def unfused(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
    scores: torch.Tensor = (q * HEAD_SIZE**-0.5).transpose(1, 2) @ k.permute(0, 2, 3, 1)
    return (scores.softmax(-1) @ v.transpose(1, 2)).transpose(1, 2)


@functools.cache
def _library() -> ctypes.CDLL:
    return ctypes.CDLL(str(Path(tilewise.__file__).parents[1] / "libtilewise_ladder.so"))


def _compiled(name: str, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
    out = torch.empty_like(q)
    states = torch.empty((*q.shape[:3], HEAD_SIZE + 2) if name == "fa1" else 0, device=q.device)
    arguments = _Operands(tuple(x.data_ptr() for x in (q, k, v, out, states)), tuple(q.shape[:3]))
    stream = ctypes.c_void_p(torch.cuda.current_stream().cuda_stream)
    status = _library()[f"ladder_{name}"](ctypes.byref(arguments), stream)
    if status != 0:
        raise RuntimeError(f"{name} failed with CUDA error {status}")
    return out


def available() -> dict[str, Rung]:
    """In order. Each after the first is a single kernel."""
    usable = {backend.name for backend in tilewise.backends() if "cuda:0" in backend.devices}
    rungs: dict[str, Rung] = {"unfused": unfused}
    for name in ("fa1", "fa2", "unswizzled"):
        rungs[name] = functools.partial(_compiled, name)
    for name in TITLES:
        if name in usable:
            rungs[name] = functools.partial(tilewise.attention, backend=name)
    return rungs


def main() -> None:
    tensors = operands()
    solvers = list(available().values())
    for solve in solvers:
        solve(*tensors)
    with torch.cuda.profiler.profile():
        for solve in solvers:
            solve(*tensors)
        torch.cuda.synchronize()


if __name__ == "__main__":
    main()
