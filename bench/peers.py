"""Times Tilewise beside PyTorch's attention backends, in one process.

python bench/peers.py forward            # a suite, with its usual contenders
python bench/peers.py 'forward/.*d128' --contenders tilewise cudnn
"""

import argparse
import dataclasses
import re
import statistics
import warnings
from pathlib import Path

import reporting
import suites
import torch
from accuracy import WrongResult
from contenders import OWN_PEERS, PEERS, PYTORCH_PEERS, Problem
from timing import ROUNDS, Timer, method

import tilewise

USUAL_CONTENDERS = {
    "forward": ("tilewise", "fa3", "cudnn", "flash"),
    "models": ("tilewise", "fa3", "cudnn", "flash"),
    "options": ("tilewise", "cudnn", "flash", "efficient"),
    "short": ("tilewise", *PYTORCH_PEERS),
    "older": ("tilewise", "sm80", "sm75", "kokkos", "cudnn", "flash", "efficient"),
    "fp32": ("tilewise", "efficient", "unfused"),
    "wide": ("tilewise", "efficient"),
    "cpu": ("tilewise", "flash", "unfused"),
    "backward": ("tilewise", "fa3", "cudnn", "flash"),
    "deterministic_backward": ("tilewise", "nondeterministic", "cudnn"),
    "older_backward": ("tilewise", "sm80", "sm75", "kokkos", "cudnn", "flash", "efficient"),
    "fp32_backward": ("tilewise", "efficient"),
    "wide_backward": ("tilewise", "efficient"),
    "cpu_backward": ("tilewise", "flash", "unfused"),
    "cpu_off_grid": ("tilewise", "flash"),
    "cpu_off_grid_backward": ("tilewise", "flash"),
    "packed": ("tilewise", "dense"),
    "packed_backward": ("tilewise", "dense"),
    "uneven": ("tilewise", "dense"),
    "uneven_backward": ("tilewise", "dense"),
    "paged": ("tilewise", "dense"),
    "mixed": ("tilewise", "separate"),
    "fp8": ("tilewise", "dense"),
    "decode": ("tilewise", "cudnn", "flash", "efficient"),
    "decode_tokens": ("tilewise", "cudnn", "flash"),
    "decode_paged": ("tilewise", "dense"),
    "decode_fp8": ("tilewise", "dense"),
    "decode_invariant": ("tilewise", "dense"),
    "decode_uneven": ("tilewise", "dense"),
}


@dataclasses.dataclass
class Result:
    case: suites.Case
    seconds: dict[str, list[float]] = dataclasses.field(default_factory=dict)
    """Every repetition, for each contender that took the case."""
    errors: dict[str, float] = dataclasses.field(default_factory=dict)
    kv_bytes: dict[str, int] = dataclasses.field(default_factory=dict)
    """What each contender reads of the cache, if the case decodes."""
    kernels: dict[str, tuple[str | None, str | None]] = dataclasses.field(default_factory=dict)
    """The backend and the kernel behind each of our contenders."""
    refusals: dict[str, str] = dataclasses.field(default_factory=dict)
    failures: dict[str, str] = dataclasses.field(default_factory=dict)

    def median(self, name: str) -> float:
        return statistics.median(self.seconds[name])

    def rate(self, name: str) -> float:
        """GB/s of the cache for decoding, and otherwise TFLOP/s."""
        amount = self.kv_bytes[name] / 1e9 if self.case.decodes else self.case.flops / 1e12
        return amount / self.median(name)


def check(problem: Problem, name: str, result: Result) -> bool:
    """Whether a contender takes the case and gets it right. `result` keeps what was learnt."""
    if name not in PEERS:
        q, k, v, keywords = problem.calls(name)[0]
        plan = tilewise.explain(q, k, v, **keywords, **problem.options, **problem.own_options(name))
        if plan.backend is None:
            result.refusals[name] = plan.reasons.get(name, "no backend takes it")
            return False
        kernel = None if problem.case.backward else plan.kernel  # The plan is the forward pass's.
        if (plan.backend, kernel) in result.kernels.values():
            return False  # "tilewise" has already stood for this backend.
        result.kernels[name] = (plan.backend, kernel)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # PyTorch explains each refusal at length.
            error = problem.error(name)
            problem.contender(name)()
    except RuntimeError as cause:
        (result.refusals if name in PEERS else result.failures)[name] = str(cause)
        return False
    except WrongResult as cause:
        result.failures[name] = f"its result is wrong: {cause}"
        return False
    result.errors[name] = error
    if problem.case.decodes:
        result.kv_bytes[name] = problem.kv_bytes(name)
    return True


