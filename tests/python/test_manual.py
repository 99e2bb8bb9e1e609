"""The manual's Python runs, and its C and C++ are excerpts of the examples that ci/package runs."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import tilewise
from tilewise import __main__ as self_check

ROOT = Path(__file__).parents[2]


def blocks(page, languages):
    text = (ROOT / "docs" / page).read_text()
    found = re.findall(rf"^```(?:{languages})\n(.*?)^```", text, re.MULTILINE | re.DOTALL)
    assert found
    return found


def unindented(code):
    return "\n".join(line.strip() for line in code.splitlines())


@pytest.mark.parametrize(
    "page",
    [
        "python.md",
        "masks.md",
        "latent.md",
        "pytorch.md",
        "flash-attn.md",
        pytest.param("transformers.md", marks=pytest.mark.pretrained),
    ],
)
def test_python_samples_run(page):
    names = {}
    for block in blocks(page, "python"):
        exec(block, names)


def test_other_samples_are_excerpts():
    examples = unindented("".join(path.read_text() for path in ROOT.glob("examples/*/main.c*")))
    for block in blocks("interfaces.md", "c|cpp") + blocks("masks.md", "cpp"):
        assert unindented(block) in examples


def test_the_cpp_of_the_readme_compiles():
    (block,) = blocks("../README.md", "cpp")
    command = ["c++", "-std=c++17", "-fsyntax-only", f"-I{ROOT}/src/include", "-xc++", "-"]
    subprocess.run(command, input=block, text=True, check=True)


def test_the_self_check_passes_and_names_every_backend():
    command = [sys.executable, "-m", "tilewise"]
    printed = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert "kokkos  cpu: ok" in printed
    assert all(f"  {backend.name} " in printed for backend in tilewise.backends())


def test_the_self_check_takes_no_arguments():
    command = [sys.executable, "-m", "tilewise", "--quick"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert (result.returncode, result.stdout) == (2, "")


def test_the_package_offers_no_function_by_accident():
    ours = {
        name
        for name, x in vars(tilewise).items()
        if not name.startswith("_") and getattr(x, "__module__", "").startswith("tilewise")
    }
    assert ours - {"sdpa", "patch", "flex_attention"} == set(tilewise.__all__)


def test_the_self_check_can_fail(monkeypatch, capsys):
    monkeypatch.setattr(self_check, "VALUE_ROWS", self_check.VALUE_ROWS[::-1])
    assert self_check.main() == 1
    assert "cpu: FAILED" in capsys.readouterr().out


def test_the_self_check_fails_when_pytorch_sees_a_card_that_the_build_cannot_use(
    monkeypatch, capsys
):
    count = torch.cuda.device_count() + 1
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: count)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda index: "a new card")
    assert self_check.main() == 1
    card = rf"(cuda|hip):{count - 1}"
    report = (
        rf"{card} +FAILED: PyTorch sees a new card, but this build cannot use it: .*{card}, but "
    )
    assert re.search(report, capsys.readouterr().out)
