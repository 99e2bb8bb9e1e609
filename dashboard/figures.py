"""Records a build's registers, spills, shared memory, size and compile time. It needs no GPU."""

import argparse
import json
import re
import resource
import shlex
import shutil
import subprocess
import sysconfig
import tempfile
from pathlib import Path
from typing import Any

from . import files
from .files import BadInput
from .record import new_run
from .recorder.build import cache_entry

KERNEL_OBJECTS = "backends/**/kernels/*.cu.o"
# One source stands for each backend, since compiling them all again would take minutes.
TIMED_SOURCES = re.compile(r"/(\w+_forward_f16_d128_plain\.\w+|kokkos/host_forward\.cpp)$")


def output_of(*command: str | Path, folder: Path | None = None) -> str:
    try:
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    except OSError as error:
        raise BadInput(f"{command[0]} cannot run: {error.strerror}") from error
    if done.returncode:
        raise BadInput(f"{command[0]} failed: {done.stderr.strip()}")
    return done.stdout


def resource_usage(report: str) -> dict[str, tuple[int, int]]:
    """Registers and stack bytes for each architecture in a report of cuobjdump -res-usage.

    Spills go to the stack, and these kernels keep nothing else there.
    """
    usage = {}
    for section in report.split("Fatbin ")[1:]:
        architecture = re.search(r"^arch = (\w+)", section, re.MULTILINE)
        functions = re.findall(r"REG:(\d+) STACK:(\d+)", section)
        if architecture and functions:
            registers, stack = (max(map(int, column)) for column in zip(*functions, strict=True))
            usage[architecture[1]] = (registers, stack)
    return usage


def cuda_kernels(build: Path) -> list[dict[str, Any]]:
    objects = sorted(build.glob(KERNEL_OBJECTS))
    if not objects:
        return []
    wheel = Path(sysconfig.get_path("purelib"), "nvidia/cu13/bin/cuobjdump")
    cuobjdump = wheel if wheel.exists() else "cuobjdump"
    # The shared memory is dynamic, so only the library knows its size.
    table = build / "tests/kernel_table"
    rows = json.loads(output_of(table)) if table.exists() else []
    shared = {row["kernel"]: row["shared_bytes"] for row in rows}
    current = (build / "build.ninja").read_text()  # Objects of removed kernels stay on disk.
    return [
        {
            "backend": name.partition("_")[0],
            "kernel": name,
            "architecture": architecture,
            "registers": registers,
            "spill_bytes": stack,
            "shared_bytes": shared.get(name),
            "code_bytes": path.stat().st_size,
        }
        for path in objects
        if path.name in current and (name := path.name.partition(".")[0])
        for architecture, (registers, stack) in resource_usage(
            output_of(cuobjdump, "-res-usage", path)
        ).items()
    ]


def job_seconds(ninja_log: str) -> float:
    """The latest compile job of each of the library's objects, added up."""
    jobs = {}
    for line in ninja_log.splitlines()[1:]:
        start, end, _, target, _ = line.split("\t")
        if re.match(r"(backends|CMakeFiles/tilewise\.dir)/.*\.o$", target):
            jobs[target] = int(end) - int(start)
    return sum(jobs.values()) / 1e3


def build_seconds(build: Path) -> float | None:
    """Nothing if ccache has ever had a hit: Ninja's log would then be a time for copying."""
    ccache = shutil.which(cache_entry(build, "TILEWISE_CCACHE"))
    if ccache and re.search(r"_cache_hit\t[1-9]", output_of(ccache, "--print-stats")):
        return None
    log = build / ".ninja_log"
    return job_seconds(log.read_text()) if log.exists() else None


def compile_seconds(build: Path) -> dict[str, float]:
    database = build / "compile_commands.json"  # Its commands have no launcher, so no cache.
    seconds = {}
    for entry in json.loads(database.read_text()) if database.exists() else ():
        if found := TIMED_SOURCES.search(entry["file"]):
            command = shlex.split(entry["command"])
            with tempfile.TemporaryDirectory() as scratch:
                command[command.index("-o") + 1] = str(Path(scratch, "timed.o"))
                before = _children_seconds()
                output_of(*command, folder=Path(entry["directory"]))
            seconds[found[1]] = round(_children_seconds() - before, 2)
    return seconds


def _children_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def gather(build: Path) -> dict[str, Any]:
    run = new_run(build, {"kind": "none", "name": "Build figures"})
    library = build / "libtilewise.so"
    if not library.exists():
        raise BadInput(f"{library} is missing: build it first")
    hip = build.parent / "hip/figures.json"
    run["figures"] = {
        "library_bytes": library.stat().st_size,
        "kernels": cuda_kernels(build) + (json.loads(hip.read_text()) if hip.exists() else []),
        "build_seconds": build_seconds(build),
        "compile_seconds": compile_seconds(build),
    }
    return run


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--build", type=Path, required=True, help="a finished CMake build")
    parser.add_argument(
        "--output", type=Path, default=files.RESULTS, help="a folder, or a new .json file"
    )
    arguments = parser.parse_args()
    try:
        print(f"Wrote {files.write_run(gather(arguments.build), arguments.output)}")
    except (BadInput, OSError) as error:
        parser.error(str(error))


if __name__ == "__main__":
    main()
