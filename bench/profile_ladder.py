"""Times and profiles each rung of the optimisation ladder. It needs Nsight Compute.

PYTHONPATH=build/full/python python bench/profile_ladder.py --json ladder.json
"""

import argparse
import functools
import json
import shutil
import statistics
from collections.abc import Callable
from pathlib import Path
from typing import Any

import accuracy
import torch
from ladder import counters, rungs
from timing import Timer

import tilewise


def median_seconds(calls: dict[str, Callable[[], object]]) -> dict[str, float]:
    timer = Timer(torch.device("cuda"))
    seconds = timer.compare({name: timer.prepare(call) for name, call in calls.items()})
    return {name: statistics.median(values) for name, values in seconds.items()}


def peak_bytes(solve: rungs.Rung, tensors: list[torch.Tensor]) -> int | None:
    """With inputs and output. None if it runs out of memory."""
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    others = torch.cuda.memory_allocated() - sum(x.nbytes for x in tensors)
    try:
        solve(*tensors)
    except torch.OutOfMemoryError:
        return None
    return torch.cuda.max_memory_allocated() - others


def measure_rungs() -> list[dict[str, Any]]:
    tensors = rungs.operands()
    exact = rungs.unfused(*(x[-1:].double() for x in tensors))
    solvers = rungs.available()
    results = []
    for name, solve in solvers.items():
        try:
            error = accuracy.check(solve(*tensors)[-1:], exact, torch.float16)
        except accuracy.WrongResult as cause:
            raise SystemExit(f"{name} is wrong: {cause}") from None
        peak = peak_bytes(solve, tensors)
        results.append(
            {"name": name, "title": rungs.TITLES[name], "error": error, "peak_bytes": peak}
        )
    seconds = median_seconds(
        {name: functools.partial(solve, *tensors) for name, solve in solvers.items()}
    )
    return [
        {**result, "seconds": seconds[name]} for name, result in zip(solvers, results, strict=True)
    ]


def measure_memory() -> list[dict[str, int | None]]:
    rows = []
    for length in (1 << power for power in range(9, 16)):
        tensors = rungs.operands(length)
        ours, theirs = (peak_bytes(solve, tensors) for solve in (tilewise.attention, rungs.unfused))
        rows.append({"length": length, "tilewise_bytes": ours, "unfused_bytes": theirs})
    return rows


def measure_ceilings() -> dict[str, float]:
    """A large matrix product, and a large sum."""
    size = 8192
    a, b = torch.randn(2, size, size, device="cuda", dtype=torch.float16)
    data = torch.randn(1 << 29, device="cuda")
    calls: dict[str, Callable[[], object]] = {"product": lambda: a @ b, "sum": data.sum}
    for call in calls.values():
        call()
    seconds = median_seconds(calls)
    return {
        "flops_per_second": 2 * size**3 / seconds["product"],
        "bytes_per_second": data.nbytes / seconds["sum"],
    }


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "--json", type=Path, required=True, help="ncu's own report goes beside it, as .csv"
    )
    output = parser.parse_args().json
    if not torch.cuda.is_available() or shutil.which("ncu") is None:
        parser.error("this needs an NVIDIA GPU, and ncu on the PATH")

    problem = {"type": "fp16", "batch": rungs.BATCH, "length": rungs.LENGTH, "heads": rungs.HEADS}
    problem |= {"head_size": rungs.HEAD_SIZE, "causal": False}
    measured = measure_rungs()
    ladder = {
        "problem": problem,
        "rungs": measured,
        "ceilings": measure_ceilings(),
        "memory": measure_memory(),
    }
    output.write_text(json.dumps(ladder))  # The times survive even if ncu is refused the counters.
    torch.cuda.empty_cache()

    report = output.with_suffix(".csv")
    counters.collect(report)
    found = counters.read(report, [rung["name"] for rung in measured])
    for rung in measured:
        rung |= found[rung["name"]]
        print(
            f"{rung['name']:<11}{rung['seconds'] * 1e3:7.3f} ms",
            f"{rung['dram_bytes'] / 1e9:6.2f} GB of DRAM",
            f"{rung['excessive_shared_wavefronts']:>11} excessive wavefronts",
            rung["stalls"],
        )
    output.write_text(json.dumps(ladder))


if __name__ == "__main__":
    main()
