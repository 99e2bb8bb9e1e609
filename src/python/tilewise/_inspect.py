"""What is built, what can run here, and what a call would do."""

import ctypes
import dataclasses
import math
from typing import Any

from ._attention import prepare
from ._frameworks import framework_of
from ._keywords import DENSE, PACKED, PAGED, expect_operands, flag, integers, read_packing
from ._native import abi
from ._native.call import Call, context_and_stream
from ._native.framework import Given


@dataclasses.dataclass(frozen=True)
class Backend:
    """A backend in this build."""

    name: str
    devices: tuple[str, ...]
    """Those here that it can run on, such as "cpu" or "cuda:0"."""

    @property
    def available(self) -> bool:
        return bool(self.devices)


@dataclasses.dataclass(frozen=True)
class Explanation:
    """What `attention` would do with some arguments."""

    backend: str | None
    """None if it would raise Unsupported."""
    kernel: str | None
    workspace_bytes: int
    reasons: dict[str, str]
    """Why each other backend would not run."""

    def __str__(self) -> str:
        verdict = f"{self.backend}: runs {self.kernel}" if self.backend else "nothing would run"
        return "\n".join([verdict, *(f"{name}: {why}" for name, why in self.reasons.items())])


def _unallocated(device: abi.Device, dtype: int, *shape: int) -> abi.Tensor:
    strides = tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
    return abi.Tensor(None, device, dtype, len(shape), shape, strides)


def refusal(
    device: abi.Device,
    dtype: str,
    head_size: int = 8,
    value_size: int = 8,
    *,
    modified: bool = False,
    backward: bool = False,
    backend: str = "auto",
) -> str | None:
    """Why nothing takes problems of this kind, or None. `modified` scores have a mask, a bias,
    dropout or the like, and kernels of their own."""
    code = abi.DTYPES[dtype]
    qk, vo = (_unallocated(device, code, 1, 1, 1, n + -n % 8) for n in (head_size, value_size))
    lse = _unallocated(device, abi.DTYPES["float64" if dtype == "float64" else "float32"], 1, 1, 1)
    args = abi.Args(ctypes.sizeof(abi.Args), qk, qk, vo, vo, lse, backend.encode())
    args.softcap = modified
    try:
        abi.plan(abi.context(device), args)
        if backward:
            gradients = abi.Gradients(ctypes.sizeof(abi.Gradients), vo, qk, qk, vo)
            abi.plan(abi.context(device), args, gradients)
    except abi.Unsupported as error:
        return str(error)
    return None


def _runs_on(name: str, device: abi.Device) -> bool:
    return any(refusal(device, dtype, backend=name) is None for dtype in ("float16", "bfloat16"))


def backends() -> list[Backend]:
    """The backends in this build, fastest first, each with the devices that it can use here."""
    devices = abi.devices()
    return [
        Backend(name, tuple(str(device) for device in devices if _runs_on(name, device)))
        for name in abi.backend_names()
    ]


def explain(q: Any, k: Any, v: Any, **options: Any) -> Explanation:
    """Which kernel `attention(q, k, v, **options)` would run, and why the others would not.

    For `attention_varlen` or `attention_paged`, give their other arguments by keyword.
    """
    framework = framework_of("q", q)
    places: Given = {}
    for side in ("_q", "_k"):
        starts, longest = (options.pop(name + side, None) for name in ("cu_seqlens", "max_seqlen"))
        if starts is not None or longest is not None:
            places |= read_packing(framework, q, side, starts, longest)
    q_axes, kv_axes = (PACKED if f"cu_seqlens_{side}" in places else DENSE for side in "qk")
    if (page_table := options.pop("page_table", None)) is not None:
        places["page_table"], kv_axes = integers(framework, q, "page_table", page_table), PAGED
    expect_operands(framework, q, k, v, q_axes, kv_axes)
    flag("return_lse", options.pop("return_lse", False))
    if options.get("seed") is None:
        options["seed"] = 0  # Explaining must not advance the random generator.
    _, q, k, v, given = prepare(framework, q, k, v, places, options)
    call = Call(framework, q, k, v, given)
    dtype = abi.DTYPES[call.result_dtype] if call.result_dtype else call.args.q.dtype
    call.args.out = _unallocated(call.device, dtype, *q.shape[:-1], call.args.v.shape[v.ndim - 1])

    context, _ = context_and_stream(framework, call.device)
    asked = given.get("backend", "auto")
    chosen = None
    reasons = {}
    for name in dict.fromkeys(abi.backend_names() + [asked] * (asked != "auto")):
        call.args.backend = name.encode()
        try:
            plan = abi.plan(context, call.args)
        except abi.Unsupported as error:
            reasons[name] = str(error).removeprefix(f"{name}: ")
            continue
        if asked not in ("auto", name):
            reasons[name] = f"would accept, but {asked} was asked for"
        elif chosen is not None:
            reasons[name] = f"would accept, but {chosen.backend.decode()} is faster"
        else:
            chosen = plan
    if chosen is None:
        return Explanation(None, None, 0, reasons)
    return Explanation(
        chosen.backend.decode(), chosen.kernel.decode(), chosen.workspace_bytes, reasons
    )
