"""What is built, what can run here, and what a call would do."""

import ctypes
import dataclasses
from typing import Any

from . import _abi
from ._call import Call, Options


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


def _unallocated(device: _abi.Device, dtype: str, shape: tuple[int, ...]) -> _abi.Tensor:
    _, rows, heads, columns = shape
    strides = (rows * heads * columns, heads * columns, columns, 1)
    return _abi.Tensor(None, device, _abi.DTYPES[dtype], 4, shape, strides)


def _runs_on(name: str, device: _abi.Device) -> bool:
    for dtype in ("float16", "bfloat16"):
        tensor = _unallocated(device, dtype, (1, 1, 1, 8))
        args = _abi.Args(ctypes.sizeof(_abi.Args), tensor, tensor, tensor, tensor)
        args.backend = name.encode()
        try:
            _abi.plan(_abi.context(device), args)
        except _abi.Unsupported:
            continue
        return True
    return False


def backends() -> list[Backend]:
    """The backends in this build, fastest first, each with the devices that it can use here."""
    devices = _abi.devices()
    return [
        Backend(name, tuple(str(device) for device in devices if _runs_on(name, device)))
        for name in _abi.backend_names()
    ]


def explain(q: Any, k: Any, v: Any, **options: Any) -> Explanation:
    """Which kernel `attention(q, k, v, **options)` would run, and why the others would not."""
    unknown = options.keys() - {field.name for field in dataclasses.fields(Options)}
    if unknown:
        raise TypeError(f"explain() got an unexpected keyword argument {min(unknown)!r}")
    if options.get("seed") is None:
        options["seed"] = 0  # Explaining must not advance the random generator.
    asked = Options(**options)
    call = Call(q, k, v, asked)
    call.args.out = _unallocated(call.device, call.out_dtype, call.out_shape)

    chosen = None
    reasons = {}
    for name in dict.fromkeys(_abi.backend_names() + [asked.backend] * (asked.backend != "auto")):
        call.args.backend = name.encode()
        try:
            plan = _abi.plan(call.context, call.args)
        except _abi.Unsupported as refusal:
            reasons[name] = str(refusal).removeprefix(f"{name}: ")
            continue
        if asked.backend not in ("auto", name):
            reasons[name] = f"would accept, but {asked.backend} was asked for"
        elif chosen is not None:
            reasons[name] = f"would accept, but {chosen.backend.decode()} is faster"
        else:
            chosen = plan
    if chosen is None:
        return Explanation(None, None, 0, reasons)
    return Explanation(
        chosen.backend.decode(), chosen.kernel.decode(), chosen.workspace_bytes, reasons
    )
