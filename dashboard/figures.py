"""Records a build's registers, spills, shared memory, size and compile time. It needs no GPU."""

import argparse
import json
import re
import resource
import shlex
import shutil
import tempfile
from itertools import groupby, product
from pathlib import Path
from typing import Any

from . import files
from .cuda_objects import cuobjdump, kernels_of
from .files import BadInput
from .programs import output_of
from .record import new_run
from .recorder.build import cache_entry

# One kernel stands for each backend, since compiling them all again would take minutes.
TIMED_SOURCES = re.compile(r"/(\w+_forward_f16\.\w+|kokkos/cpu/forward\.cpp)$")
TIMED_POLICY = "d128_plain"


def resource_usage(report: str) -> dict[str, dict[str, tuple[int, int]]]:
    """Registers and stack bytes, by architecture and function, from cuobjdump -res-usage.

    Spills go to the stack, and these kernels keep nothing else there.
    """
    usage = {}
    for section in report.split("Fatbin ")[1:]:
        architecture = re.search(r"^arch = (\w+)", section, re.MULTILINE)
        functions = re.findall(r"Function (\w+):\s+REG:(\d+) STACK:(\d+)", section)
        if architecture and functions:
            usage[architecture[1]] = {
                symbol: (int(registers), int(stack)) for symbol, registers, stack in functions
            }
    return usage


def code_sizes(unit: Path) -> dict[str, dict[str, int]]:
    """Bytes of machine code, by architecture and function."""
    with tempfile.TemporaryDirectory() as scratch:
        cuobjdump("-xelf", "all", unit, folder=Path(scratch))
        listings = {
            cubin.suffixes[-2][1:]: output_of("readelf", "--symbols", "--wide", cubin)
            for cubin in Path(scratch).iterdir()
        }
    return {
        architecture: {
            symbol: int(size, 0)
            for size, symbol in re.findall(r"(\w+) FUNC .* (\w+)$", listing, re.MULTILINE)
        }
        for architecture, listing in listings.items()
    }


def cuda_kernels(build: Path) -> list[dict[str, Any]]:
    rows = []
    for unit, kernels in groupby(kernels_of(build), key=lambda kernel: kernel.unit):
        usage, sizes = resource_usage(cuobjdump("-res-usage", unit)), code_sizes(unit)
        for kernel, (architecture, functions) in product(kernels, usage.items()):
            symbols = list(filter(kernel.owns, functions))
            rows.append(
                {
                    "backend": kernel.backend,
                    "kernel": kernel.name,
                    "architecture": architecture,
                    "registers": max(functions[symbol][0] for symbol in symbols),
                    "spill_bytes": max(functions[symbol][1] for symbol in symbols),
                    "shared_bytes": kernel.shared_bytes,
                    "code_bytes": sum(sizes[architecture][symbol] for symbol in symbols),
                }
            )
    return rows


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
        if not TIMED_SOURCES.search(entry["file"]):
            continue
        source, command = Path(entry["file"]), shlex.split(entry["command"])
        with tempfile.TemporaryDirectory() as scratch:
            name = f"kokkos/{source.name}"
            if source.parent.name == "kernels":
                source = _timed_kernel_alone(source, Path(scratch))
                name = source.name
            command[command.index("-c") + 1] = str(source)
            command[command.index("-o") + 1] = str(Path(scratch, "timed.o"))
            before = _children_seconds()
            output_of(*command, folder=Path(entry["directory"]))
        seconds[name] = round(_children_seconds() - before, 2)
    return seconds


def _timed_kernel_alone(unit: Path, folder: Path) -> Path:
    """A copy of a generated unit, without its other kernels."""
    copy = folder / f"{unit.stem}_{TIMED_POLICY}{unit.suffix}"
    copy.write_text(re.sub(rf"extern const Kernel (?!{copy.stem} ).*\n", "", unit.read_text()))
    return copy


def _children_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def gather(build: Path, time_compiles: bool) -> dict[str, Any]:
    run = new_run(build, {"kind": "none", "name": "Build figures"})
    library = build / "libtilewise.so"
    if not library.exists():
        raise BadInput(f"{library} is missing: build it first")
    hip = build.parent / "hip/figures.json"
    run["figures"] = {
        "library_bytes": library.stat().st_size,
        "kernels": cuda_kernels(build) + (json.loads(hip.read_text()) if hip.exists() else []),
        "build_seconds": build_seconds(build),
        "compile_seconds": compile_seconds(build) if time_compiles else {},
    }
    return run


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--build", type=Path, required=True, help="a finished CMake build")
    parser.add_argument(
        "--output", type=Path, default=files.RESULTS, help="a folder, or a new .json file"
    )
    parser.add_argument(
        "--quick", action="store_true", help="do not compile sources again to time them"
    )
    arguments = parser.parse_args()
    try:
        run = gather(arguments.build, time_compiles=not arguments.quick)
        print(f"Wrote {files.write_run(run, arguments.output)}")
    except (BadInput, OSError) as error:
        parser.error(str(error))


if __name__ == "__main__":
    main()
