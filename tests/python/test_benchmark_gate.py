"""The benchmarks' accuracy gate passes right results, and fails zeroed and scaled ones."""

import accuracy
import pytest
import torch
from contenders import Problem
from suites import Case

FAULTS = {
    "zeroed": lambda x: x * 0,
    "zeroed from the middle on": lambda x: x * (torch.arange(x.shape[1]) < 200)[:, None, None],
    "scaled up by 1%": lambda x: x * 1.01,
    "scaled down by 1%": lambda x: x * 0.99,
}


@pytest.mark.parametrize(
    ("suite", "dtype", "option"),
    [
        *((suite, x, "") for suite in ("cpu", "cpu_backward") for x in ("bf16", "fp16", "fp32")),
        ("cpu", "bf16", "paged-fp8"),
    ],
)
def test_a_zeroed_or_scaled_result_fails(suite, dtype, option, monkeypatch):
    problem = Problem(
        Case(suite, dtype, 1, 400, 400, 4, 2, 64, 64, True, option), torch.device("cpu")
    )
    for name in ("tilewise", "flash", "unfused"):
        assert problem.error(name) > 0
    results = problem.contender("tilewise")()
    for index in range(len(results)):
        for fault in FAULTS.values():
            spoiled = [fault(x.double()) if i == index else x for i, x in enumerate(results)]
            monkeypatch.setattr(problem, "contender", lambda *_, x=spoiled, **__: lambda: x)
            with pytest.raises(accuracy.WrongResult):
                problem.error("tilewise")


@pytest.mark.parametrize("fault", FAULTS)
def test_the_limits_for_fp8_weights_catch_the_same_faults(fault):
    scores, v = torch.randn(1, 4, 400, 400).double(), torch.randn(1, 4, 400, 64).double()
    weights = (scores - scores.amax(-1, keepdim=True)).exp() * 256
    exact, found = (
        (x @ v / weights.sum(-1, keepdim=True)).transpose(1, 2)
        for x in (weights, weights.to(torch.float8_e4m3fn).double())
    )
    assert accuracy.check(found, exact, torch.float8_e4m3fn) > 0
    with pytest.raises(accuracy.WrongResult):
        accuracy.check(FAULTS[fault](found), exact, torch.float8_e4m3fn)
