"""Times Tilewise beside PyTorch's attention backends, in one process.

python bench/peers.py forward            # a suite, with its usual contenders
python bench/peers.py 'forward/.*d128' --contenders tilewise cudnn
"""

import argparse
import dataclasses
import json
import re
import statistics
import warnings
from pathlib import Path

import suites
import torch
from contenders import DTYPES, PEERS, Problem
from timing import Timer

USUAL_CONTENDERS = {
    "forward": ("tilewise", "cudnn", "flash"),
    "models": ("tilewise", "cudnn", "flash"),
    "options": ("tilewise", "cudnn", "flash", "efficient"),
    "short": ("tilewise", *PEERS),
    "older": ("sm80", "sm75", "flash", "efficient"),
    "fp32": ("tilewise", "efficient", "unfused"),
    "cpu": ("tilewise", "flash", "unfused"),
}

# Outputs are averages of unit normal values, so a right one is within a few roundings of fp64's.
MOST_ERROR_IN_EPSILONS = 32


@dataclasses.dataclass
class Result:
    case: suites.Case
    seconds: dict[str, list[float]]
    """Every repetition, for each contender that took the case."""
    errors: dict[str, float]
    refusals: dict[str, str]

    def median(self, name: str) -> float:
        return statistics.median(self.seconds[name])


def measure(case: suites.Case, names: tuple[str, ...]) -> Result:
    device = torch.device("cpu" if case.suite == "cpu" else "cuda")
    problem = Problem(case, device)
    timer = Timer(device)
    bursts, errors, refusals = {}, {}, {}
    for name in names:
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # PyTorch explains each refusal at length.
                errors[name] = problem.error(name)
                call = problem.contender(name)
                call()
        except RuntimeError as refusal:
            errors.pop(name, None)
            refusals[name] = str(refusal)
            continue
        if not errors[name] <= MOST_ERROR_IN_EPSILONS * torch.finfo(DTYPES[case.type]).eps:
            raise SystemExit(f"{name} is wrong on {case.name}: its error is {errors[name]:.3g}")
        bursts[name] = timer.prepare(call)
    return Result(case, timer.compare(bursts), errors, refusals)


def row(result: Result, names: tuple[str, ...]) -> str:
    cells = (
        f"{name} {result.case.flops / result.median(name) / 1e12:#.4g}"
        if name in result.seconds
        else f"{name} -"
        for name in names
    )
    return f"{result.case.name:<46}" + "  ".join(cells)


def summary(results: list[Result]) -> list[str]:
    """Each of our contenders against each peer: the geometric mean and the worst case."""
    names = dict.fromkeys(name for result in results for name in result.seconds)
    lines = []
    for ours in (name for name in names if name not in PEERS):
        for peer in (name for name in names if name in PEERS):
            ratios = {
                result.case.name: result.median(peer) / result.median(ours)
                for result in results
                if {ours, peer} <= result.seconds.keys()
            }
            if ratios:
                worst = min(ratios, key=ratios.__getitem__)
                lines.append(
                    f"{ours} / {peer}: {statistics.geometric_mean(ratios.values()):.3f}x over "
                    f"{len(ratios)} cases; worst {ratios[worst]:.3f}x at {worst}"
                )
    return lines


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("patterns", nargs="+", help="suites, or regular expressions for case names")
    parser.add_argument(
        "--contenders", nargs="+", help=f"tilewise, its backends, {', '.join(PEERS)}"
    )
    parser.add_argument("--json", type=Path, help="also write every repetition to this file")
    arguments = parser.parse_args()

    cases = [
        case for case in suites.load() if any(re.match(p, case.name) for p in arguments.patterns)
    ]
    if not cases:
        parser.error(f"no case matches; the suites are {', '.join(USUAL_CONTENDERS)}")
    on_gpu = any(case.suite != "cpu" for case in cases)
    if on_gpu and not torch.cuda.is_available():
        parser.error("PyTorch sees no GPU, so only the cpu suite can run")
    print(
        f"TFLOP/s with PyTorch {torch.__version__} on",
        torch.cuda.get_device_name() if on_gpu else "the CPU",
    )

    results = []
    for case in cases:
        names = tuple(arguments.contenders or USUAL_CONTENDERS[case.suite])
        results.append(measure(case, names))
        print(row(results[-1], names), flush=True)
    for suite in dict.fromkeys(case.suite for case in cases):
        for line in summary([result for result in results if result.case.suite == suite]):
            print(f"{suite}: {line}")
    if arguments.json:
        arguments.json.write_text(json.dumps([dataclasses.asdict(result) for result in results]))


if __name__ == "__main__":
    main()
