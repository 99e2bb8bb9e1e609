"""The device that a run is measured on."""

import json
import os
import platform
import re
import subprocess
import sys
from pathlib import Path

from ..files import BadInput
from .build import environment

# Another process asks, so that the recorder holds no context on the device while it is timed.
PROBE = """
import ctypes, json, sys
from tilewise import _abi
usable = [device for device in _abi.devices() if device.type == 0 or sys.argv[1] != "cpu"]
device = min(usable, key=lambda device: (device.type == 0, device.ordinal))
name = _abi.library.tw_context_device_name
name.restype, name.argtypes = ctypes.c_char_p, [ctypes.c_void_p]
print(json.dumps([str(device).split(":")[0], name(_abi.context(device)).decode()]))
"""


def find(build: Path, *, cpu: bool) -> dict[str, str]:
    """The first GPU that the build can use, or else the CPU."""
    command = [sys.executable, "-c", PROBE, "cpu" if cpu else "best"]
    done = subprocess.run(command, env=environment(build), capture_output=True, text=True)
    if done.returncode:
        raise BadInput(f"the library in {build}/python does not load:\n{done.stderr.strip()}")
    kind, name = json.loads(done.stdout.splitlines()[-1])
    if kind == "cpu":
        return _cpu(name)
    return {"kind": kind, "name": name, **(_nvidia(name) if kind == "cuda" else _amd())}


def _cpu(name: str) -> dict[str, str]:
    model = re.search(r"^model name\s*: (.*)$", _read("/proc/cpuinfo"), re.MULTILINE)
    threads = os.environ.get("OMP_NUM_THREADS") or str(len(os.sched_getaffinity(0)))
    # A virtual machine may give every generation one name, such as "AMD EPYC".
    numbers = re.search(
        r"^cpu family\s*: (\d+)\nmodel\s*: (\d+)", _read("/proc/cpuinfo"), re.MULTILINE
    )
    title = model[1].strip() if model else name
    title += f" (family {numbers[1]}, model {numbers[2]})" if numbers else ""
    return {
        "kind": "cpu",
        "name": f"{title}, {threads} thread{'s' * (threads != '1')}",
        "architecture": platform.machine(),
    }


def _nvidia(name: str) -> dict[str, str]:
    query = ("--query-gpu=name,compute_cap,driver_version", "--format=csv,noheader")
    cards = [line.split(", ") for line in _output("nvidia-smi", *query).splitlines()]
    cards = sorted((card for card in cards if len(card) == 3), key=lambda card: card[0] not in name)
    if not cards:
        return {}
    _, capability, driver = cards[0]
    return {"architecture": "sm" + capability.replace(".", ""), "driver": driver}


def _amd() -> dict[str, str]:
    target = re.search(r"gfx[1-9]\w+", _output("rocm_agent_enumerator"))
    return {
        "architecture": target[0] if target else "",
        "driver": _read("/sys/module/amdgpu/version") or f"Linux {platform.release()}",
    }


def _read(path: str) -> str:
    return Path(path).read_text().strip() if Path(path).exists() else ""


def _output(*command: str) -> str:
    try:
        return subprocess.run(command, capture_output=True, text=True).stdout
    except OSError:
        return ""
