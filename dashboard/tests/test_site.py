"""The site in headless Chromium. Every test also fails on a console error or a network request."""

import csv
import json
import os
import subprocess
import sys

import msgspec
import pytest

from dashboard import files, load, synthetic
from dashboard.browser import chromium, wait_until_drawn
from dashboard.build import write_site
from dashboard.comparison import compare
from dashboard.schema import Run

VIEWS = ("summary", "overview", "history", "compare", "roofline", "accuracy", "memory", "ladder")
VIEWS += ("build", "coverage", "runs")
SOURCE = "https://example.org/tilewise"
AWKWARD = '=sum<b>"a",b</b></script><img src=x onerror=alert(1)>'


def mixed_run():
    """The last commit, with a row of every verdict."""
    run = synthetic.run(12, slowdown=1.05, noise=0.01)
    results = [case["results"] for case in run["cases"]]
    for changed, factor in ((results[0][:1], 0.5), (results[1][:1], 2), (results[2], 2)):
        for result in changed:
            result["nanoseconds"] = [time * factor for time in result["nanoseconds"]]
    results[3][0] |= {"nanoseconds": [], "failure": "its result is wrong"}
    results[4][0]["nanoseconds"] = [1e9]
    return run


def decoding_run():
    """An fp8 cache read at 1,500 GB/s, and a 16-bit one at 1,800, on a card that reads at 2,000."""
    run = synthetic.run(-3, suites=["decode_fp8"])
    run["device"]["name"] = "Serving GPU"
    run["ladder"] = {"rungs": [], "ceilings": {"flops_per_second": 1, "bytes_per_second": 2e12}}
    for case in run["cases"]:
        ours, dense, _ = case["results"]
        ours |= {"kv_bytes": 1500e3, "nanoseconds": [1e3]}
        dense |= {"contender": "dense", "kv_bytes": 3000e3, "nanoseconds": [3000e3 / 1800]}
        case["results"] = [ours, dense]
    return run


def build_figures(number, registers):
    kernel = {"backend": "sm90", "kernel": "sm90_forward_bf16_d128_plain", "architecture": "sm_90a"}
    kernels = [kernel | {"registers": registers, "spill_bytes": 0}]
    return synthetic.run(number, suites=[]) | {"figures": {"library_bytes": 1, "kernels": kernels}}


HISTORY = [synthetic.run(n, slowdown=1.05 if n >= 6 else 1, noise=0.01) for n in range(12)]


def identity(run):
    return load.identity(msgspec.convert(run, Run))


@pytest.fixture(scope="module")
def site(tmp_path_factory, version_1, command):
    folder = tmp_path_factory.mktemp("site")
    awkward = synthetic.run(-1, suites=["short"])
    awkward["device"] |= {"kind": "hip", "name": AWKWARD}
    awkward["commit"]["subject"] = AWKWARD
    for number, case in enumerate(awkward["cases"]):
        case |= {"name": f"{AWKWARD}{number}", "option": f"<b>{number}</b>"}
    steady = synthetic.run(-2, suites=["forward", "short", "backward"])
    steady["device"]["name"] = "Steady GPU"
    figures = [build_figures(5, 160), build_figures(6, 168)]
    for run in (*HISTORY, mixed_run(), awkward, steady, decoding_run(), *figures):
        files.write_run(run, folder / "runs")
    (folder / "runs/cut.json").write_text('{"benchmarks": [')
    row = {"name": "sort<int>/8", "real_time": 3, "time_unit": "ms", "nan": float("nan")}
    report = {"context": {"date": "2019-01-01T00:00:00Z", "host_name": "box"}, "benchmarks": [row]}
    (folder / "runs/imported.json").write_text(json.dumps(report))

    done = command("build", folder / "runs", version_1, "--output", folder, "--remote", SOURCE)
    assert (done.returncode, "cut.json: it is cut off" in done.stderr) == (1, True), done.stderr
    return folder


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture
def page(browser):
    page = browser.new_page()
    page.set_default_timeout(60_000)
    faults = []
    page.on("pageerror", lambda error: faults.append(error))
    page.on("console", lambda m: m.type in ("error", "warning") and faults.append(m.text))
    local = ("file:", "data:", "blob:")
    page.on("request", lambda r: r.url.startswith(local) or faults.append(r.url))
    yield page
    page.close()
    assert faults == []


@pytest.fixture
def visit(page, site):
    def visit(fragment, folder=site):
        page.goto("about:blank")
        page.goto(f"{(folder / 'index.html').as_uri()}#{fragment}")
        wait_until_drawn(page)

    return visit


