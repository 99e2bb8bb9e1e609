"""A sample of the sweep of Transformers, and the proof that the sweep can fail."""

import pytest
import sweep_transformers
import tiny_models

from tilewise.transformers import _models


@pytest.mark.parametrize(
    "name",
    ["qwen2_5_vl", "gemma3", "gemma4_text", "deepseek_v3", *sweep_transformers.sample(20, seed=0)],
)
def test_an_architecture_never_differs_in_silence(name):
    report = sweep_transformers.sweep(name)
    assert not report.failed, str(report)
    if not report.passed:
        pytest.skip(str(report))


@pytest.mark.exhaustive
def test_at_least_a_hundred_architectures_match_and_none_fails():
    verdicts = {
        name: sweep_transformers.sweep(name).verdict for name in tiny_models.architectures()
    }
    assert [name for name, verdict in verdicts.items() if verdict == "FAILED"] == []
    assert list(verdicts.values()).count("matches") >= 100


@pytest.mark.parametrize(
    ("fault", "check"), [("scale", "plain"), ("window", "generate"), ("padding", "left padding")]
)
def test_the_sweep_finds_a_planted_fault(fault, check, capsys):
    assert sweep_transformers.main(["mistral", "--plant", fault]) == 1
    failures = [x for x in capsys.readouterr().out.splitlines() if x.startswith("    failed")]
    assert any(check in line and "differ by" in line for line in failures)


def test_the_sweep_finds_a_model_that_bypasses_tilewise_in_silence(monkeypatch):
    monkeypatch.setattr(_models, "_check", lambda model: None)
    assert "never calls" in sweep_transformers.sweep("mpnet").failed["everything"]
