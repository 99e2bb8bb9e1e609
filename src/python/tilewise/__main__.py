"""Lists the devices and backends, and runs a quick check of each backend on each device.

Exits with 1 if a check fails, or if there is a GPU that this build cannot use.
"""

import argparse
import ctypes
import importlib.util
import math
import struct
from typing import Any

from ._attention import attention
from ._inspect import backends, refusal
from ._native import abi
from ._native.options import OPTIONS

KEYS, HEAD_SIZE = 200, 64
# Key j scores j / 32 against every query and has the value j / 256. Both are exact in fp16.
KEY_ROWS = [[j / 4] + [0.0] * (HEAD_SIZE - 1) for j in range(KEYS)]
VALUE_ROWS = [[j / 256] * HEAD_SIZE for j in range(KEYS)]
QUERY_ROWS = [[1.0] * HEAD_SIZE] * KEYS


def _expected(row: int) -> float:
    weights = [math.exp(j / 32) for j in range(row + 1)]
    return sum(w * j / 256 for j, w in enumerate(weights)) / sum(weights)


def _on_the_cpu(backend: str) -> list[float]:
    """Calls the C API directly, since NumPy may not be installed."""
    layout = struct.Struct(f"{KEYS * HEAD_SIZE}e")
    buffers = [
        ctypes.create_string_buffer(layout.pack(*(x for row in rows for x in row)))
        for rows in (QUERY_ROWS, KEY_ROWS, VALUE_ROWS, QUERY_ROWS)
    ]
    form = abi.CPU, abi.DTYPES["float16"], 4, (1, KEYS, 1, HEAD_SIZE), (0, HEAD_SIZE, 0, 1)
    tensors = (abi.Tensor(ctypes.addressof(buffer), *form) for buffer in buffers)
    args = abi.Args(
        ctypes.sizeof(abi.Args), *tensors, backend=backend.encode(), flags=OPTIONS["causal"].flag
    )
    context = abi.context(abi.CPU)
    workspace = ctypes.create_string_buffer(abi.plan(context, args).workspace_bytes)
    abi.check(abi.library.tw_attention_forward(context, args, workspace, len(workspace), None))
    return list(layout.unpack_from(buffers[3]))


def _gpus_of_pytorch() -> dict[abi.Device, str]:
    """Each with its name."""
    if importlib.util.find_spec("torch") is None:
        return {}
    import torch

    kind = abi.DeviceType.HIP if torch.version.hip else abi.DeviceType.CUDA
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    return {abi.Device(kind, i): torch.cuda.get_device_name(i) for i in range(count)}


def _on_a_gpu(backend: str, device: str) -> list[float] | None:
    if device not in map(str, _gpus_of_pytorch()):
        return None
    import torch

    rows = [QUERY_ROWS, KEY_ROWS, VALUE_ROWS]
    tensors = torch.tensor(rows, dtype=torch.float16, device=device.replace("hip", "cuda"))
    out: Any = attention(*tensors[:, None, :, None], causal=True, backend=backend)
    return list(out.flatten().tolist())


def _check(backend: str, device: str) -> str:
    try:
        found = _on_the_cpu(backend) if device == "cpu" else _on_a_gpu(backend, device)
    except (RuntimeError, ValueError) as error:
        return f"FAILED: {error}"
    if found is None:
        return "not checked: needs a PyTorch that can use this device"
    expected = [_expected(row) for row in range(KEYS)]
    wrong = sum(not abs(x - expected[i // HEAD_SIZE]) < 1e-3 for i, x in enumerate(found))
    return f"FAILED: {wrong} of {len(found)} values are wrong" if wrong else "ok"


def _why_unusable(device: abi.Device) -> str | None:
    try:
        return refusal(device, "float16")
    except RuntimeError as error:  # From the driver.
        return str(error)


def _report_devices() -> bool:
    """Returns whether there is a GPU that no backend can use."""
    names = _gpus_of_pytorch()
    found = dict.fromkeys([*abi.devices(), *names])
    failed = False
    for device in found:
        if device == abi.CPU or (reason := _why_unusable(device)) is None:
            name = abi.library.tw_context_device_name(abi.context(device)).decode()
            print(f"  {device!s:8}{name}")
            continue
        failed = True
        seen = f"PyTorch sees {names[device]}, but " if device in names else ""
        print(f"  {device!s:8}FAILED: {seen}this build cannot use it: {reason}")
    if list(found) == [abi.CPU]:
        for kind in (abi.DeviceType.CUDA, abi.DeviceType.HIP):
            print(f"  {kind.name.lower():8}none: {_why_unusable(abi.Device(kind))}")
    return failed


def main() -> int:
    print(f"Tilewise {abi.version()}\n\nDevices")
    failed = _report_devices()
    print("\nBackends, fastest first")
    for backend in backends():
        if not backend.available:
            print(f"  {backend.name:8}no device here")
        for where in backend.devices:
            verdict = _check(backend.name, where)
            failed |= verdict.startswith("FAILED")
            print(f"  {backend.name:8}{where}: {verdict}")
    return int(failed)


if __name__ == "__main__":
    argparse.ArgumentParser("python -m tilewise", description=__doc__).parse_args()
    raise SystemExit(main())
