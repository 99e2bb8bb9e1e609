"""Finds each CUDA kernel of a build in the object file that it shares with others."""

import json
import re
import sysconfig
from dataclasses import dataclass
from pathlib import Path

from .programs import output_of


@dataclass(frozen=True)
class Kernel:
    name: str  # <backend>_<pass>_<type>_<policy>, as in cmake/Kernels.cmake.
    unit: Path  # The object file of <backend>_<pass>_<type>.
    shared_bytes: int | None

    @property
    def backend(self) -> str:
        return self.name.partition("_")[0]

    def owns(self, symbol: str) -> bool:
        """Whether a function of the unit is this kernel's: its mangled name has the policy's."""
        policy = self.name.split("_", 3)[3]
        return f"{len(policy)}{policy}E" in symbol


def kernels_of(build: Path) -> list[Kernel]:
    # The shared memory is dynamic, so only the library knows its size.
    table = build / "tests/kernel_table"
    rows = json.loads(output_of(table)) if table.exists() else []
    shared = {row["kernel"]: row["shared_bytes"] for row in rows}
    current = (build / "build.ninja").read_text()  # Objects of removed kernels stay on disk.
    return [
        Kernel(name, unit.resolve(), shared.get(name))
        for unit in sorted(build.glob("backends/**/kernels/*.cu.o"))
        if unit.name in current
        for name in re.findall(r"Kernel (\w+) =", (build / "kernels" / unit.stem).read_text())
    ]


def cuobjdump(*arguments: str | Path, folder: Path | None = None) -> str:
    """Prefers the one that ci/requirements.txt installs, since a toolkit may have none."""
    packaged = Path(sysconfig.get_path("purelib"), "nvidia/cu13/bin/cuobjdump")
    return output_of(packaged if packaged.exists() else "cuobjdump", *arguments, folder=folder)
