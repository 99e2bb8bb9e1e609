"""Checks the machine code of every CUDA kernel in a build, with no GPU.

Usage: PYTHONPATH=. python ci/cuda_machine_code.py <build folder>
"""

import re
import sys
from collections import Counter
from functools import cache
from pathlib import Path
from typing import NamedTuple

from dashboard.cuda_objects import Kernel, cuobjdump, kernels_of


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
SM90_CP_ASYNC = RULES["sm90"]._replace(instructions=("HGMMA", "LDGSTS"))
# How sm90's results leave shared memory: by TMA store, and for dQ by bulk reduction. At head sizes
# over 128 the backward pass computes dQ in a kernel of its own, with no reduction.
STORES = {"sm90_forward": "UTMASTG", "sm90_backward(?!.*_d(192|256|512)_)": "UBLKRED"}
BLACKWELL = ("sm_100", "sm_120")


def shared_limit(kernel: Kernel) -> int:
    """Every sm80 kernel must fit an A100; those that sm_86 and sm_89 rely on must fit them too."""
    small = any(part in kernel.name for part in ("99k", "d64", "modified", "decode"))
    return 1024 * {"sm75": 64, "sm80": 99 if small else 163, "sm90": 227}[kernel.backend]


@cache
def disassemble(unit: Path, architecture: str) -> dict[str, str]:
    """The SASS of each function, by its mangled name."""
    _, *parts = re.split(r"Function : (\w+)", cuobjdump("-sass", "-arch", architecture, unit))
    return dict(zip(parts[::2], parts[1::2], strict=True))


def moves_its_operands(code: str) -> bool:
    """Whether a straight run of MMAs copies more registers than it multiplies. ptxas does that when
    the source reorders the registers of an ldmatrix."""
    for block in re.split(r"\b(?:BRA|BSYNC|EXIT)\b", code):
        moves = len(re.findall(r"(?:IMAD\.MOV\.U32 R\d+, RZ, RZ|MOV R\d+), R\d", block))
        if moves > block.count(" HMMA") >= 16:
            return True
    return False


def faults_of(kernel: Kernel) -> list[str]:
    name = kernel.name
    rule = SM90_MMA if re.match("sm90_.*(decode|tiny)", name) else RULES[kernel.backend]
    if name.startswith(("sm90_serving", "sm90_wide")) or "_light_" in name:
        rule = SM90_CP_ASYNC
    if "_e4m3_" in name:
        rule = rule._replace(instructions=("QGMMA", "UTMALDG"))
    functions = disassemble(kernel.unit, rule.architecture)
    code = "".join(sass for symbol, sass in functions.items() if kernel.owns(symbol))
    if not code:
        return [f"{name} has no function in {kernel.unit.name} whose symbol names its policy"]
    has_tma = "UTMALDG" in rule.instructions
    stores = [op for pattern, op in STORES.items() if re.match(pattern, name) and has_tma]
    faults = [f"has no {op}" for op in (*rule.instructions, *stores) if f" {op}" not in code]
    if name.endswith("plain") and re.search(r"\b(LDL|STL)\b", code):
        faults.append("spills")
    if name.endswith("plain") and moves_its_operands(code):
        faults.append("copies the registers of its MMA operands")
    if rule.has_ptx and ".ptx" not in cuobjdump("-lptx", kernel.unit):
        faults.append("has no PTX for newer cards")
    if kernel.shared_bytes is None:
        faults.append("is missing from the output of tests/kernel_table")
    elif kernel.shared_bytes > shared_limit(kernel):
        faults.append(f"needs {kernel.shared_bytes} bytes of shared memory")
    return [f"{name} {fault}" for fault in faults]


def blackwell_faults(build: Path) -> list[str]:
    """From CUDA 12.8, each unit with code for sm_80, shared kernels included, has Blackwell's."""
    compiler = max(build.glob("CMakeFiles/*/CMakeCUDACompiler.cmake")).read_text()
    if re.search(r'CMAKE_CUDA_COMPILER_VERSION "12\.[5-7]\.', compiler):
        return []
    cubins = Counter(re.findall(r"(sm_\w+)\.cubin", cuobjdump("-lelf", build / "libtilewise.so")))
    return [
        f"{cubins['sm_80']} units have code for sm_80, and {cubins[newer]} for {newer}"
        for newer in BLACKWELL
        if not 0 < cubins["sm_80"] <= cubins[newer]
    ]


def main() -> None:
    build = Path(sys.argv[1])
    kernels = kernels_of(build)
    faults = [f"{name} has no kernel" for name in RULES.keys() - {k.backend for k in kernels}]
    faults += [fault for kernel in kernels for fault in faults_of(kernel)]
    faults += blackwell_faults(build)
    if faults:
        raise SystemExit("\n".join(faults))
    print(f"The machine code of {len(kernels)} kernels passes its checks")


if __name__ == "__main__":
    main()
