"""Benchmarks a finished build on this machine's best device, and writes one run file.

It needs only the standard library, and PyTorch for the peers. The exit status is 1 if a
measurement failed; the file is written all the same, with the cause.
"""

import argparse
import datetime
import json
import signal
import sys
from pathlib import Path
from typing import Any

from . import files
from .files import BadInput
from .recorder import build, cases, device, harnesses

# Beside the peers, a GPU's time is not spent twice: Google Benchmark only cross-checks these.
CROSS_CHECKED = {"suite": "forward", "queries": 4096}


def parser() -> argparse.ArgumentParser:
    result = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    add = result.add_argument
    add("--build", type=Path, required=True, help="a build folder, or one from dashboard.pack")
    add("--output", type=Path, default=files.RESULTS, help="a folder, or a new .json file")
    add("--suites", nargs="*", help="suites or case names (default: all that suit the device)")
    add("--quick", action="store_true", help="only the shortest length of each suite")
    add("--backend", help="time this backend in place of the usual ones")
    add(
        "--harness",
        choices=("peers", "sustained", "native"),
        help="only bench/peers.py, rested or under sustained load, or only Google Benchmark",
    )
    add("--rounds", type=int, choices=range(1, 100), metavar="N", help="bursts of each contender")
    add("--ladder", type=Path, help="include this output of python bench/profile_ladder.py")
    add(
        "--include",
        "--sweep",
        type=Path,
        nargs="+",
        default=[],
        help="include these files, which the --json of a sweep or of a script in bench/ wrote",
    )
    return result


def new_run(folder: Path, device_facts: dict[str, str]) -> dict[str, Any]:
    return {
        "schema_version": files.SCHEMA_VERSION,
        "recorded": datetime.datetime.now(datetime.timezone.utc).isoformat(timespec="seconds"),
        **build.describe(folder),
        "device": device_facts,
        "software": {},
        "method": {},
        "cases": [],
        "failures": [],
    }


def read_ladder(path: Path) -> Any:
    """The ladder, with null for each counter that the profiler gave as NaN."""
    try:
        ladder = files.parse(files.read_text(path))
        if not isinstance(ladder, dict) or not isinstance(ladder.get("rungs"), list):
            raise BadInput('it has no list of "rungs"')
    except BadInput as error:
        raise BadInput(f"{path}: {error}") from error
    return json.loads(json.dumps(ladder), parse_constant=lambda _: None)


def read_report(path: Path) -> Any:
    try:
        report = files.parse(files.read_text(path))
        if not isinstance(report, dict) or not {"cases", "method", "software"} <= report.keys():
            raise BadInput('it lacks "cases", "method" or "software"')
    except BadInput as error:
        raise BadInput(f"{path}: {error}") from error
    return report


def prepare(arguments: argparse.Namespace) -> dict[str, Any]:
    """A run with its cases still to be measured. All that can be refused is refused here."""
    output = arguments.output
    if output.is_file():
        raise BadInput(f"{output} exists, and a run file is never overwritten")
    (output.parent if output.suffix == ".json" else output).mkdir(parents=True, exist_ok=True)
    if arguments.suites == [] and not arguments.ladder and not arguments.include:
        raise BadInput("--suites names nothing, and there is no --ladder or --include to record")
    only_cpu = bool(arguments.suites) and all(map(cases.is_for_cpu, arguments.suites))
    run = new_run(arguments.build, {})
    run["device"] = device.find(arguments.build, cpu=only_cpu)
    if arguments.suites != []:
        on_gpu = run["device"]["kind"] != "cpu"
        run["cases"] = cases.choose(arguments.suites, on_gpu=on_gpu, quick=arguments.quick)
    if arguments.ladder:
        run["ladder"] = read_ladder(arguments.ladder)
    return run


def measure(run: dict[str, Any], arguments: argparse.Namespace) -> None:
    if arguments.harness != "native":
        harnesses.run_peers(
            run,
            run["cases"],
            arguments.build,
            arguments.backend,
            sustained=arguments.harness == "sustained",
            rounds=arguments.rounds,
        )
    remaining = [
        case
        for case in run["cases"]
        if run["device"]["kind"] == "cpu"
        or not case["results"]
        or CROSS_CHECKED.items() <= case.items()
    ]
    if arguments.harness in (None, "native") and remaining:
        print("Under Google Benchmark", flush=True)
        harnesses.run_native(run, remaining, arguments.build, arguments.backend)


def include(run: dict[str, Any], report: dict[str, Any]) -> None:
    run["cases"] += report["cases"]
    run["software"] |= report["software"]
    run["method"][report.get("script", "sweep")] = report["method"]


def interrupt_once(*_: object) -> None:
    """`timeout` signals twice, and the second signal must not cut short the saving of the run."""
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    raise KeyboardInterrupt


def main() -> int:
    arguments = parser().parse_args()
    try:
        reports = [read_report(path) for path in arguments.include]
        run = prepare(arguments)
    except (BadInput, OSError) as error:
        parser().error(str(error))
    name, sha = run["device"]["name"], run["commit"]["sha"][:7]
    print(f"Recording {len(run['cases'])} cases of commit {sha} on {name}", flush=True)

    signal.signal(signal.SIGTERM, interrupt_once)
    try:
        measure(run, arguments)
    except KeyboardInterrupt:
        run["failures"].append("the run was interrupted")
    signal.signal(signal.SIGTERM, signal.SIG_IGN)

    for report in reports:
        include(run, report)
    run["cases"] = [case for case in run["cases"] if case["results"]]
    results = [(case["name"], result) for case in run["cases"] for result in case["results"]]
    failures = run["failures"] + [
        f"{name}, {result['contender']}: {result['failure']}"
        for name, result in results
        if "failure" in result
    ]
    for failure in failures:
        print(f"Failed: {failure}", file=sys.stderr)
    measured = any(r.keys() & {"nanoseconds", "error"} and not r.get("peer") for _, r in results)
    if "ladder" not in run and not measured:
        print("No Tilewise backend was timed, so no run file is written", file=sys.stderr)
        return 1
    print(f"Wrote {files.write_run(run, arguments.output)}")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