@pytest.fixture
def publish(visit, tmp_path):
    """Visits a site of these runs alone."""

    def publish(fragment, *runs):
        for run in runs:
            files.write_run(run, tmp_path / "runs")
        write_site(load.collect([tmp_path / "runs"]), tmp_path, SOURCE)
        visit(fragment, tmp_path)

    return publish


def choose(page, **values):
    for name, value in values.items():
        page.select_option(f"select[name={name}]", value)
        wait_until_drawn(page)


def follow(page, link):
    """Clicks a link, and waits for the drawing that replaces this one."""
    old = page.query_selector("main > div")
    link.click()
    page.wait_for_function("old => !old.isConnected", arg=old)
    wait_until_drawn(page)


def cells(page, title):
    rows = page.locator(f"section[aria-label^='{title}'] tbody tr")
    return rows.evaluate_all("rows => rows.map(row => [...row.cells].map(c => c.textContent))")


def export(page, title):
    with page.expect_download() as download:
        page.click(f"section[aria-label^='{title}'] button")
    with download.value.path().open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


@pytest.mark.parametrize("source", ["invented", "committed", "empty"])
def test_every_view_draws_and_fits_a_dark_phone(page, visit, site, tmp_path, source):
    if source != "invented":
        write_site(load.collect([files.RESULTS] if source == "committed" else []), tmp_path)
    page.set_viewport_size({"width": 360, "height": 700})
    page.emulate_media(color_scheme="dark")
    visit("view=runs", site if source == "invented" else tmp_path)
    assert page.evaluate("getComputedStyle(document.body).backgroundColor") == "rgb(17, 21, 28)"
    for view in VIEWS:
        follow(page, page.locator("nav").get_by_text(view))
        assert f"view={view}" in page.url
        assert page.evaluate("document.documentElement.scrollWidth") <= 360, view
        assert not {"NaN", "undefined", "null", "Infinity"} & set(page.inner_text("main").split())
        if source == "invented":
            assert page.locator("tbody tr").count() > 0, view


def test_the_first_screen_holds_us_to_the_best_peer_and_picks_a_model(page, publish):
    run = synthetic.run(0, suites=["forward", "backward"])
    ours, cudnn, flash = run["cases"][0]["results"]
    flash["nanoseconds"] = [time / 2 for time in ours["nanoseconds"]]
    results = [x | {"harness": "sweep"} for x in (ours, cudnn, flash)]
    run["cases"][0] |= {
        "name": "sweep/training/1/0",
        "suite": "sweep_forward",
        "option": "Tiny-1B 8/2/64, causal",
        "results": results,
    }
    publish("", run)
    assert page.get_by_text("the source").get_attribute("href") == SOURCE
    assert page.get_by_text("the method").get_attribute("href").endswith("performance.md#method")
    assert [x[:4] for x in page.locator(".card strong").all_inner_texts()] == [
        "1.20",
        "0.50",
        "1.20",
    ]
    choose(page, model="Tiny-1B")
    ((_, kind, case, _, peer, _),) = cells(page, "Cases")
    assert (kind, case, peer) == ("Training, forward", "Tiny-1B 8/2/64, causal", "FlashAttention-2")


def test_the_first_screen_has_sustained_load_and_whole_models_from_another_card(page, publish):
    loaded = synthetic.run(1, slowdown=1.5, suites=["forward"])
    loaded["cases"] = loaded["cases"][:2]
    for result in (result for case in loaded["cases"] for result in case["results"]):
        result["harness"] = "sustained"
    ours = {"harness": "sweep", "contender": "tilewise", "nanoseconds": [4e6]}
    results = [ours, ours | {"contender": "sdpa", "peer": True, "nanoseconds": [3e6]}]
    step = {"name": "sweep/models/0/0", "suite": "sweep_models", "results": results}
    other = synthetic.run(2) | {"cases": [step | {"option": "Tiny-1B, training, 1 x 512"}]}
    other["device"]["name"] = "Other GPU"
    publish("", synthetic.run(0), loaded, other)
    prefill, models = page.locator(".card").all_inner_texts()
    assert prefill.startswith("1.20")
    assert "Sustained 0.80×, rested 1.20×, over 2 cases" in prefill  # noqa: RUF001
    assert models.split("\n")[:3] == ["0.75×", "Whole models", "Other GPU"]  # noqa: RUF001
    follow(page, page.locator(".card a"))
    choose(page, model="Tiny-1B")
    assert cells(page, "Cases")[0][2:4] == ["Tiny-1B, training, 1 x 512", "4 ms"]


