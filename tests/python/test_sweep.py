"""The benchmark sweep's problems, contenders and figures, on small cases."""

import itertools

import pytest
import timing
import torch
from sweep import end_to_end, latent, masks, report, serving, training
from sweep.__main__ import measure
from sweep.end_to_end.steps import Family
from sweep.end_to_end.steps import Step as ModelStep
from sweep.masks.problems import MaskedPass
from sweep.models import Model
from sweep.serving.problems import Step
from sweep.training.problems import Pass

import tilewise

MODEL = Model("small", 4, 2, 64, 64)
STEPS = [
    Step(MODEL, (1, 40, 5), (700, 40, 90), page_size=1),
    Step(MODEL._replace(window=50, softcap=5.0, sinks=True), (9, 9), (300, 9), fp8_cache=True),
]
PASSES = [
    Pass(MODEL, lengths, causal, backward, frozenset(options), window, spread=3.0)
    for lengths, causal, options, window in [
        ((90, 90), True, ("bias", "dropout"), None),
        ((90, 31), False, ("padding", "bias"), None),
        ((90, 31), False, ("key mask",), None),
        ((90, 31), True, ("packed", "alibi"), None),
        ((90,), False, ("window", "softcap"), 20),
    ]
    for backward in (False, True)
]
SMALL = [*((serving, x) for x in STEPS), *((training, x) for x in PASSES)]


@pytest.fixture(autouse=True)
def _no_rest(monkeypatch):
    monkeypatch.setattr(timing, "REST_SECONDS", 0)


def results_of(kind, problem):
    cpu = torch.device("cpu")
    return measure(kind.contenders(problem, cpu, "auto"), timing.Timer(cpu))


@pytest.mark.parametrize("backward", [False, True])
def test_a_masked_pass_passes_the_gate_and_counts_its_visible_pairs(backward):
    problem = MaskedPass("causal", Pass(MODEL, (199,), False, backward), "cpu")
    cpu = torch.device("cpu")
    contenders = {"tilewise": masks.contenders(problem, cpu, "auto")["tilewise"]}
    assert measure(contenders, timing.Timer(cpu))[0]["nanoseconds"]
    assert problem.case()["flops"] == round(problem.dense.operations * 100 / 199)


@pytest.mark.parametrize("kind", [serving, training])
def test_a_problem_follows_from_its_seed_and_index_alone(kind):
    drawn = [kind.draw(seed, index) for seed, index in itertools.product(range(2), range(50))]
    assert len(set(drawn)) == 100
    assert kind.draw(1, 7) == drawn[57]


@pytest.mark.parametrize(("kind", "problem"), SMALL, ids=[str(x) for _, x in SMALL])
def test_every_contender_that_takes_a_problem_passes_the_gate(kind, problem):
    ours, *peers = results_of(kind, problem)
    assert (ours["contender"], ours.get("failure")) == ("kokkos", None)
    assert ours["nanoseconds"]
    assert not [x for x in peers if "wrong" in x.get("refusal", "")]


@pytest.mark.parametrize("form", [{}, {"top_k": 40}, {"kv_heads": 2}])
def test_a_latent_step_passes_the_gate(form):
    ours, _ = results_of(latent, latent.Step(1, 3, 128, 8, **form))
    assert (ours["contender"], ours.get("failure")) == ("kokkos", None)


@pytest.mark.parametrize("factor", [0, 1.01])
@pytest.mark.parametrize(("kind", "problem"), [SMALL[0], *SMALL[2:4]])
def test_a_wrong_result_is_not_timed(kind, problem, factor, monkeypatch):
    name = "attention_paged" if kind is serving else "attention"
    function = getattr(tilewise, name)
    monkeypatch.setattr(tilewise, name, lambda *x, **y: function(*x, **y).float() * factor)
    ours = results_of(kind, problem)[0]
    assert "its result is wrong" in ours["failure"]
    assert "nanoseconds" not in ours


TINY = ("hidden_size", 64), ("intermediate_size", 64), ("num_attention_heads", 2)


@pytest.mark.parametrize(("phase", "form"), [("training", "packed"), ("generation", "padded")])
def test_a_models_step_is_timed_only_if_it_agrees_with_sdpa(phase, form, monkeypatch):
    monkeypatch.setattr(timing, "BURST", 1)
    step = ModelStep(
        Family("tiny", "decoder", "llama", (*TINY, ("initializer_range", 0.2))),
        phase,
        1 + (form == "padded"),
        32,
        form,
    )
    assert [bool(x["nanoseconds"]) for x in results_of(end_to_end, step)] == [True, True]
    for route in ("_layer._compute", "_repeats.run"):
        monkeypatch.setattr(f"tilewise.transformers.{route}", lambda q, *_: q.transpose(1, 2))
    assert "its result is wrong" in results_of(end_to_end, step)[0]["failure"]


def test_the_summary_holds_us_to_the_best_peer_or_else_to_the_cards_ceilings():
    def case(index, *times):
        results = [{"nanoseconds": [x]} for x in times]
        facts = {"suite": "sweep_decode", "option": "a step", "flops": 0, "bytes": 3.13e6}
        return {"name": f"sweep/serving/5/{index}", "results": results, **facts}

    lines = report.summary([case(0, 100, 400, 200), case(1, 4000), case(2, 800, 100)])
    assert lines[0].endswith("peer: 0.500x over 2 problems; fifth percentile 0.12x; worst 0.12x")
    assert lines[2].startswith("With no peer, against the ceilings: 0.250x over 1 ")
    assert lines[3] == "0.12x a step: python -m sweep serving --seed 5 --only 2"


def test_the_steepest_step_is_between_neighbouring_numbers_of_queries():
    times = {8: 10, 9: 12, 16: 30, 17: 33}
    cases = [{"queries": n, "results": [{"nanoseconds": [x]}]} for n, x in times.items()]
    assert report.steepest_step(cases).endswith("1.200x, from 8 queries to 9")
