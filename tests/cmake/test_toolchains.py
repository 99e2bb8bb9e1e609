"""What configuring finds, and what it says of the backends that it leaves out."""

import os
import re
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
CMAKE = shutil.which("cmake")
needs_toolkit = pytest.mark.skipif(
    not Path("/usr/local/cuda/bin/nvcc").exists(), reason="there is no CUDA in /usr/local/cuda"
)


@pytest.fixture(scope="module")
def build(tmp_path_factory):
    """One folder serves every test, so each also checks that no earlier failure was cached."""
    return tmp_path_factory.mktemp("build")


@pytest.fixture
def command(build, monkeypatch):
    for name in ("CUDACXX", "CUDAHOSTCXX", "CUDA_HOME", "CUDA_PATH", "CUDAToolkit_ROOT"):
        monkeypatch.delenv(name, raising=False)
    defaults = ["-DTILEWISE_CUDA=AUTO", "-DTILEWISE_KOKKOS=AUTO", "-DTILEWISE_HIP=OFF"]
    defaults += ["-USKBUILD", "-UCMAKE_CUDA_COMPILER"]
    return [CMAKE, "-S", str(ROOT), "--preset", "release", "-B", str(build), *defaults]


@pytest.fixture
def configure(command):
    def configure(*arguments, succeeds=True):
        done = subprocess.run([*command, *arguments], capture_output=True, text=True)
        assert (done.returncode == 0) == succeeds, done.stderr
        return " ".join(done.stderr.split())  # CMake wraps its errors.

    return configure


@pytest.fixture
def fake_nvcc(tmp_path, monkeypatch, command):
    """Puts first on PATH an nvcc that can only print its version."""

    def install(version):
        nvcc = tmp_path / "nvcc"
        nvcc.write_text(f'#!/bin/sh\necho "release {version}"\n[ "$1" = --version ]\n')
        nvcc.chmod(0o755)
        monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
        return nvcc

    return install


def test_an_old_toolkit_is_named_in_the_output_and_in_the_library(configure, fake_nvcc, build):
    reason = f"{fake_nvcc('12.4')} is CUDA 12.4, older than 12.5"
    said = configure()
    assert f"Tilewise backends: kokkos Left out sm90, sm80, sm75: {reason}" in said
    assert "Left out hip: TILEWISE_HIP is OFF" in said
    generated = (build / "left_out.cpp").read_text()
    assert re.findall(rf'"(\w+)".*{re.escape(reason)}', generated) == ["sm90", "sm80", "sm75"]


def test_an_old_toolkit_is_an_error_if_cuda_is_on(configure, fake_nvcc):
    nvcc = fake_nvcc("11.5")
    said = configure("-DTILEWISE_CUDA=ON", succeeds=False)
    assert f"TILEWISE_CUDA is on, but {nvcc} is CUDA 11.5, older than 12.5" in said


def test_a_toolkit_that_cannot_compile_is_named(configure, fake_nvcc):
    assert f"{fake_nvcc('12.9')} is CUDA 12.9, and cannot compile a test program" in configure()


def test_a_cudacxx_that_does_not_exist_is_named(configure, monkeypatch, tmp_path):
    monkeypatch.setenv("CUDACXX", str(tmp_path / "absent"))
    assert f"{tmp_path}/absent does not run as nvcc" in configure()


def test_a_build_with_no_backend_gives_every_reason(configure):
    said = configure("-DTILEWISE_CUDA=OFF", "-DTILEWISE_KOKKOS=OFF", succeeds=False)
    for toolchain in ("CUDA", "HIP", "KOKKOS"):
        assert f"TILEWISE_{toolchain} is OFF" in said


def test_under_pip_the_terminal_is_told_what_is_left_out(command, fake_nvcc):
    fake_nvcc("12.4")
    # script(1) provides a terminal. The redirection discards the build's output, as pip does.
    silently = shlex.join([*command, "-DSKBUILD=2"]) + " >/dev/null 2>&1"
    shown = subprocess.check_output(
        ["script", "--quiet", "--return", "--command", silently, "/dev/null"],
        stdin=subprocess.DEVNULL,
        text=True,
    )
    assert "is CUDA 12.4, older than 12.5" in shown


@needs_toolkit
def test_a_toolkit_off_path_is_found_despite_a_cached_notfound(configure, monkeypatch):
    without_nvcc = [folder for folder in os.get_exec_path() if not Path(folder, "nvcc").exists()]
    monkeypatch.setenv("PATH", ":".join(without_nvcc))
    said = configure("-DCMAKE_CUDA_COMPILER=NOTFOUND", "-DCMAKE_IGNORE_PATH=/usr/local/bin")
    assert "Tilewise backends: sm90, sm80, sm75, kokkos" in said


@needs_toolkit
def test_precompiled_architectures_reach_the_shared_kernels(configure, build):
    configure("-DTILEWISE_CUDA_PRECOMPILE=89;90", "-DCMAKE_EXPORT_COMPILE_COMMANDS=ON")
    commands = re.findall(r'"command": "(.*nvcc.*)"', (build / "compile_commands.json").read_text())
    for target in ("cuda", "sm80", "sm75"):
        command = next(each for each in commands if f"tilewise_{target}.dir" in each)
        assert command.count("code=sm_89") == command.count("code=sm_90") == 1