def test_a_phone_shows_a_figure_before_the_filters(page, visit):
    page.set_viewport_size({"width": 360, "height": 700})
    visit("view=overview&device=Steady+GPU")
    assert not page.is_visible("select")
    assert page.locator(".card").first.bounding_box()["y"] < 350
    page.click("summary")
    choose(page, head="128", mask="causal")
    assert page.inner_text("summary").endswith("128, causal")


def test_the_stored_runs_fit_a_desktop_and_stay_under_the_roof(page, visit, tmp_path):
    write_site(load.collect([files.RESULTS]), tmp_path, SOURCE)
    page.set_viewport_size({"width": 1440, "height": 900})
    visit("view=runs", tmp_path)
    for view in VIEWS:
        follow(page, page.locator("nav").get_by_text(view))
        scrolls = "all => all.some(x => x.scrollWidth > x.clientWidth)"
        assert not page.locator(".scroller").evaluate_all(scrolls), view
    for dtype in ("bf16", "fp8"):
        visit(f"view=roofline&device=NVIDIA+H100+80GB+HBM3&type={dtype}", tmp_path)
        assert 50 < max(float(row[-1].rstrip("%")) for row in cells(page, "Cases")) <= 100


def test_the_summary_opens_on_the_gpu_that_was_measured_last(page, visit, tmp_path):
    for number, name in enumerate(("Z, the older", "M, the newer")):
        run = synthetic.run(number)
        run["device"]["name"] = name
        files.write_run(run, tmp_path / "runs")
    write_site(load.collect([tmp_path / "runs"]), tmp_path, SOURCE)
    visit("view=summary", tmp_path)
    assert page.get_by_role("heading", name="Against the best peer, on M, the newer").count() == 1


def test_the_summary_gives_each_type_its_ratio_where_they_differ(page, publish):
    run = synthetic.run(0, suites=["forward", "backward"])
    for case in run["cases"]:
        case["type"] = "bf16" if case["causal"] else "fp16"
        if case["causal"] and case["suite"] == "backward":
            for peer in case["results"][1:]:
                peer["nanoseconds"] = [10 * time for time in peer["nanoseconds"]]
    publish("view=summary", run)
    prefill, backward = page.locator(".card").all_inner_texts()
    assert "1.20× in fp16, 12.0× in bf16" in backward  # noqa: RUF001
    assert "in fp16" not in prefill


def test_a_table_sorts_by_its_numbers_both_ways(page, visit):
    visit("device=Steady+GPU")
    times = {row["Case"]: float(row["Time (ns)"]) for row in export(page, "Cases")}
    for descending in (False, True):
        page.locator("section[aria-label=Cases] th").get_by_text("Time").click()
        shown = [times[row[0]] for row in cells(page, "Cases")]
        assert shown == sorted(times.values(), reverse=descending)


def test_a_view_of_an_old_commit_says_so(page, publish):
    publish("view=build", build_figures(5, 160), HISTORY[6], HISTORY[7])
    said = page.inner_text(".notice")
    assert said.startswith(f"This is of commit {HISTORY[5]['commit']['sha'][:7]}")
    assert "2 later commits" in said


def test_the_headline_is_the_ratio_to_each_peer(page, visit):
    visit("device=Steady+GPU")
    assert page.locator(".card strong").all_inner_texts() == ["1.20×", "2.00×", "600"]  # noqa: RUF001
    charts = page.locator("canvas").evaluate_all(
        "all => all.map(c => Chart.getChart(c).data.datasets.map(s => s.data.map(p => p.y)))"
    )
    assert charts == [[pytest.approx([speed] * 5, rel=1e-4) for speed in (600, 500, 300)]] * 6


def test_filters_narrow_the_view_and_a_permalink_restores_it(page, visit):
    visit("view=overview")
    choose(page, device="Steady GPU", head="128", mask="causal")
    shown = cells(page, "Cases")
    assert len(shown) == 5
    assert all(row[0].endswith("_d128/causal") for row in shown)
    permalink = page.url.partition("#")[2]

    choose(page, type="fp16")
    assert {row[0].split("/")[0] for row in cells(page, "Cases")} == {"short"}
    page.go_back()
    page.wait_for_selector("select[name=suite] option[value=forward]", state="attached")
    assert cells(page, "Cases") == shown
    visit(permalink)
    assert cells(page, "Cases") == shown


def test_the_pass_is_a_filter(page, visit):
    visit("device=Steady+GPU")
    assert {row[0].split("/")[0] for row in cells(page, "Cases")} == {"forward"}
    choose(page, **{"pass": "backward"})
    assert {row[0].split("/")[0] for row in cells(page, "Cases")} == {"backward"}


