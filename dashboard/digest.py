"""Turns runs into the data that the page reads.

The index opens with the page. The other parts load when a view asks for them, so that the page
opens as quickly with a thousand runs as with two.
"""

import hashlib
import json
import time
from collections import Counter
from typing import Any

import msgspec

from . import noise
from .baselines import Baselines, recent_changes
from .coverage import coverage
from .history import histories
from .load import Collection
from .schema import Case, Result, Run

Data = dict[str, Any]


def digest(found: Collection) -> tuple[Data, Data]:
    """The index, and the parts by name."""
    parts: Data = {key: _details(run) for key, run in found.runs.items()}
    latest = _latest(found.runs, parts)

    def part(content: Any) -> str:
        """Named by its content, so that no cache serves an old one to a new index."""
        name = hashlib.sha256(json.dumps(content).encode()).hexdigest()[:16]
        parts[name] = content
        return name

    fields = ("device", "backend", "suite", "harness")
    baselines = _main_baselines(found.runs)
    index = {
        "runs": [
            _heading(key, run, found.paths[key].name) | {"baseline": baselines.get(key)}
            for key, run in found.runs.items()
        ],
        "changes": part(recent_changes(found.runs.values())),
        "latest": latest,
        "histories": [
            {**dict(zip(fields, group, strict=True)), "part": part(series)}
            for group, series in histories(found.runs).items()
        ],
        "figures": part(_figures(found.runs)),
        "coverage": coverage(found.runs.values()),
        "refused": [{"file": path.name, "cause": cause} for path, cause in found.refused.items()],
        "smallestChange": noise.SMALLEST_CHANGE,
        "fewestRepetitions": noise.FEWEST_REPETITIONS,
        "shortestLevel": noise.SHORTEST_LEVEL,
    }
    return index, parts


def _main_baselines(runs: dict[str, Run]) -> dict[str, str]:
    """For each run, the earlier one that is the baseline of most of its measurements, if any."""
    keys = {id(run): key for key, run in runs.items()}
    baselines, result = Baselines(), {}
    for key, run in runs.items():
        if found := Counter(map(id, baselines.of(run).values())):
            result[key] = keys[found.most_common(1)[0][0]]
        baselines.add(run)
    return result


def _heading(key: str, run: Run, file: str) -> Data:
    results = [result for case in run.cases for result in case.results]
    return {
        "id": key,
        "file": file,
        "sha": run.commit.sha,
        "subject": run.commit.subject,
        "modified": run.commit.modified,
        "recorded": time.strftime("%Y-%m-%d %H:%M", time.gmtime(run.recorded.timestamp())),
        "device": run.device.name,
        "kind": run.device.kind,
        "driver": run.device.driver,
        "compiler": run.compiler,
        "executable": run.executable,
        "cases": len(run.cases),
        "backends": sorted({r.contender for r in results if r.nanoseconds and not r.peer}),
        "failures": len(run.failures) + sum(bool(result.failure) for result in results),
        "ladder": run.ladder is not None,
        "figures": run.figures is not None,
    }


def _details(run: Run) -> Data:
    details: Data = msgspec.to_builtins(msgspec.structs.replace(run, cases=[]))
    return details | {"cases": [_case(case) for case in run.cases]}


def _case(case: Case) -> Data:
    data: Data = msgspec.to_builtins(msgspec.structs.replace(case, results=[]))
    return data | {"results": [_result(result) for result in case.results]}


def _result(result: Result) -> Data:
    data = {name: value for name, value in msgspec.structs.asdict(result).items() if value}
    data |= {"contender": result.contender, "harness": result.harness, "error": result.error}
    if nanoseconds := data.pop("nanoseconds", None):
        data |= noise.timing(nanoseconds)._asdict()
    return data


def _latest(runs: dict[str, Run], details: Data) -> list[Data]:
    """The newest result of each backend on each case, with the peers from its own process."""
    rows: dict[tuple[str, str, str], Data] = {}
    for key, run in runs.items():
        for case in (case for case in details[key]["cases"] if case["flops"]):
            peers = [r for r in case["results"] if r.get("peer") and "median" in r]
            shape = {name: value for name, value in case.items() if name != "results"}
            for ours in (result for result in case["results"] if not result.get("peer")):
                place = (run.device.name, case["name"], ours["contender"])
                beside = [peer for peer in peers if peer["harness"] == ours["harness"]]
                if "failure" in ours:
                    rows.pop(place, None)  # An older time would hide that it is now wrong.
                elif "median" in ours and (beside or not rows.get(place, {}).get("peers")):
                    rows[place] = {**shape, "run": key, "ours": ours, "peers": beside}
    return list(rows.values())


def _figures(runs: dict[str, Run]) -> Data:
    """The build figures along the commits. Each kernel has [run, registers, spills, shared]."""
    builds, kernels = [], dict[str, list[Any]]()
    for position, run in enumerate(runs.values()):
        if run.figures is None:
            continue
        totals = msgspec.to_builtins(msgspec.structs.replace(run.figures, kernels=[]))
        builds.append({**totals, "run": position})
        for kernel in run.figures.kernels:
            point = [position, kernel.registers, kernel.spill_bytes, kernel.shared_bytes]
            kernels.setdefault(f"{kernel.kernel} {kernel.architecture}", []).append(point)
    return {"builds": builds, "kernels": kernels}
