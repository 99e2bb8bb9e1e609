"""Hardware counters from Nsight Compute."""

import csv
import re
import subprocess
import sys
from pathlib import Path
from typing import Any

TIME = "gpu__time_duration.sum"
DRAM = ("dram__bytes_read.sum", "dram__bytes_write.sum")
OCCUPANCY = "sm__warps_active.avg.pct_of_peak_sustained_active"
TENSOR_PIPE = "sm__pipe_tensor_cycles_active.avg.pct_of_peak_sustained_elapsed"
EXCESSIVE = "derived__memory_l1_wavefronts_shared_excessive"
STALL = re.compile(r"smsp__average_warps_issue_stalled_(\w+)_per_issue_active\.ratio")
LEADING_STALLS = 4

Kernel = dict[str, str]


def collect(report: Path) -> None:
    """Profiles each rung once, into a CSV file with a row for each kernel."""
    command = ["ncu", "--csv", "--page=raw", "--print-units=base", f"--log-file={report}"]
    command += ["--profile-from-start=off", "--clock-control=none"]
    command += ["--section=SourceCounters", "--section=WarpStateStats"]
    command += ["--metrics=" + ",".join((TIME, *DRAM, OCCUPANCY, TENSOR_PIPE))]
    command += [sys.executable, str(Path(__file__).with_name("rungs.py"))]
    if subprocess.run(command, check=False).returncode != 0:
        raise SystemExit(f"ncu failed; {report} has its message")


def read(report: Path, names: list[str]) -> dict[str, dict[str, Any]]:
    lines = [line for line in report.read_text().splitlines() if line.startswith('"')]
    _units, *kernels = csv.DictReader(lines)
    unfused = len(kernels) - (len(names) - 1)
    groups = [kernels[:unfused], *([kernel] for kernel in kernels[unfused:])]
    return {name: _combine(group) for name, group in zip(names, groups, strict=True)}


def _combine(kernels: list[Kernel]) -> dict[str, Any]:
    """Counts add up. Rates are averaged over time."""

    def values(metric: str) -> list[float]:
        return [float(kernel[metric].replace(",", "")) for kernel in kernels]

    def mean(metric: str) -> float:
        weighted = sum(t * x for t, x in zip(values(TIME), values(metric), strict=True))
        return round(weighted / sum(values(TIME)), 3)

    stalls = {match[1]: mean(match[0]) for match in map(STALL.fullmatch, kernels[0]) if match}
    del stalls["selected"]  # That is the warp that issues.
    leading = sorted(stalls, key=stalls.__getitem__, reverse=True)[:LEADING_STALLS]
    return {
        "dram_bytes": round(sum(sum(values(metric)) for metric in DRAM)),
        "occupancy_percent": mean(OCCUPANCY),
        "tensor_pipe_percent": mean(TENSOR_PIPE),
        "excessive_shared_wavefronts": round(sum(values(EXCESSIVE))),
        "stalls": {name: stalls[name] for name in (*leading, "mio_throttle")},
    }
