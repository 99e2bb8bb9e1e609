"""The recorder and the build figures, on the CPU build that ci/test makes."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from dashboard import figures, load, pack
from dashboard.cuda_objects import Kernel

BUILD = Path(__file__).resolve().parents[2] / "build/full"
FULL, CAUSAL = (f"cpu/fp32/b1_s512_h8_d64/{mask}" for mask in ("full", "causal"))

# Appended to the packed Python package: it dies without a mask, and is wrong with one.
BROKEN = """
def attention(q, k, v, causal, **options):
    if not causal:
        import os
        os._exit(7)
    return v
"""


@pytest.fixture
def packed(tmp_path):
    pack.pack(BUILD, tmp_path / "packed")
    return tmp_path / "packed"


@pytest.fixture
def record(tmp_path, packed, command, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    output = tmp_path / "run.json"

    def record(*arguments):
        done = command("record", "--build", packed, "--output", output, *arguments)
        return done, load.load(output) if output.exists() else None

    return record


def test_a_run_holds_both_harnesses_and_its_origin(record, tmp_path):
    done, run = record("--suites", CAUSAL)
    assert done.returncode == 0, done.stderr
    assert f"1/1 {CAUSAL}" in done.stdout
    head = subprocess.check_output(["git", "-C", BUILD, "rev-parse", "HEAD"], text=True)
    assert (run.commit.sha, run.device.kind) == (head.strip(), "cpu")
    assert run.compiler.startswith(("g++ ", "clang "))
    (case,) = run.cases
    assert [(r.harness, r.contender, r.peer, len(r.nanoseconds)) for r in case.results] == [
        ("peers", "kokkos", False, 20),
        ("peers", "flash", True, 20),
        ("peers", "unfused", True, 20),
        ("native", "kokkos", False, 5),
    ]
    assert all(0 < result.error < 1e-5 for result in case.results)
    assert (case.flops, case.bytes) == (4 * 8 * 512 * 512 * 64 / 2, 4 * 8 * 512 * 64 * 4)
    assert str(tmp_path) not in (tmp_path / "run.json").read_text()


def test_the_backward_pass_is_recorded_as_one(record):
    done, run = record("--suites", CAUSAL.replace("cpu", "cpu_backward"))
    assert done.returncode == 0, done.stderr
    (case,) = run.cases
    assert (case.pass_, case.flops) == ("backward", 10 * 8 * 512 * 512 * 64 / 2)
    assert [r.contender for r in case.results] == ["kokkos", "flash", "unfused", "kokkos"]
    assert all(result.nanoseconds and 0 < result.error < 1e-4 for result in case.results)


def test_a_crash_and_a_wrong_result_lose_nothing_else(record, packed):
    with (packed / "python/tilewise/__init__.py").open("a") as package:
        package.write(BROKEN)
    done, run = record("--suites", FULL, CAUSAL)
    assert done.returncode == 1
    assert run.failures == [f"bench/peers.py stopped at {FULL}: exit status 7"]
    full, causal = ({(r.harness, r.contender): r for r in case.results} for case in run.cases)
    assert "wrong" in causal["peers", "kokkos"].failure
    assert not causal["peers", "kokkos"].nanoseconds
    assert causal["peers", "flash"].nanoseconds
    assert full["native", "kokkos"].nanoseconds


def test_a_run_that_is_cut_off_keeps_its_finished_cases(packed, tmp_path):
    output = tmp_path / "run.json"
    words = [sys.executable, "-m", "dashboard.record", "--build", packed, "--output", output]
    words += ["--suites", "cpu", "--harness", "sustained", "--rounds", "1"]
    with subprocess.Popen(words, cwd=BUILD.parents[1], stdout=subprocess.PIPE, text=True) as done:
        next(line for line in done.stdout if line.startswith("  2/"))
        done.terminate()
    run = load.load(output)
    assert (done.returncode, run.failures) == (1, ["the run was interrupted"])
    assert {(r.harness, len(r.nanoseconds)) for r in run.cases[0].results} == {("sustained", 5)}


def test_a_ladder_can_be_recorded_alone(record, write):
    ladder = write("ladder.json", '{"rungs": [{"name": "fa2", "seconds": 1, "error": NaN}]}')
    _, run = record("--suites", "--ladder", ladder)
    assert (run.cases, run.ladder.rungs[0].seconds, run.ladder.rungs[0].error) == ([], 1, None)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--suites", "backwards"], "there is no suite or case backwards"),
        (["--ladder", "absent.json"], "absent.json: it cannot be read"),
        (["--build", "absent"], "neither a CMake build folder"),
        (["--suites", FULL, "--harness", "native", "--backend", "absent"], "No Tilewise backend"),
    ],
)
def test_a_bad_request_is_explained_and_writes_nothing(record, arguments, cause):
    done, run = record(*arguments)
    assert done.returncode != 0
    assert cause in done.stderr
    assert run is None


def test_resource_usage_is_read_for_each_architecture():
    report = (
        "Fatbin elf code:\narch = sm_80\n Function a:\n  REG:40 STACK:0 SHARED:0\n"
        " Function b:\n  REG:255 STACK:24 SHARED:0\n"
        "Fatbin elf code:\narch = sm_90a\n Function b:\n  REG:168 STACK:0 SHARED:1024\n"
        "Fatbin ptx code:\narch = sm_80\n"
    )
    assert figures.resource_usage(report) == {
        "sm_80": {"a": (40, 0), "b": (255, 24)},
        "sm_90a": {"b": (168, 0)},
    }


def test_a_kernel_owns_only_the_functions_of_its_own_policy():
    kernel = Kernel("sm90_decode_bf16_d128", Path(), None)
    assert kernel.owns("_ZN2tw4cuda13decode_kernelIL_ZNS0_12decode_tiles4d128EEEEv")
    assert not kernel.owns("_ZN2tw4cuda13decode_kernelIL_ZNS0_12decode_tiles8d128_fp8EEEEv")


def test_a_source_of_the_common_algorithm_is_timed():
    sources = (BUILD.parents[1] / "backends/kokkos").rglob("*.cpp")
    assert sum(bool(figures.TIMED_SOURCES.search(str(path))) for path in sources) == 1


def test_build_time_counts_the_latest_job_of_each_library_object():
    jobs = [(0, 9000, "backends/a.o"), (0, 2000, "backends/a.o"), (0, 5000, "tests/b.o")]
    jobs.append((500, 1000, "CMakeFiles/tilewise.dir/c.o"))
    log = "# ninja log v5\n" + "".join(f"{a}\t{b}\t0\t{name}\tff\n" for a, b, name in jobs)
    assert figures.job_seconds(log) == 2.5


@pytest.mark.skipif(not any(BUILD.glob("kernels/*.cu")), reason="this build has no CUDA kernels")
def test_every_cuda_kernel_of_the_build_has_its_figures():
    kernels = figures.cuda_kernels(BUILD)
    assert kernels
    assert all(0 < kernel["registers"] <= 255 and kernel["shared_bytes"] for kernel in kernels)


def test_a_script_of_the_benchmarks_can_be_recorded(record, write):
    results = [{"harness": "script", "contender": "tilewise", "error": 0.5, "extra_bytes": 0}]
    case = {"name": "errors/out", "suite": "errors", "results": results}
    report = {"script": "errors", "software": {}, "method": "By eye.", "cases": [case]}
    _, run = record("--suites", "--include", write("errors.json", report))
    assert (run.method, run.cases[0].results[0].extra_bytes) == ({"errors": "By eye."}, 0)


def test_sweeps_can_be_recorded_alone(record, write):
    def sweep(kind):
        results = [{"harness": "sweep", "contender": "sm90", "peer": False, "nanoseconds": [5]}]
        case = {"name": f"sweep/{kind}/1/0", "suite": f"sweep_{kind}", "results": results}
        return write(f"{kind}.json", json.dumps({"software": {}, "method": "", "cases": [case]}))

    _, run = record("--suites", "--sweep", sweep("edges"), sweep("ramp"))
    assert [case.suite for case in run.cases] == ["sweep_edges", "sweep_ramp"]
