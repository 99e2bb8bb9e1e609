"""The figures in the README and the manual."""

import re
from pathlib import Path

import msgspec
import pytest

from dashboard import files, load, synthetic
from dashboard.files import BadInput
from dashboard.schema import Run
from dashboard.tables.contents import TABLES
from dashboard.tables.pages import PLACE, filled, pages, stale_pages
from dashboard.tables.selection import Store

ROOT = Path(__file__).resolve().parents[2]
SPEED = re.compile(r"\d(x|\N{MULTIPLICATION SIGN}|\s[TG]FLOP/s|\s[TG]B/s|\s[mµ]s)(?!\w)")


def collected(*runs):
    return {str(number): msgspec.convert(run, Run) for number, run in enumerate(runs)}


def rows(name, *runs):
    lines = TABLES[name](Store(collected(*runs))).splitlines()
    titles, _, *body = (line[2:-2].split(" | ") for line in lines if line.startswith("|"))
    return {cells[0]: dict(zip(titles, cells, strict=True)) for cells in body}


def sweep(number, seed, *ratios):
    """A ratio of None is a problem that no peer takes."""

    def case(index, ratio):
        ours = {"harness": "sweep", "contender": "sm90", "nanoseconds": [100]}
        peers = ratio and [ours | {"contender": "fa3", "peer": True, "nanoseconds": [100 * ratio]}]
        name = f"sweep/training/{seed}/{index}"
        return {"name": name, "suite": "sweep_forward", "results": [ours, *(peers or [])]}

    return synthetic.run(number) | {"cases": [case(*pair) for pair in enumerate(ratios)]}


def test_every_table_of_the_manual_is_that_of_the_run_files():
    stale = stale_pages(ROOT, load.collect([files.RESULTS]).runs)
    assert list(stale) == [], "run ci/dashboard tables"
    placed = {name for page in pages(ROOT) for name in PLACE.findall(page.read_text())}
    assert placed == TABLES.keys()


@pytest.mark.parametrize("page", pages(ROOT), ids=lambda page: page.name)
def test_no_speed_is_typed_outside_those_tables(page):
    lines = PLACE.sub("", page.read_text()).splitlines()
    assert [line for line in lines if SPEED.search(line)] == []


def test_an_edited_figure_or_a_newer_run_makes_a_page_stale(tmp_path):
    page, runs = tmp_path / "README.md", collected(synthetic.run(0))
    page.write_text("Before\n<!-- table: headline -->\n<!-- end -->\nAfter\n")
    right = stale_pages(tmp_path, runs)[page]
    assert (right[:7], right[-7:]) == ("Before\n", "\nAfter\n")
    page.write_text(right)
    assert stale_pages(tmp_path, runs) == {}
    assert page in stale_pages(tmp_path, collected(synthetic.run(0), synthetic.run(1, slowdown=2)))
    page.write_text(right.replace("1.20", "1.21", 1))
    assert stale_pages(tmp_path, runs) == {page: right}


def test_each_case_is_held_to_its_own_best_peer_and_a_loss_is_bold():
    run = synthetic.run(0)
    ours, _, flash = run["cases"][0]["results"]
    flash["nanoseconds"] = [time / 2 for time in ours["nanoseconds"]]
    assert rows("suites", run)["`forward`"] == {
        "Work": "`forward`",
        "Against": "cuDNN, FlashAttention-2",
        "Cases": "30",
        "Ratio": f"{(0.5 * 1.2**29) ** (1 / 30):.2f}",
        "Worst": "**0.50**",
        "Up to": "600 TFLOP/s",
        "Run": f"Invented GPU, {run['commit']['sha'][:7]}",
    }


def test_sustained_times_stand_beside_rested_ones():
    loaded = synthetic.run(1, slowdown=1.5)
    for result in (result for case in loaded["cases"] for result in case["results"]):
        result["harness"] = "sustained"
    found = rows("sustained", synthetic.run(0), loaded)
    assert [(row["Cases"], row["Ratio"]) for row in found.values()] == [
        ("6", "1.20"),
        ("6", "**0.80**"),
    ]


def test_a_newer_device_takes_a_row_only_with_most_of_its_cases():
    for count, device in ((5, "Invented GPU"), (25, "Newer GPU")):
        newer = synthetic.run(1)
        newer["device"]["name"], newer["cases"] = "Newer GPU", newer["cases"][:count]
        assert rows("suites", synthetic.run(0), newer)["`forward`"]["Run"].startswith(device)


def test_a_new_seed_replaces_the_last_one_unless_it_ran_with_no_peer():
    old, new, alone = sweep(0, 7, 4, 4, 4), sweep(1, 8, None, 2), sweep(2, 9, None)
    row = rows("training", old, new, alone)["Forward"]
    assert (row["Cases"], row["Ratio"]) == ("1", "2.00")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("<!-- table: absent -->\n<!-- end -->\n", "there is no table absent"),
        ("<!-- table: fp8 -->\nProse\n<!-- table: cpu -->\n<!-- end -->\n", "has no <!-- end -->"),
    ],
)
def test_a_bad_marker_is_explained(text, cause):
    with pytest.raises(BadInput, match=cause):
        filled(text, Store({}))