def test_decoding_is_shown_against_the_memory_bandwidth(page, visit):
    visit("device=Serving+GPU")
    assert page.locator(".card strong").all_inner_texts() == ["1.67×", "1500", "75.0%"]  # noqa: RUF001
    assert {tuple(row[2:4]) for row in cells(page, "Cases")} == {("1500", "1800")}


def test_a_link_to_something_absent_says_so(page, visit):
    visit("device=Absent")
    assert "This link asks for device Absent" in page.inner_text("main")


def test_a_point_gives_its_command(page, visit):
    visit("device=Steady+GPU&head=64&mask=full")
    canvas = page.locator("canvas")
    point = canvas.evaluate("c => Chart.getChart(c).getDatasetMeta(0).data[0].getCenterPoint()")
    canvas.click(position=point)
    assert page.inner_text("#reproduce code") == (
        f"git checkout {synthetic.run(-2)['commit']['sha'][:12]} && ci/bench --suites "
        "forward/bf16/b16_s1024_h32_d64/full --backend sm90 --harness peers"
    )


def test_a_problem_of_the_sweep_gives_its_seed_and_index(page, command, tmp_path):
    run = synthetic.run(0)
    case = run["cases"][0] | {"name": "sweep/serving/7/42", "suite": "sweep_decode"}
    case["results"] = [result | {"harness": "sweep"} for result in case["results"]]
    (tmp_path / "run.json").write_text(json.dumps(run | {"cases": [case]}))
    assert command("build", tmp_path / "run.json", "--output", tmp_path / "site").returncode == 0
    page.goto((tmp_path / "site" / "index.html").as_uri() + "#view=overview")
    page.get_by_text(case["name"]).click()
    assert page.inner_text("#reproduce code").endswith("-m sweep serving --seed 7 --only 42")


@pytest.mark.parametrize("view", ["overview", "history", "compare", "roofline", "accuracy", "runs"])
def test_a_problem_of_a_sweep_is_shown_by_its_description(page, command, tmp_path, view):
    described = {"name": "sweep/edges/0/3", "suite": "sweep_edges", "option": "Llama, 1 x 9"}
    for number in (0, 1):
        run = synthetic.run(number, slowdown=1 + number)
        case = run["cases"][0] | described
        case["results"] = [result | {"harness": "sweep"} for result in case["results"]]
        (tmp_path / f"{number}.json").write_text(json.dumps(run | {"cases": [case]}))
    assert command("build", *tmp_path.glob("*.json"), "--output", tmp_path / "site").returncode == 0
    page.goto((tmp_path / "site" / "index.html").as_uri() + f"#view={view}")
    wait_until_drawn(page)
    rows = len(case["results"]) if view == "runs" else 1
    assert page.get_by_role("cell", name=described["option"]).count() == rows


def test_a_step_leads_to_its_commit_and_to_the_cause(page, visit):
    visit("view=history&device=Invented+GPU&suite=short")
    commit, change, *_ = cells(page, "Steps")[0]
    assert commit == HISTORY[6]["commit"]["sha"][:7]
    assert float(change.rstrip("%")) == pytest.approx(5, abs=0.5)
    follow(page, page.locator("section[aria-label=Steps] a").first)
    rows = cells(page, commit)
    assert {(row[0], row[-1]) for row in rows} == {("slower", "registers 160 → 168 on sm_90a")}


def test_a_recent_change_links_to_its_diff(page, visit):
    visit("view=history&device=Invented+GPU")
    old, new = (HISTORY[n]["commit"]["sha"] for n in (5, 6))
    row = page.locator("section[aria-label='Recent changes'] tr", has_text=f"{old[:7]}..{new[:7]}")
    change = row.first.locator("td").nth(1).inner_text()
    assert float(change.rstrip("%")) == pytest.approx(5, abs=1.5)
    assert row.first.get_by_text("diff").get_attribute("href") == f"{SOURCE}/compare/{old}...{new}"


