"""How much is known about each backend on each card. Only a run file can raise a row."""

import re
from collections.abc import Iterable
from typing import NamedTuple

from .schema import Device, Run


class Target(NamedTuple):
    backend: str
    cards: str
    kind: str
    architecture: str
    """Empty if any device of the kind will do."""
    without_a_run: str = "only compiled"


TARGETS = (
    Target("sm90", "H100, H200", "cuda", "sm90"),
    Target("sm80", "A100", "cuda", "sm80"),
    Target("sm80", "RTX 30", "cuda", "sm86"),
    Target("sm80", "RTX 40", "cuda", "sm89"),
    Target("sm80", "RTX 50", "cuda", "sm120"),
    Target("sm80", "B200", "cuda", "sm100"),
    Target("sm75", "T4, RTX 20", "cuda", "sm75"),
    Target("hip", "MI200", "hip", "gfx90a", "emulated"),
    Target("hip", "MI300", "hip", "gfx942", "emulated"),
    Target("hip", "MI350", "hip", "gfx950", "emulated"),
    Target("hip", "RX 7900", "hip", "gfx1100", "emulated"),
    Target("hip", "RX 9070", "hip", "gfx1201", "emulated"),
    Target("kokkos", "x86-64 CPUs", "cpu", "x86_64"),
    Target("kokkos", "NVIDIA GPUs", "cuda", ""),
    Target("kokkos", "AMD GPUs", "hip", "", "emulated"),
)


def coverage(runs: Iterable[Run]) -> list[dict[str, str]]:
    ran: dict[str, dict[str, Device]] = {}
    for run in runs:
        names = {r.contender for case in run.cases for r in case.results if r.nanoseconds}
        names |= {rung.name for rung in (run.ladder.rungs if run.ladder else ()) if rung.seconds}
        for name in names:
            ran.setdefault(name, {})[run.device.name] = run.device
    return [_row(target, ran.get(target.backend, {}).values()) for target in TARGETS]


def _row(target: Target, devices: Iterable[Device]) -> dict[str, str]:
    related = [device for device in devices if device.kind == target.kind]
    exact = [device for device in related if target.architecture in ("", device.architecture)]
    newer = [d for d in related if _generation(d.architecture) > _generation(target.architecture)]
    status, evidence = target.without_a_run, exact
    if exact:
        status = "measured"
    elif newer:
        status, evidence = "run on a newer card", newer
    elif related and target.kind == "cuda":
        status, evidence = "run on an older card", related
    return {
        "backend": target.backend,
        "cards": target.cards,
        "architecture": target.architecture,
        "status": status,
        "devices": "; ".join(sorted(device.name for device in evidence)),
    }


def _generation(architecture: str) -> int:
    found = re.fullmatch(r"sm(\d{2,3})", architecture)
    return int(found[1]) if found else 0
