"""Checks the AMD machine code in a library, and writes down what it says about speed.

usage: machine_code.py <libtilewise.so> <figures.json>
"""

import json
import re
import sys
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from code_objects import Instruction, Kernel, kernels_in

LDS_BYTES = 64 << 10

# The accesses whose banks the wavefront model enumerates (a pair counts as two), and the shuffle.
ENUMERATED_LDS = re.compile(
    r"ds_((read|load|write|store)_b128|bpermute_b32"
    r"|(write|store)(2|2st64|_2addr|_2addr_stride64)?_b(32|64)|(read|load)(2|_2addr)?_b32)"
)

# The kernels whose main loop streams tiles through LDS. The others are short helpers.
TILED = ("hip_forward", "hip_backward")
ON_MATRIX_CORES = re.compile(r"_matrix_(forward|decode|backward_(dkdv|dq))")


@dataclass(frozen=True)
class Chip:
    matrix: str  # How its matrix instructions begin.
    simds: int  # In a compute unit.
    registers: int  # For each lane of a SIMD, to share among its waves.
    granule: int  # Registers are handed out in multiples of this.


CHIPS = {
    "gfx90a": Chip("v_mfma", simds=4, registers=512, granule=8),
    "gfx942": Chip("v_mfma", simds=4, registers=512, granule=8),
    "gfx950": Chip("v_mfma", simds=4, registers=512, granule=8),
    # As the largest chips of these two families have them.
    "gfx11-generic": Chip("v_wmma", simds=2, registers=1536, granule=24),
    "gfx12-generic": Chip("v_wmma", simds=2, registers=1536, granule=24),
}


def occupancy(kernel: Kernel) -> int:
    """Waves on a SIMD, in whole workgroups, as registers and LDS allow."""
    chip, facts = CHIPS[kernel.architecture], kernel.metadata
    waves_each = facts["max_flat_workgroup_size"] // facts["wavefront_size"] // chip.simds
    allocated = -(-facts["vgpr_count"] // chip.granule) * chip.granule
    by_registers = chip.registers // allocated // waves_each
    return waves_each * min(by_registers, LDS_BYTES // facts["group_segment_fixed_size"])


def shortest_path(code: list[Instruction], start: int, end: int) -> list[int]:
    """From `start`, up to but without `end`."""
    came_from = {start: start}
    queue = deque([start])
    while end not in came_from:
        index = queue.popleft()
        for successor in code[index].successors:
            if successor not in came_from:
                came_from[successor] = index
                queue.append(successor)
    path = [came_from[end]]
    while path[-1] != start:
        path.append(came_from[path[-1]])
    return path[::-1]


def main_loop(kernel: Kernel) -> list[str]:
    """The shortest trip that runs every matrix instruction: a tile with no mask or rescale."""
    matrix = CHIPS[kernel.architecture].matrix
    stops = [index for index, each in enumerate(kernel.code) if each.opcode.startswith(matrix)]
    legs = zip(stops, stops[1:] + stops[:1], strict=True)
    return [kernel.code[i].opcode for leg in legs for i in shortest_path(kernel.code, *leg)]


def loop_faults(kernel: Kernel, loop: list[str]) -> Iterator[str]:
    if not loop:
        yield f"has no {CHIPS[kernel.architecture].matrix}"
    elif (barriers := loop.count("s_barrier") + loop.count("s_barrier_wait")) != 2:
        yield f"has {barriers} barriers in its main loop; expected 2"


def faults(kernel: Kernel) -> Iterator[str]:
    facts = kernel.metadata
    if facts["group_segment_fixed_size"] > LDS_BYTES:
        yield f"takes {facts['group_segment_fixed_size']} bytes of LDS; the limit is {LDS_BYTES}"
    if kernel.name.endswith("_plain"):
        for spill in ("private_segment_fixed_size", "vgpr_spill_count", "sgpr_spill_count"):
            if facts[spill]:
                yield f"spills: {spill} is {facts[spill]}"
    opcodes = sorted({each.opcode for each in kernel.code})
    matrix = CHIPS[kernel.architecture].matrix
    if ON_MATRIX_CORES.search(kernel.name) and not any(x.startswith(matrix) for x in opcodes):
        yield f"has no {matrix}"
    for opcode in opcodes:
        if opcode.startswith("flat_") and facts["group_segment_fixed_size"]:
            yield f"has {opcode}, so the compiler has lost track of an address space"
        # The order of a block mask's patterns may differ, but not what attention makes of them.
        if "atomic" in opcode and kernel.name != "hip_task_build_mask":
            yield f"has {opcode}, so its results may differ from run to run"
        if (
            opcode.startswith("ds_")
            and kernel.name.startswith("hip_")
            and not ENUMERATED_LDS.fullmatch(opcode)
        ):
            yield f"has {opcode}, whose banks the wavefront model does not enumerate"


def figures(kernel: Kernel, loop: list[str]) -> dict[str, str | int]:
    matrix = sum(opcode.startswith(CHIPS[kernel.architecture].matrix) for opcode in loop)
    return {
        "backend": "hip",
        "kernel": kernel.name,
        "architecture": kernel.architecture,
        "registers": kernel.metadata["vgpr_count"],
        "spill_bytes": kernel.metadata["private_segment_fixed_size"],
        "shared_bytes": kernel.metadata["group_segment_fixed_size"],
        "occupancy_waves": occupancy(kernel),
        "main_loop_matrix_instructions": matrix,
        "main_loop_other_instructions": len(loop) - matrix,
    }


def main(library: Path, output: Path) -> int:
    kernels = sorted(kernels_in(library), key=lambda kernel: (kernel.architecture, kernel.name))
    problems = [] if kernels else [f"{library} has no AMD kernels"]
    for name in sorted({kernel.name for kernel in kernels}):
        built = {kernel.architecture for kernel in kernels if kernel.name == name}
        problems += [f"{name} is missing for {chip}" for chip in CHIPS if chip not in built]

    rows = []
    print(f"{'':52}registers   spills      LDS    waves   matrix    other")
    for kernel in kernels:
        found = list(faults(kernel))
        if kernel.name.startswith(TILED):
            loop = main_loop(kernel)
            found += loop_faults(kernel, loop)
            rows.append(figures(kernel, loop))
            numbers = "".join(f"{n:9}" for n in rows[-1].values() if isinstance(n, int))
            print(f"{kernel.architecture:14}{kernel.name:38}{numbers}")
        problems += [f"{kernel.name} for {kernel.architecture} {fault}" for fault in found]
    output.write_text(json.dumps(rows, indent=1) + "\n")
    for problem in problems:
        print(f"FAILED: {problem}", file=sys.stderr)
    return 1 if problems else 0


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    sys.exit(main(Path(sys.argv[1]), Path(sys.argv[2])))
