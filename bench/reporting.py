"""Prints a script's results, and saves them for `python -m dashboard.record --include`."""

import argparse
import json
import statistics
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

Results = Mapping[str, Mapping[str, Any]]
"""For "tilewise" and then each peer, some fields of a result in a run file."""

JSON_HELP = "also write the results here, for python -m dashboard.record --include"


def parser(description: str | None) -> argparse.ArgumentParser:
    result = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    result.add_argument("--json", type=Path, help=JSON_HELP)
    return result


def timed(seconds: Mapping[str, list[float]]) -> Results:
    return {name: {"nanoseconds": [round(x * 1e9) for x in each]} for name, each in seconds.items()}


def save(report: Mapping[str, Any], path: Path) -> None:
    """Replaces the file in one step, so that a crash leaves every finished case in it."""
    partial = path.with_name(path.name + ".partial")
    partial.write_text(json.dumps(report))
    partial.replace(path)


class Report:
    def __init__(self, script: str, method: str, path: Path | None) -> None:
        """`script` is the name of the program in bench/, and becomes that of its suite."""
        self._script, self._method, self._path = script, method, path
        self._cases: list[dict[str, Any]] = []

    def add(self, title: str, results: Results) -> None:
        told = "; ".join(f"{name} {_told(facts)}" for name, facts in results.items())
        print(f"{title}: {told}", flush=True)
        entries = [
            {"harness": "script", "contender": name, "peer": name != "tilewise", **facts}
            for name, facts in results.items()
        ]
        case = {"name": f"{self._script}/{title}", "suite": self._script, "option": title}
        self._cases.append(case | {"results": entries})
        if self._path:
            software = {"PyTorch": str(torch.__version__)}
            report = {"script": self._script, "method": self._method, "software": software}
            save(report | {"cases": self._cases}, self._path)


def _told(facts: Mapping[str, Any]) -> str:
    return ", ".join(
        f"{statistics.median(x) / 1e3:.1f} us" if name == "nanoseconds" else f"{name} {x:.4g}"
        for name, x in facts.items()
    )
