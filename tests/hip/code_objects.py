"""Reads the AMD kernels out of a shared library, with LLVM's tools."""

import re
import struct
import subprocess
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

BUNDLE_MAGIC = b"__CLANG_OFFLOAD_BUNDLE__"
ELEMENTS = {"4Half": "f16", "8BFloat16": "bf16"}
TARGETS = ("dq", "dkdv", "dk", "dv")  # In the order of Target, in backends/hip/backward.cuh.
STAGES = ("preprocess", "dkdv", "sum", "dq", "bias", "sinks")  # Likewise, of BackwardStage.


@dataclass(frozen=True)
class Instruction:
    opcode: str
    successors: tuple[int, ...]  # Indices of the instructions that may follow.


@dataclass(frozen=True)
class Kernel:
    name: str
    architecture: str
    metadata: dict[str, int]
    code: list[Instruction]


def kernels_in(library: Path) -> Iterator[Kernel]:
    for architecture, image in code_objects(library.read_bytes()):
        with tempfile.NamedTemporaryFile() as file:
            file.write(image)
            file.flush()
            notes = _llvm("readelf", "--notes", file.name)
            _, *parts = re.split(
                r"^\w+ <(\w+)>:$", _llvm("objdump", "-d", file.name), flags=re.MULTILINE
            )
            listings = dict(zip(parts[::2], parts[1::2], strict=True))
            for entry in re.split(r"^  - ", notes, flags=re.MULTILINE):
                if symbol := re.search(r"\.symbol: +(\w+)\.kd", entry):
                    listing = listings[symbol[1]]
                    facts = {key: int(n) for key, n in re.findall(r"\.(\w+): +(\d+)\n", entry)}
                    yield Kernel(_name(symbol[1]), architecture, facts, _instructions(listing))


def code_objects(library: bytes) -> Iterator[tuple[str, bytes]]:
    """A bundle is its magic, a count, and then (offset, size, length, target) for each entry."""
    for bundle in re.finditer(BUNDLE_MAGIC, library):
        (entries,) = struct.unpack_from("<Q", library, bundle.end())
        at = bundle.end() + 8
        for _ in range(entries):
            offset, size, length = struct.unpack_from("<QQQ", library, at)
            at += 24 + length
            if target := re.search(rb"gfx[\w-]+", library[at - length : at]):
                start = bundle.start() + offset
                yield target[0].decode(), library[start : start + size]


def _name(symbol: str) -> str:
    """As in cmake/Kernels.cmake; the kernels of one backward entry also name their gradients."""
    found = re.search(r"\d([a-z_]+)_kernel", symbol)
    if not found:
        raise ValueError(f"{symbol} is not named as one of Tilewise's kernels")
    if unit := re.search(r"(kokkos_\w+?)_tag\w*?\d([A-Z][a-z]+)Work", symbol):
        stages = re.findall(r"BackwardStageE(\d)", symbol)
        return "_".join([unit[1], unit[2].lower(), *(STAGES[int(stage)] for stage in stages)])
    parts = ["hip", found[1]]
    parts += ["build_mask"] * ("MaskBuild" in symbol)
    parts += [TARGETS[int(target)] for target in re.findall(r"6TargetE(\d)", symbol)]
    parts += [name for element, name in ELEMENTS.items() if element in symbol]
    return "_".join(parts + re.findall(r"d\d+_[a-z_]+", symbol))


def _instructions(listing: str) -> list[Instruction]:
    # A line is "opcode operands // address: encoding", and a branch adds "<symbol+offset>".
    lines = re.findall(r"^\t(\w+).*// ([0-9A-F]+):[^<\n]*(?:<\w+\+(\w+)>)?$", listing, re.MULTILINE)
    start = int(lines[0][1], 16)
    index_at = {int(address, 16) - start: index for index, (_, address, _) in enumerate(lines)}
    code = []
    for index, (opcode, _, target) in enumerate(lines):
        onward = () if opcode in ("s_branch", "s_endpgm") else (index + 1,)
        code.append(Instruction(opcode, (*onward, index_at[int(target, 16)]) if target else onward))
    return code


def _llvm(tool: str, *arguments: str) -> str:
    return subprocess.check_output([f"llvm-{tool}-22", *arguments], text=True)
