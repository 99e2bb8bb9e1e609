"""Run files, and the awkward things that Google Benchmark writes."""

import json

import msgspec
import pytest

from dashboard import files, load, synthetic
from dashboard.coverage import coverage
from dashboard.files import BadInput


def report(*rows, context=""):
    head = f'"context": {{{context}"date": "2021-03-04T05:06:07+01:00", "host_name": "box"}}'
    return "{\n" + head + ',\n"benchmarks": [\n' + ",\n".join(rows) + "\n]\n}\n"


def row(name="sort", time="2.5e+00", unit="us", more=""):
    return f'{{"run_name": "{name}", "real_time": {time}, "time_unit": "{unit}"{more}}}'


def aggregate(kind, time):
    return row(time=time, more=f', "run_type": "aggregate", "aggregate_name": "{kind}"')


def outcomes(run):
    return {c.name: c.results[0].nanoseconds or c.results[0].failure for c in run.cases}


def test_version_1_keeps_its_meaning(version_1):
    run = load.load(version_1)
    ours, _, peer, refused, failed = run.cases[0].results
    assert run.setting == ("Frozen GPU", "1.2", "g++ 1, nvcc 1", "Release")
    assert (run.cases[0].pass_, run.cases[0].flops) == ("forward", 549755813888)
    assert (ours.nanoseconds, ours.error, ours.peer) == ([1.99e6, 2e6, 2.01e6], 1e-4, False)
    assert (peer.peer, refused.refusal) == (True, "No available kernel")
    assert failed.failure == "its result is wrong"
    assert [point.unfused_bytes for point in run.ladder.memory] == [2**26, None]
    assert [kernel.registers for kernel in run.figures.kernels] == [200, 180]


def test_a_run_may_have_fields_and_passes_from_the_future(write):
    run = synthetic.run(0) | {"weather": "fine"}
    run["cases"][0] |= {"pass": "backward", "pages": 16}
    assert load.load(write("run.json", run)).cases[0].pass_ == "backward"


def test_every_committed_run_opens_and_none_is_invented():
    found = load.collect([files.RESULTS])
    assert found.refused == {}
    assert found.runs
    assert not any("Invented" in run.device.name for run in found.runs.values())


def test_every_committed_run_keeps_all_its_measurements():
    def results(cases):
        fields = ("contender", "nanoseconds", "error", "refusal", "failure")
        return [[x.get(name) or None for name in fields] for c in cases for x in c["results"]]

    for path in files.RESULTS.glob("*.json"):
        stored, opened = json.loads(path.read_text()), msgspec.to_builtins(load.load(path))
        assert stored.keys() <= opened.keys(), path.name
        assert results(stored.get("cases", [])) == results(opened["cases"]), path.name


@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        ([row(more=', "a": NaN, "b": -Infinity, "label": "NaN"')], {"sort": [2500]}),
        ([row(more=', "real_time": 7, "threads": 128')], {"sort": [2500]}),
        ([row(unit="ns"), row(unit="ms"), row(unit="s")], {"sort": [2.5, 2.5e6, 2.5e9]}),
        ([row(), aggregate("mean", 9), aggregate("cv", "NaN")], {"sort": [2500]}),
        ([aggregate("mean", 9), aggregate("median", 8), aggregate("cv", 1)], {"sort": [8000]}),
        ([row(), '{"run_name": "fit", "aggregate_name": "RMS", "rms": 1}'], {"sort": [2500]}),
        ([row(more=', "cpu_time": 0.01, "items_per_second": 1e12')], {"sort": [2500]}),
        ([row("sort/8/iterations:5/manual_time/threads:1")], {"sort/8": [2500]}),
        ([row("sort/real_time/threads:4")], {"sort/threads:4": [2500]}),
        ([row("a"), row("a/real_time", 1)], {"a": [2500], "a/real_time": [1000]}),
        (
            [row(time=0, more=', "error_occurred": true, "error_message": "\x1b[1mlost"')],
            {"sort": "\x1b[1mlost"},
        ),
        ([row(more=', "skipped": true, "skip_message": "no GPU"')], {"sort": "skipped: no GPU"}),
        (
            [row(time=0, more=', "rate": Infinity')],
            {"sort": "its time is zero or not finite, as when manual timing sets no time"},
        ),
    ],
)
def test_google_benchmark_is_read_rightly(write, rows, expected):
    assert outcomes(load.load(write("report.json", report(*rows)))) == expected


def spoilt(change):
    run = synthetic.run(0, suites=["short"])
    change(run)
    return json.dumps(run)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "empty"),
        (report(row())[:-6], "cut off"),
        (report(row()).partition("sort")[0], "cut off"),
        (report(row(time="2,5e+00")), "line 4 has a decimal comma"),
        ("starting\n" + report(row()), "not JSON"),
        (report(row(), context='"dry_run": "true", '), "dry run"),
        (report('{"name": "sort"}'), "names but no times"),
        (report(), "no benchmarks"),
        (report(row(unit="days")), "time_unit of sort is 'days'"),
        (report(row(time='"2"')), "real_time of sort"),
        (report(row()).replace("2021-03-04", "03/04/21"), "ISO 8601"),
        (report(row("\\ud800")), "not Unicode"),
        (b'{"benchmarks": "\xe9"}', "not UTF-8"),
        ("[1]", "neither a run file"),
        ("[" * 100_000, "not usable JSON"),
        (spoilt(lambda run: run.update(schema_version=2)), "schema version is 2"),
        (spoilt(lambda run: run.pop("commit")), "commit"),
        (spoilt(lambda run: run["commit"].update(sha="a; b")), "commit.sha"),
        (spoilt(lambda run: run["cases"][1]["results"][0].update(nanoseconds=[0])), "cases[1]"),
    ],
    ids=lambda value: "" if len(value) > 30 else None,
)
def test_a_bad_file_is_refused_and_the_rest_are_kept(write, version_1, content, cause):
    bad = write("bad.json", content)
    found = load.collect([bad, version_1])
    assert cause in found.refused[bad]
    assert list(found.paths.values()) == [version_1]


def test_a_huge_file_is_refused_without_reading_it_all(tmp_path):
    path = tmp_path / "huge.json"
    with path.open("wb") as file:
        file.truncate(1 << 40)
    with pytest.raises(BadInput, match="larger than the limit of 16 MiB"):
        load.load(path)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_byte_order_mark_and_crlf_change_nothing(write, version_1, encoding):
    for text in (report(row("größe")), version_1.read_text()):
        saved = text.replace("\n", "\r\n").encode(encoding)
        assert load.load(write("saved.json", saved)) == load.load(write("plain.json", text))


def test_a_run_file_is_never_overwritten(tmp_path):
    path = files.write_run(synthetic.run(0), tmp_path)
    with pytest.raises(FileExistsError):
        files.write_run(synthetic.run(1), path)
    assert load.load(path).commit.subject == "Invented commit 0"


def test_coverage_rises_only_with_a_successful_run(version_1):
    status = {(r["backend"], r["cards"]): r["status"] for r in coverage([load.load(version_1)])}
    assert status["kokkos", "NVIDIA GPUs"] == "measured"
    assert status["sm80", "A100"] == "run on a newer card"
    assert status["sm80", "RTX 50"] == "run on an older card"
    assert status["sm75", "T4, RTX 20"] == "only compiled"  # Its only result is a failure.
    assert status["hip", "MI300"] == "emulated"
    assert status["kokkos", "AMD GPUs"] == "emulated"
