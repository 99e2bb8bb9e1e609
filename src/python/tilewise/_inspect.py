"""What is built, what can run here, and what a call would do."""

import ctypes
import dataclasses
from typing import Any

from ._attention import read_call
from ._frameworks import framework_of
from ._keywords import DENSE, PACKED, PAGED, expect_operands, flag, integers, read_packing
from ._native import abi
from ._native.call import prepare_forward
from ._native.framework import Given
from ._native.prepared import ROWS_FIRST, TENSOR_OFFSETS, launches, plan, unallocated

_MAX_LENGTH = 2**29


@dataclasses.dataclass(frozen=True)
class Backend:
    """A backend in this build."""

    name: str
    devices: tuple[str, ...]
    """This machine's devices that it can run on, such as "cpu" or "cuda:0"."""

    @property
    def available(self) -> bool:
        return bool(self.devices)


@dataclasses.dataclass(frozen=True)
class Launch:
    """One launch of a plan."""

    name: str
    """A kernel, or a step such as "split_kv_combine"."""
    blocks: int
    """The size of its grid. On the CPU, roughly its number of tasks."""
    min_queries: int
    max_queries: int
    """It takes the sequences whose number of queries lies between these, both included."""
    packed_rows: int
    """With GQA packing, the rows of a tile. Otherwise 0."""
    kv_splits: int
    """The most parts into which it splits the keys of a sequence."""
    workspace_offset: int
    workspace_bytes: int

    def __str__(self) -> str:
        facts = {
            f"{self.blocks} block{'s' * (self.blocks != 1)}": True,
            f"sequences of {self.min_queries} queries or more": self.min_queries > 0,
            f"sequences of up to {self.max_queries} queries": self.max_queries < _MAX_LENGTH,
            f"GQA-packed tiles of {self.packed_rows} rows": self.packed_rows > 1,
            f"up to {self.kv_splits} KV splits": self.kv_splits > 1,
            f"{self.workspace_bytes} bytes of workspace": self.workspace_bytes > 0,
        }
        return f"{self.name}: {', '.join(fact for fact, holds in facts.items() if holds)}"


@dataclasses.dataclass(frozen=True)
class Explanation:
    """What `attention` would do with some arguments."""

    backend: str | None
    """None if it would raise Unsupported."""
    kernel: str | None
    workspace_bytes: int
    reasons: dict[str, str]
    """Why each other backend would not run."""
    launches: tuple[Launch, ...] = ()
    """In the order in which they run."""

    def __str__(self) -> str:
        verdict = f"{self.backend}: runs {self.kernel}" if self.backend else "nothing would run"
        others = (f"{name}: {why}" for name, why in self.reasons.items())
        return "\n".join([verdict, *(f"  {launch}" for launch in self.launches), *others])


def _unallocated(device: abi.Device, dtype: int, *shape: int) -> abi.Tensor:
    strides = tuple(unallocated(device, dtype, shape)[4])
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
    """Why no backend takes problems of this kind, or None if one does.

    `modified` means with a mask, a bias, a softcap, ALiBi or dropout, which use separate kernels.
    """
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
    try:
        return any(refusal(device, x, backend=name) is None for x in ("float16", "bfloat16"))
    except RuntimeError:  # The driver lists the device, but cannot open it.
        return False


def backends() -> list[Backend]:
    """The backends in this build, fastest first, each with the devices that it can use here."""
    devices = abi.devices()
    return [
        Backend(name, tuple(str(device) for device in devices if _runs_on(name, device)))
        for name in abi.backend_names()
    ]


def _read_launch(launch: abi.Launch) -> Launch:
    _, *numbers = (getattr(launch, field.name) for field in dataclasses.fields(Launch))
    return Launch(launch.name.decode(), *numbers)


def explain(q: Any, k: Any, v: Any, **options: Any) -> Explanation:
    """What `attention(q, k, v, **options)` would launch, and why other backends would not run.

    For `attention_varlen` or `attention_paged`, give their other arguments by keyword.
    """
    framework = framework_of("q", q)
    layout: Given = {}
    for side in ("_q", "_k"):
        starts, longest = (options.pop(name + side, None) for name in ("cu_seqlens", "max_seqlen"))
        if starts is not None or longest is not None:
            layout |= read_packing(framework, q, side, starts, longest)
    q_axes, kv_axes = (PACKED if f"cu_seqlens_{side}" in layout else DENSE for side in "qk")
    if (page_table := options.pop("page_table", None)) is not None:
        layout["page_table"], kv_axes = integers(framework, q, "page_table", page_table), PAGED
    expect_operands(framework, q, k, v, q_axes, kv_axes)
    flag("return_lse", options.pop("return_lse", False))
    if options.get("seed") is None:
        options["seed"] = 0  # Explaining must not advance the random generator.
    _, q, k, v, out, given = read_call(framework, q, k, v, layout, options)
    arrays = {"q": q, "k": k, "v": v} | ({} if out is None else {"out": out})
    arrays |= {name: x for name, x in given.items() if name in TENSOR_OFFSETS}

    asked = given.get("backend", "auto")
    chosen = None
    reasons = {}
    for name in dict.fromkeys(abi.backend_names() + [asked] * (asked != "auto")):
        prepared = prepare_forward(framework, arrays, given | {"backend": name}, False, ROWS_FIRST)
        try:
            found = plan(framework, prepared)
        except abi.Unsupported as error:
            reasons[name] = str(error).removeprefix(f"{name}: ")
            continue
        if asked not in ("auto", name):
            reasons[name] = f"would accept, but {asked} was asked for"
        elif chosen is not None:
            reasons[name] = f"would accept, but {chosen.backend.decode()} is faster"
        else:
            chosen, steps = found, tuple(map(_read_launch, launches(framework, prepared)))
    if chosen is None:
        return Explanation(None, None, 0, reasons)
    return Explanation(
        chosen.backend.decode(), chosen.kernel.decode(), chosen.workspace_bytes, reasons, steps
    )
