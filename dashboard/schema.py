"""Version 1 of the run file.

Run files are never rewritten. So a field may be added here only with a default, and none may
change its meaning. A run's links hold a hash of its fields, which a default of UNSET keeps as it
was. Unknown fields are ignored, and suites, passes and contenders are free text.
"""

import datetime
from typing import Annotated

from msgspec import UNSET, Meta, Struct, UnsetType, field

Moment = Annotated[datetime.datetime, Meta(tz=True)]
Amount = Annotated[float, Meta(ge=0, le=1e30)]
Duration = Annotated[float, Meta(gt=0, le=1e30)]


class Commit(Struct):
    sha: Annotated[str, Meta(pattern=r"^[0-9a-f]{0,64}\Z")]
    """Empty if an imported file does not say."""
    date: Moment
    subject: str = ""
    modified: bool = False


class Device(Struct):
    kind: str
    """cpu, cuda or hip; none for build figures; unknown for an imported file."""
    name: str
    architecture: str = ""
    driver: str = ""


class Result(Struct):
    harness: str
    """peers is bench/peers.py, and sustained is the same under load. sweep is bench/sweep, native
    is Google Benchmark, and script is the program in bench/ that has the suite's name."""
    contender: str
    """A Tilewise backend, or a peer."""
    peer: bool = False
    nanoseconds: list[Duration] = []
    kernel: str = ""
    error: Amount | None = None
    refusal: str = ""
    failure: str = ""
    kv_bytes: Amount = 0
    """For decoding: what this contender reads of the cache."""
    extra_bytes: Amount | UnsetType = UNSET
    """The device memory that a call takes beyond its inputs and output."""


class Case(Struct):
    name: str
    suite: str
    results: list[Result]
    pass_: str = field(name="pass", default="")
    type: str = ""
    batch: int = 0
    queries: int = 0
    keys: int = 0
    heads: int = 0
    kv_heads: int = 0
    head_size: int = 0
    value_size: int = 0
    causal: bool = False
    option: str = ""
    flops: Amount = 0
    bytes: Amount = 0
    """Each input read once, and the output written once."""


class Rung(Struct):
    name: str
    title: str = ""
    seconds: Amount | None = None
    peak_bytes: Amount | None = None
    dram_bytes: Amount | None = None
    occupancy_percent: Amount | None = None
    tensor_pipe_percent: Amount | None = None
    excessive_shared_wavefronts: Amount | None = None
    error: Amount | None = None
    stalls: dict[str, Amount | None] = {}


class Memory(Struct):
    length: int
    tilewise_bytes: Amount | None = None
    unfused_bytes: Amount | None = None


class Ceilings(Struct):
    flops_per_second: Amount | None = None
    bytes_per_second: Amount | None = None


class Problem(Struct):
    type: str = ""
    batch: int = 0
    length: int = 0
    heads: int = 0
    head_size: int = 0
    causal: bool | int = False


class Ladder(Struct):
    rungs: list[Rung]
    problem: Problem = field(default_factory=Problem)
    memory: list[Memory] = []
    ceilings: Ceilings | None = None


class Kernel(Struct):
    backend: str
    kernel: str
    architecture: str
    registers: int
    spill_bytes: int
    shared_bytes: int | None = None
    code_bytes: int | None = None
    occupancy_waves: Amount | None = None
    main_loop_matrix_instructions: int | None = None
    main_loop_other_instructions: int | None = None


class Figures(Struct):
    library_bytes: int
    kernels: list[Kernel] = []
    build_seconds: Amount | None = None
    """The library's compile jobs, added up. Absent if a compiler cache may have served one."""
    compile_seconds: dict[str, Amount] = {}
    """CPU time for one source of each backend, compiled again with no cache."""


class Run(Struct):
    schema_version: int
    recorded: Moment
    commit: Commit
    device: Device
    compiler: str
    build_type: str = ""
    software: dict[str, str] = {}
    method: dict[str, str] = {}
    cases: list[Case] = []
    failures: list[str] = []
    ladder: Ladder | None = None
    figures: Figures | None = None
    executable: str = ""
    """The program that wrote an imported file."""

    @property
    def setting(self) -> tuple[str, ...]:
        """Times belong to one series only while all of this stays the same."""
        return (self.device.name, self.device.driver, self.compiler, self.build_type)