def measure(
    case: suites.Case, names: tuple[str, ...], rounds: int, *, sustained: bool = False
) -> Result:
    device = torch.device("cpu" if case.on_cpu else "cuda")
    problem = Problem(case, device)
    timer = Timer(device, clean_l2=case.decodes)
    result = Result(case)
    bursts = {}
    for name in names:
        if name in OWN_PEERS and result.refusals and not result.kernels:
            continue  # No backend takes the case, so this has nothing to stand beside.
        if check(problem, name, result):
            bursts[name] = timer.prepare(problem.contender(name))
    if device.type != "cpu":
        torch.cuda.synchronize()  # A fault that broke the context belongs to this case.
    result.seconds = timer.compare(bursts, rounds, sustained=sustained)
    return result


def contenders_for(case: suites.Case, backend: str | None) -> tuple[str, ...]:
    usual = USUAL_CONTENDERS.get(case.suite, ("tilewise", *PYTORCH_PEERS))
    return (backend, *(name for name in usual if name in PEERS)) if backend else usual


def save(results: list[Result], path: Path, *, on_gpu: bool, rounds: int, sustained: bool) -> None:
    software = {"PyTorch": str(torch.__version__)}
    if on_gpu:
        software["cuDNN"] = str(torch.backends.cudnn.version())  # type: ignore[no-untyped-call]
    measured = [{"name": result.case.name, **dataclasses.asdict(result)} for result in results]
    report = {
        "harness": "sustained" if sustained else "peers",
        "software": software,
        "method": method(rounds, sustained=sustained),
        "peers": PEERS,
        "results": measured,
    }
    reporting.save(report, path)


def row(result: Result, names: tuple[str, ...]) -> str:
    cells = (
        f"{name} {result.rate(name):#.4g}" if name in result.seconds else f"{name} -"
        for name in names
    )
    unit = "GB/s" if result.case.decodes else "TFLOP/s"
    return "  ".join([f"{result.case.name:<58}", *cells, unit])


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
    choice = parser.add_mutually_exclusive_group()
    choice.add_argument(
        "--contenders", nargs="+", help=f"tilewise, its backends, {', '.join(PEERS)}"
    )
    choice.add_argument("--backend", help="time this backend beside the usual peers")
    parser.add_argument(
        "--sustained", action="store_true", help="load the card in place of each rest"
    )
    parser.add_argument("--json", type=Path, help="also write every repetition to this file")
    parser.add_argument("--rounds", type=int, default=ROUNDS, help="bursts of each contender")
    arguments = parser.parse_args()
    if arguments.rounds < 1:
        parser.error(f"--rounds is {arguments.rounds}; expected 1 or more")

    patterns = [p + "/" if p in USUAL_CONTENDERS else p for p in arguments.patterns]
    cases = [case for case in suites.load() if any(re.match(p, case.name) for p in patterns)]
    if not cases:
        parser.error(f"no case matches; the suites are {', '.join(USUAL_CONTENDERS)}")
    on_gpu = any(not case.on_cpu for case in cases)
    if on_gpu and not torch.cuda.is_available():
        parser.error("PyTorch sees no GPU, so only the cpu suites can run")
    if on_gpu:
        torch.cuda.set_stream(torch.cuda.Stream())  # type: ignore[no-untyped-call]
    print(
        f"PyTorch {torch.__version__} on",
        torch.cuda.get_device_name() if on_gpu else "the CPU",
    )

    results: list[Result] = []
    how = {"rounds": arguments.rounds, "sustained": arguments.sustained}
    if arguments.json:
        save(results, arguments.json, on_gpu=on_gpu, **how)
    for index, case in enumerate(cases, 1):
        names = tuple(arguments.contenders or contenders_for(case, arguments.backend))
        results.append(measure(case, names, **how))
        print(f"{index:>3}/{len(cases)} {row(results[-1], names)}", flush=True)
        if arguments.json:
            save(results, arguments.json, on_gpu=on_gpu, **how)
    for suite in dict.fromkeys(case.suite for case in cases):
        for line in summary([result for result in results if result.case.suite == suite]):
            print(f"{suite}: {line}")
    failures = [
        f"{name} failed on {result.case.name}: {cause}"
        for result in results
        for name, cause in result.failures.items()
    ]
    if failures:
        raise SystemExit("\n".join(failures))


if __name__ == "__main__":
    main()
