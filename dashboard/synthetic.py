"""Invented runs, for the tests and for timing the site. They never go into dashboard/results."""

import datetime
import hashlib
import random
from collections.abc import Sequence
from typing import Any

from .files import SCHEMA_VERSION
from .recorder import cases

START = datetime.datetime(2020, 1, 1, tzinfo=datetime.timezone.utc)
CASES = [case for case in cases.load() if not cases.is_for_cpu(case["suite"])]
TERAFLOPS = {"sm90": 600, "cudnn": 500, "flash": 300}


def run(
    number: int,
    *,
    slowdown: float = 1.0,
    peer_slowdown: float = 1.0,
    noise: float = 0.0,
    suites: Sequence[str] = ("forward", "short"),
) -> dict[str, Any]:
    """The run of the `number`th commit. `noise` is each repetition's relative deviation."""
    generator = random.Random(number)
    date = (START + datetime.timedelta(hours=number)).isoformat()

    def result(name: str, flops: float) -> dict[str, Any]:
        peer = name != "sm90"
        time = flops / TERAFLOPS[name] / 1e3 * (peer_slowdown if peer else slowdown)
        return {
            "harness": "peers",
            "contender": name,
            **({"peer": True} if peer else {"kernel": "sm90_forward_bf16_d128_plain"}),
            "nanoseconds": [round(time * generator.gauss(1, noise)) for _ in range(20)],
            "error": 0.001,
        }

    return {
        "schema_version": SCHEMA_VERSION,
        "recorded": date,
        "commit": {
            "sha": hashlib.sha1(str(number).encode()).hexdigest(),
            "date": date,
            "subject": f"Invented commit {number}",
        },
        "compiler": "nvcc 1",
        "device": {"kind": "cuda", "name": "Invented GPU", "architecture": "sm90", "driver": "1"},
        "cases": [
            case | {"results": [result(name, case["flops"]) for name in TERAFLOPS]}
            for case in CASES
            if case["suite"] in suites
        ],
    }
