"""Runs the two harnesses. Each adds to its cases as it goes, and a crash costs only one case."""

import json
import math
import re
import signal
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from .. import files, google_benchmark
from .build import environment
from .cases import BENCH, Case

NATIVE_REPETITIONS = 5
MOST_CRASHES_IN_A_ROW = 3


def run_peers(
    run: dict[str, Any],
    cases: list[Case],
    build: Path,
    backend: str | None,
    *,
    sustained: bool,
    rounds: int | None,
) -> None:
    """Tilewise and PyTorch's backends in one process, which starts again after a crash."""
    waiting = {case["name"]: case for case in cases}
    crashes = 0
    while waiting:
        before = len(waiting)
        with tempfile.TemporaryDirectory() as scratch:
            output = Path(scratch, "peers.json")
            command = [sys.executable, str(BENCH / "peers.py"), "--json", str(output)]
            command += ["--backend", backend] if backend else []
            command += ["--sustained"] if sustained else []
            command += ["--rounds", str(rounds)] if rounds else []
            command += [re.escape(name) + "$" for name in waiting]
            try:
                status = subprocess.run(command, env=environment(build)).returncode
            finally:
                if output.exists():
                    _take_peers(run, waiting, json.loads(output.read_text()))
            if not output.exists():
                run["failures"].append(f"bench/peers.py could not start: {_ending(status)}")
                return
        if waiting:
            name = next(iter(waiting))
            del waiting[name]
            run["failures"].append(f"bench/peers.py stopped at {name}: {_ending(status)}")
            crashes = crashes + 1 if len(waiting) == before - 1 else 1
        if waiting and crashes == MOST_CRASHES_IN_A_ROW:
            run["failures"].append(f"bench/peers.py kept stopping: {len(waiting)} cases not tried")
            return


def _take_peers(run: dict[str, Any], waiting: dict[str, Case], report: dict[str, Any]) -> None:
    run["software"].update(report["software"])
    run["method"][report["harness"]] = report["method"]
    for measured in report["results"]:
        results = waiting.pop(measured["name"])["results"]
        for name in (*measured["seconds"], *measured["refusals"], *measured["failures"]):
            backend, kernel = measured["kernels"].get(name, (name, None))
            result = {"harness": report["harness"], "contender": backend}
            if name in report["peers"]:
                result["peer"] = True
            if name in measured["seconds"]:
                result["nanoseconds"] = [round(time * 1e9) for time in measured["seconds"][name]]
                result |= _details(kernel, measured["errors"][name], measured["kv_bytes"].get(name))
            elif name in measured["refusals"]:
                result["refusal"] = _brief(measured["refusals"][name])
            else:
                result["failure"] = _brief(measured["failures"][name])
            results.append(result)


def run_native(run: dict[str, Any], cases: list[Case], build: Path, backend: str | None) -> None:
    """Google Benchmark, on each case's fastest backend. The older suites are for all of them."""
    program = str(build.resolve() / "bench/tilewise_bench")
    try:
        listing = _native(build, program, "--benchmark_list_tests")
    except OSError as error:
        run["failures"].append(f"tilewise_bench could not start: {error.strerror}")
        return
    if listing.returncode:
        run["failures"].append(f"tilewise_bench could not start: {_ending(listing.returncode)}")
        return
    run["method"]["native"] = (
        f"Google Benchmark, through the C++ API. {NATIVE_REPETITIONS} repetitions, each a rest and "
        "then the mean of a burst of calls. On a GPU a call is a graph replay after evicting L2."
    )
    names = [google_benchmark.TIMING_SUFFIX.sub("", line) for line in listing.stdout.split()]
    offered = [name.rpartition("/")[::2] for name in names]
    for index, case in enumerate(cases, 1):
        backends = [b for name, b in offered if name == case["name"] and backend in (None, b)]
        for chosen in backends if case["suite"].startswith("older") else backends[:1]:
            result = _measure_native(build, program, f"{case['name']}/{chosen}")
            case["results"].append({"harness": "native", "contender": chosen, **result})
            outcome = result.get("failure") or _rate(case, result)
            print(f"{index:>3}/{len(cases)} {case['name']:<58}  {chosen} {outcome}", flush=True)


def _rate(case: Case, result: dict[str, Any]) -> str:
    nanoseconds = statistics.median(result["nanoseconds"])
    if "kv_bytes" in result:
        return f"{result['kv_bytes'] / nanoseconds:#.4g}  GB/s"
    return f"{case['flops'] / nanoseconds / 1e3:#.4g}  TFLOP/s"


def _measure_native(build: Path, program: str, name: str) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as scratch:
        output = Path(scratch, "native.json")
        done = _native(
            build,
            program,
            f"--benchmark_filter=^{name}/",
            f"--benchmark_repetitions={NATIVE_REPETITIONS}",
            f"--benchmark_out={output}",
        )
        try:
            benchmark = google_benchmark.benchmarks(files.parse(files.read_text(output)))[0]
        except files.BadInput:
            return {"failure": f"tilewise_bench stopped: {_ending(done.returncode)}"}
    if benchmark.failure:
        return {"failure": _brief(benchmark.failure)}
    return {
        "nanoseconds": [round(time) for time in benchmark.nanoseconds],
        **_details(*map(benchmark.row.get, ("label", "tw_error", "tw_kv_bytes"))),
    }


def _native(build: Path, *command: str) -> subprocess.CompletedProcess[str]:
    done = subprocess.run(command, env=environment(build), capture_output=True, text=True)
    if done.returncode:
        print(done.stderr, file=sys.stderr)
    return done


def _details(kernel: str | None, error: float | None, kv_bytes: float | None) -> dict[str, Any]:
    details: dict[str, Any] = {"kernel": kernel} if kernel else {}
    if error is not None and math.isfinite(error):
        details["error"] = float(f"{error:.3g}")
    if kv_bytes:
        details["kv_bytes"] = round(kv_bytes)
    return details


def _brief(message: str) -> str:
    return message.strip().partition("\n")[0][:160] or "no reason given"


def _ending(status: int) -> str:
    return f"exit status {status}" if status >= 0 else signal.strsignal(-status) or "a signal"
