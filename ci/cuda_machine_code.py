"""Checks the machine code of every CUDA kernel in a build, with no GPU.

Usage: python ci/cuda_machine_code.py <build folder>
"""

import json
import re
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple


class Rule(NamedTuple):
    architecture: str
    instructions: tuple[str, ...]
    has_ptx: bool


RULES = {
    "sm75": Rule("sm_75", ("HMMA.1688", "LDSM"), has_ptx=True),
    "sm80": Rule("sm_80", ("HMMA.16816", "LDSM", "LDGSTS"), has_ptx=True),
    "sm90": Rule("sm_90a", ("HGMMA", "UTMALDG"), has_ptx=False),
}
# For decoding and for the shortest sequences, sm90 uses sm80's instructions.
SM90_MMA = RULES["sm90"]._replace(instructions=RULES["sm80"].instructions)
# How sm90's results leave shared memory: by TMA, and by bulk reduction. The plain backward
# kernel for head size 256 has no shares of dQ to add up.
STORES = {"sm90_forward": "UTMASTG", "sm90_backward(?!.*d256_plain)": "UBLKRED"}


def shared_limit(backend: str, kernel: str) -> int:
    """Every sm80 kernel must fit an A100; those that sm_86 and sm_89 rely on must fit them too."""
    small = any(part in kernel for part in ("99k", "d64", "modified", "decode"))
    return 1024 * {"sm75": 64, "sm80": 99 if small else 163, "sm90": 227}[backend]


def output_of(*command: str | Path) -> str:
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout


def faults_of(build: Path, backend: str, kernel: str, shared_bytes: int) -> list[str]:
    rule = SM90_MMA if re.match("sm90_.*(decode|tiny)", kernel) else RULES[backend]
    (path,) = (build / "backends").rglob(f"{kernel}.cu.o")
    if "_e4m3_" in kernel:
        rule = rule._replace(instructions=("QGMMA", "UTMALDG"))
    code = output_of("cuobjdump", "-sass", "-arch", rule.architecture, path)
    stores = [
        name for pattern, name in STORES.items() if re.match(pattern, kernel) and rule != SM90_MMA
    ]
    faults = [f"has no {name}" for name in (*rule.instructions, *stores) if f" {name}" not in code]
    if kernel.endswith("plain") and re.search(r"\b(LDL|STL)\b", code):
        faults.append("spills")
    if rule.has_ptx and ".ptx" not in output_of("cuobjdump", "-lptx", path):
        faults.append("has no PTX for newer cards")
    if shared_bytes > shared_limit(backend, kernel):
        faults.append(f"needs {shared_bytes} bytes of shared memory")
    return [f"{kernel} {fault}" for fault in faults]


def main() -> None:
    build = Path(sys.argv[1])
    kernels = json.loads(output_of(build / "tests/kernel_table"))
    faults = [f"{name} has no kernel" for name in RULES.keys() - {k["backend"] for k in kernels}]
    for entry in kernels:
        faults += faults_of(build, entry["backend"], entry["kernel"], entry["shared_bytes"])
    if faults:
        raise SystemExit("\n".join(faults))
    print(f"The machine code of {len(kernels)} kernels is as it should be")


if __name__ == "__main__":
    main()
