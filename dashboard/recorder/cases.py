"""Chooses cases from bench/suites.csv, and gives them the form that they have in a run file."""

import dataclasses
import runpy
from pathlib import Path
from typing import Any

from ..files import BadInput

BENCH = Path(__file__).resolve().parents[2] / "bench"

Case = dict[str, Any]


def load() -> list[Case]:
    return [_entry(case) for case in runpy.run_path(str(BENCH / "suites.py"))["load"]()]


def is_for_cpu(name: str) -> bool:
    """Of a suite or a case."""
    return name.startswith("cpu")


def choose(names: list[str] | None, *, on_gpu: bool, quick: bool) -> list[Case]:
    """The cases of the named suites, or with those names. By default, all for this device."""
    cases = load()
    suites = dict.fromkeys(case["suite"] for case in cases)
    for name in names or ():
        if name not in suites and all(name != case["name"] for case in cases):
            raise BadInput(f"there is no suite or case {name}; the suites are {', '.join(suites)}")
    if names:
        cases = [case for case in cases if case["suite"] in names or case["name"] in names]
    else:
        cases = [case for case in cases if is_for_cpu(case["suite"]) != on_gpu]
    for case in cases:
        if is_for_cpu(case["suite"]) and on_gpu:
            raise BadInput("a run has one device, so record the cpu suites by themselves")
        if not is_for_cpu(case["suite"]) and not on_gpu:
            raise BadInput(f"the {case['suite']} suite needs a GPU, and this build finds none")
    if not quick:
        return cases
    return [
        case
        for case in cases
        if case["keys"] == min(other["keys"] for other in cases if other["suite"] == case["suite"])
    ]


def _entry(case: Any) -> Case:
    return {
        "name": case.name,
        "pass": "backward" if case.backward else "decode" if case.decodes else "forward",
        **dataclasses.asdict(case),
        "flops": round(case.flops),
        "bytes": case.bytes,
        "results": [],
    }