@pytest.mark.parametrize("change", [1.2, 0.8], ids=["slower", "faster"])
def test_the_bisect_command_finds_the_commit(page, publish, tmp_path, change):
    """In a repository of five commits, whose ci/bench gives the run that each one holds."""
    clone, commits = tmp_path / "clone", []
    (clone / "ci").mkdir(parents=True)
    (clone / "build").mkdir()
    (clone / "ci/bench").write_text('#!/bin/sh\ncp run.json "$8"\n')
    (clone / "ci/bench").chmod(0o755)
    (clone / "build/python").write_text(f'#!/bin/sh\nexec "{sys.executable}" "$@"\n')
    (clone / "build/python").chmod(0o755)
    variables = os.environ | {
        "PATH": f"{clone}/build:{os.environ['PATH']}",
        "PYTHONPATH": os.pathsep.join(sys.path),
    }

    def shell(command):
        return subprocess.check_output(command, shell=True, cwd=clone, env=variables, text=True)

    runs = [synthetic.run(n, slowdown=change if n >= 3 else 1, suites=["short"]) for n in range(5)]
    commit = "git add ci run.json && git -c user.name=A -c user.email= commit -qm A"
    for run in runs:
        (clone / "run.json").write_text(json.dumps(run))
        commits.append(shell(f"git init -q && {commit} && git rev-parse HEAD").strip())
        run["commit"]["sha"] = commits[-1]
    publish("view=history", runs[0], runs[-1])
    page.locator("section[aria-label='Recent changes'] td.number").first.click()
    shell(page.inner_text("#reproduce code"))
    assert shell("git rev-parse refs/bisect/bad").strip() == commits[3]


def test_compare_joins_the_runs_of_a_commit_and_says_how_much_both_have(page, publish):
    after = [synthetic.run(1, suites=[suite]) for suite in ("forward", "short", "decode")]
    publish("view=compare", synthetic.run(0), *after)
    assert len(cells(page, after[0]["commit"]["sha"][:7])) == 35
    assert "35 of the later commit's 40 measurements" in page.inner_text("main")
    assert page.get_by_text("See the diff").get_attribute("href").startswith(SOURCE)


def test_compare_agrees_with_the_command(page, visit):
    before, after = HISTORY[11], mixed_run()
    visit("view=compare")
    choose(page, after=identity(after), before=identity(before))
    expected = compare(msgspec.convert(before, Run), msgspec.convert(after, Run))
    assert {row.verdict for row in expected} == {
        "faster",
        "slower",
        "unchanged",
        "inconclusive",
        "failed",
    }
    shown = {row["Case"]: row for row in export(page, after["commit"]["sha"][:7])}
    assert len(shown) == len(expected)
    for row in expected:
        assert (shown[row.case]["Verdict"], shown[row.case]["Why"]) == (row.verdict, row.note)
        if row.noise:
            assert float(shown[row.case]["Noise (%)"]) == pytest.approx(100 * (row.noise - 1))


def test_compare_lets_only_an_outside_peer_excuse_a_slowdown(page, publish):
    before, after = synthetic.run(0), synthetic.run(1, slowdown=1.1, peer_slowdown=1.1)
    for case in (before["cases"][0], after["cases"][0]):
        ours, peer, _ = case["results"]
        case["results"] = [ours, peer | {"contender": "dense"}]
    publish("view=compare", before, after)
    verdicts = {row["Case"]: row["Verdict"] for row in export(page, after["commit"]["sha"][:7])}
    assert verdicts.pop(after["cases"][0]["name"]) == "slower"
    assert set(verdicts.values()) == {"inconclusive"}


def test_names_stay_text_on_the_page_and_in_csv(page, visit):
    visit("view=overview")
    choose(page, device=AWKWARD)
    assert cells(page, "Cases")[0][0] == f"{AWKWARD}0"
    label = page.locator("canvas").evaluate("c => Chart.getChart(c).scales.y.ticks[0].label")
    assert "<b>0</b>" in label
    page.click("section[aria-label=Cases] tbody tr")
    assert f"--suites '{AWKWARD}0'" in page.text_content("#reproduce code")
    assert page.locator("main b, img").count() == 0
    row = export(page, "Cases")[0]
    assert (row["Case"], row["Time (ns)"]) == (f"'{AWKWARD}0", "224")


def test_imported_and_refused_files_are_shown(page, visit):
    visit("view=history&device=box&case=sort<int>/8")
    assert cells(page, "Runs")[0][1] == "3 ms"
    follow(page, page.get_by_text("See why"))
    assert cells(page, "Files") == [
        ["cut.json", "it is cut off at line 1: its writer stopped early"]
    ]


def test_the_ladder_feeds_memory_and_the_roofline(page, visit):
    visit("view=ladder")
    assert [float(row["Speed against unfused"]) for row in export(page, "Rungs")] == [1, 4]
    visit("view=memory")
    assert cells(page, "Lengths")[1][:3] == ["64k", "1 GiB", "out of memory"]
    visit("view=roofline&device=Frozen+GPU")
    assert cells(page, "Cases")[0][1:] == ["2048", "275", "55.0%"]
    follow(page, page.locator("nav").get_by_text("Overview"))
    assert float(export(page, "The price")[0]["Tuned is faster by"]) == 20
