"""Copies what the recorder needs from a build, for a machine with no toolchain or git history.

python -m dashboard.pack build/full build/packed
"""

import argparse
import json
import re
import shutil
import subprocess
from pathlib import Path

from .files import BadInput
from .recorder.build import DESCRIPTION, describe

PROGRAM = "bench/tilewise_bench"
LIBRARY = "python/tilewise/libtilewise.so"

# These belong to the other machine's system or driver.
SYSTEM_LIBRARY = re.compile(r"lib(c|m|dl|rt|pthread|stdc\+\+|gcc_s|gomp|cuda)\.so")


def pack(build: Path, folder: Path) -> None:
    description = describe(build)
    if not (build / LIBRARY).exists():
        raise BadInput(f"{build / LIBRARY} is missing: build it first")
    if folder.exists() and any(folder.iterdir()) and not (folder / DESCRIPTION).exists():
        raise BadInput(f"{folder} holds other files: name a new folder")
    for name in ("lib", "bench"):
        (folder / name).mkdir(parents=True, exist_ok=True)
    (folder / DESCRIPTION).write_text(json.dumps(description, indent=2) + "\n")
    skipped = shutil.ignore_patterns("__pycache__")
    shutil.copytree(build / "python", folder / "python", ignore=skipped, dirs_exist_ok=True)
    (folder / PROGRAM).unlink(missing_ok=True)
    if (build / PROGRAM).exists():
        shutil.copy(build / PROGRAM, folder / PROGRAM)
    for binary in (PROGRAM, LIBRARY):
        linked = subprocess.run(["ldd", build / binary], capture_output=True, text=True).stdout
        for name, path in re.findall(r"(\S+) => (/.*) \(0x", linked):
            if not SYSTEM_LIBRARY.match(name):
                shutil.copy(path, folder / "lib" / Path(name).name)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("build", type=Path, help="a finished CMake build")
    parser.add_argument("folder", type=Path, help="where the copy goes")
    arguments = parser.parse_args()
    try:
        pack(arguments.build, arguments.folder)
    except BadInput as error:
        parser.error(str(error))
    print(f"On the other machine: python -m dashboard.record --build {arguments.folder}")


if __name__ == "__main__":
    main()
