"""Steps along a series, and the comparison of two runs."""

import random

import msgspec
import numpy as np
import pytest

from dashboard import files, load, synthetic
from dashboard.baselines import changes_along
from dashboard.history import histories
from dashboard.noise import find_steps
from dashboard.schema import Run


def noisy(seed, length):
    generator = random.Random(seed)
    return [generator.gauss(1, 0.02) for _ in range(length)]


def test_a_step_of_5_percent_is_found_in_2_percent_noise():
    for seed in range(100):
        times = [time * (1.05 if i >= 50 else 1) for i, time in enumerate(noisy(seed, 100))]
        (step,) = find_steps(times)
        # Noise can disguise a run beside the step, so the best that can be asked is the best fit.
        logs = np.log(times)
        misfit = {at: at * logs[:at].var() + (100 - at) * logs[at:].var() for at in range(40, 61)}
        assert step.position == min(misfit, key=misfit.get)
        assert step.ratio == pytest.approx(1.05, abs=0.02)


@pytest.mark.parametrize("length", [40, 100, 1000])
def test_2_percent_noise_is_not_flagged(length):
    assert [seed for seed in range(100) if find_steps(noisy(seed, length))] == []


def test_one_slow_run_and_a_tiny_shift_are_not_steps():
    assert find_steps([1.0] * 10 + [2.0] + [1.0] * 10) == []
    assert find_steps([1.0] * 20 + [1.02] * 20) == []


def test_a_regression_and_its_fix_are_both_found():
    steps = find_steps([1.0] * 3 + [1.25] * 3 + [1.0] * 3)
    assert [(at, round(ratio, 3)) for at, ratio in steps] == [(3, 1.25), (6, 0.8)]


@pytest.mark.parametrize("changed", [None, "name", "driver", "compiler", "cases"])
def test_a_new_setting_breaks_the_series(changed):
    runs = [synthetic.run(n, slowdown=1.2 if n >= 5 else 1) for n in range(10)]
    for run in runs[5:]:
        if changed == "cases":
            del run["cases"][0]
        elif changed:
            (run if changed == "compiler" else run["device"])[changed] = "another"
    found = histories({str(n): msgspec.convert(run, Run) for n, run in enumerate(runs)})
    means = [s for key, group in found.items() for s in group if "forward" in key and not s["case"]]
    steps = [[step["position"] for step in series["steps"]] for series in means]
    assert steps == ([[], []] if changed else [[5]])


@pytest.fixture
def compare(write, command):
    def compare(after, before=None):
        before = before or synthetic.run(0, noise=0.02)
        return command("compare", write("before.json", before), write("after.json", after))

    return compare


@pytest.mark.parametrize(
    ("change", "status", "expected"),
    [
        ({}, 0, "35 unchanged."),
        ({"slowdown": 1.1}, 1, "35 slower."),
        ({"slowdown": 1.05, "noise": 0.005}, 1, "| slower |"),
        ({"slowdown": 0.9}, 0, "35 faster."),
        ({"slowdown": 1.2, "peer_slowdown": 1.2}, 0, "the peers moved with it"),
        ({"peer_slowdown": 0.8}, 0, "35 unchanged."),
    ],
)
def test_compare_fails_only_on_a_regression(compare, change, status, expected):
    done = compare(synthetic.run(1, **{"noise": 0.02, **change}))
    assert (done.returncode, expected in done.stdout) == (status, True), done.stdout


def test_the_peers_also_excuse_google_benchmark_for_a_slower_machine(compare):
    before, after = synthetic.run(0), synthetic.run(1, slowdown=1.2, peer_slowdown=1.2)
    for case in (*before["cases"], *after["cases"]):
        case["results"][0]["harness"] = "native"
    assert "35 inconclusive." in compare(after, before).stdout


