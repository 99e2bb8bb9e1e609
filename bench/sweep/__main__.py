"""Times Tilewise on seeded random problems, beside every peer that takes each.

PYTHONPATH=build/full/python:bench python -m sweep serving --fa3 <vLLM's _vllm_fa3_C.abi3.so>
PYTHONPATH=build/full/python:bench python -m sweep training
PYTHONPATH=build/full/python:bench python -m sweep masks
PYTHONPATH=build/full/python:bench python -m sweep latent --flashmla <vLLM's _flashmla_C.abi3.so>
PYTHONPATH=build/full/python:bench python -m sweep models
"""

import argparse
import random
import statistics
import sys
from pathlib import Path
from typing import Any

import reporting
import timing
import torch
from accuracy import WrongResult

import tilewise

from . import end_to_end, latent, masks, report, serving, training
from .common import Contenders

ROUNDS = 2
KINDS: dict[str, Any] = {"serving": serving, "training": training}
FIXED: dict[str, tuple[Any, Any]] = {
    "edges": (serving, serving.EDGES),
    "ramp": (serving, serving.RAMP),
    "options": (training, training.OPTIONS),
    "spreads": (training, training.SPREADS),
    "masks": (masks, masks.PROBLEMS),
    "latent": (latent, latent.PROBLEMS),
    "models": (end_to_end, end_to_end.STEPS),
}


def measure(contenders: Contenders, timer: timing.Timer) -> list[dict[str, Any]]:
    """Each contender's result, in the form that it has in a run file."""
    results: dict[str, dict[str, Any]] = {}
    bursts = {}
    for name, prepare in contenders.items():
        is_peer = name != "tilewise"
        result = results[name] = {"harness": "sweep", "contender": name, "peer": is_peer}
        try:
            call, facts = prepare()
            result |= facts
            bursts[name] = timer.prepare(call)
        except WrongResult as cause:
            result["refusal" if is_peer else "failure"] = f"its result is wrong: {cause}"
        except (RuntimeError, tilewise.Unsupported) as cause:
            result["refusal" if is_peer else "failure"] = str(cause).partition("\n")[0]
    for name, seconds in timer.compare(bursts, ROUNDS).items():
        results[name]["nanoseconds"] = [round(time * 1e9) for time in seconds]
    return list(results.values())


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add(
        "kind",
        choices=[*KINDS, *FIXED],
        help="serving and training are drawn at random, and the others are fixed lists",
    )
    add("--seed", type=int, default=random.randrange(10**6), help="by default, a new one")
    add("--count", type=int, default=300)
    add("--only", type=int, nargs="+", metavar="INDEX", help="repeat these problems of the seed")
    add("--backend", default="auto")
    add("--fa3", type=Path, help="the library of vLLM's FlashAttention-3, the peer for serving")
    add("--flashmla", type=Path, help="the library of vLLM's FlashMLA, the peer for latent")
    add("--json", type=Path, help=reporting.JSON_HELP)
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("PyTorch sees no GPU")
    for library in filter(None, (arguments.fa3, arguments.flashmla)):
        torch.ops.load_library(str(library))  # type: ignore[no-untyped-call]
    kind, fixed = FIXED.get(arguments.kind) or (KINDS[arguments.kind], None)
    seed, device = 0 if fixed else arguments.seed, torch.device("cuda")
    for peer in kind.absent_peers():
        print(f"Absent: {peer}")
    torch.cuda.set_stream(torch.cuda.Stream())  # type: ignore[no-untyped-call]
    print(f"Seed {seed} on {torch.cuda.get_device_name()}")

    cases = []
    for index in arguments.only or range(len(fixed) if fixed else arguments.count):
        problem = fixed[index] if fixed else kind.draw(seed, index)
        timer = timing.Timer(device, clean_l2=kind in (serving, latent), eager=kind is end_to_end)
        results = measure(kind.contenders(problem, device, arguments.backend), timer)
        case = {"name": f"sweep/{arguments.kind}/{seed}/{index}", **problem.case()}
        case |= {"suite": f"sweep_{arguments.kind}"} if fixed else {}
        cases.append(case | {"option": str(problem), "results": results})
        times = (
            f"{x['contender']} {statistics.median(x['nanoseconds']) / 1e3:.1f} us"
            for x in results
            if "nanoseconds" in x
        )
        print(f"{index:>3} {problem}: {', '.join(times)}", flush=True)
        if arguments.json:
            software = {"PyTorch": str(torch.__version__)}
            sweep = {"software": software, "method": timing.method(ROUNDS), "cases": cases}
            reporting.save(sweep, arguments.json)
    print(*report.summary(cases), sep="\n")
    if fixed is serving.RAMP:
        print(report.steepest_step(cases))
    return 1 if report.failures(cases) else 0


if __name__ == "__main__":
    sys.exit(main())