@pytest.mark.parametrize("own", ["nondeterministic", "dense", "separate", "no mask"])
def test_our_own_call_beside_a_case_does_not_excuse_its_slowdown(compare, own):
    before, after = synthetic.run(0), synthetic.run(1, slowdown=1.1, peer_slowdown=1.1)
    for case in (*before["cases"], *after["cases"]):
        ours, peer, _ = case["results"]
        case["results"] = [ours, peer | {"contender": own}]
    done = compare(after, before)
    assert (done.returncode, "35 slower." in done.stdout) == (1, True), done.stdout


def test_a_change_inside_wide_noise_is_inconclusive(compare):
    before, after = synthetic.run(0), synthetic.run(1)
    before["cases"][0]["results"][0]["nanoseconds"] = [70, 80, 100, 120, 130]
    after["cases"][0]["results"][0]["nanoseconds"] = [80, 90, 115, 130, 140]
    assert "1 inconclusive, 34 unchanged." in compare(after, before).stdout


def test_a_new_failure_is_a_regression_and_its_message_stays_text(compare):
    after = synthetic.run(1)
    after["cases"][0]["results"][0] |= {"nanoseconds": [], "failure": "a|b\n<i> [x](y) \x1b"}
    done = compare(after)
    assert done.returncode == 1
    assert r"| a\|b \<i\> \[x\](y)   |" in done.stdout


def test_a_case_lost_to_a_crash_is_a_regression(compare):
    after = synthetic.run(1) | {"failures": ["it stopped"]}
    del after["cases"][0]
    done = compare(after)
    assert (done.returncode, "it stopped" in done.stdout) == (1, True)


def test_runs_that_cannot_be_compared_are_an_error(compare):
    for after, cause in (("", "after.json: it is empty"), (synthetic.run(1, suites=[]), "common")):
        done = compare(after)
        assert (done.returncode, cause in done.stderr) == (2, True)


def test_a_folder_gives_the_latest_earlier_run_in_the_same_setting(write, command):
    write("old/0.json", synthetic.run(0, slowdown=2))
    like = write("old/1.json", synthetic.run(1))
    write("old/2.json", synthetic.run(2, slowdown=2) | {"compiler": "another"})
    after = write("old/3.json", synthetic.run(3, slowdown=1.1))
    done = command("compare", like.parent, after)
    assert done.returncode == 1
    assert f"against {synthetic.run(1)['commit']['sha'][:7]}" in done.stdout


def test_each_case_has_its_own_baseline_and_the_gate_needs_nine_in_ten(write, command):
    folder = write("old/1.json", synthetic.run(1, suites=["short"])).parent
    after = write("new.json", synthetic.run(3))
    done = command("compare", folder, after)
    assert done.returncode == 1
    assert "5 of the run's 35 measurements have a baseline.\n**That is under 90%" in done.stdout

    write("old/0.json", synthetic.run(0, suites=["forward"]))
    done = command("compare", folder, after)
    assert (done.returncode, "35 of the run's 35" in done.stdout) == (0, True)

    write("old/2.json", synthetic.run(2, suites=["short"], slowdown=0.9))
    done = command("compare", folder, after)
    assert (done.returncode, "5 slower." in done.stdout, "30 unchanged." in done.stdout) == (
        1,
        True,
        True,
    )


def test_the_stored_runs_show_where_kokkos_slowed_in_fp16():
    found = load.collect([files.RESULTS]).runs
    runs, (_, changes) = list(found.values()), changes_along(found)
    slowdowns = {
        (
            runs[x["before"]].commit.sha[:7],
            runs[x["after"]].commit.sha[:7],
            x["cases"],
            round(x["ratio"], 2),
        )
        for x in changes
        if (x["backend"], x["suite"]) == ("kokkos", "older") and x["ratio"] > 1
    }
    assert ("aabc296", "5f35b28", 3, 1.1) in slowdowns
    # This commit's only run is on an EPYC with AVX2, and the next EPYC of that name has AVX-512.
    assert "800c2a4" not in {runs[x["before"]].commit.sha[:7] for x in changes}
