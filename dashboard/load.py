"""Opens run files and Google Benchmark files. A bad one is set aside with its cause."""

import dataclasses
import datetime
import hashlib
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import msgspec

from . import files, google_benchmark
from .files import BadInput
from .schema import Run


@dataclasses.dataclass
class Collection:
    runs: dict[str, Run] = dataclasses.field(default_factory=dict)
    """By identity, in the order of their commits."""
    paths: dict[str, Path] = dataclasses.field(default_factory=dict)
    refused: dict[Path, str] = dataclasses.field(default_factory=dict)


def load(path: Path) -> Run:
    document = files.parse(files.read_text(path))
    if not isinstance(document, dict) or not {"schema_version", "benchmarks"} & document.keys():
        raise BadInput("it is neither a run file nor Google Benchmark's JSON")
    if "schema_version" not in document:
        document = _imported(document)
    if (version := document["schema_version"]) != files.SCHEMA_VERSION:
        raise BadInput(f"its schema version is {version!r}; this checkout reads version 1")
    try:
        return msgspec.convert(document, Run)
    except (msgspec.ValidationError, UnicodeError) as error:
        raise BadInput(f"it does not fit the run format: {error}") from error


def identity(run: Run) -> str:
    """Depends on what a run says, and not on its file's name, encoding or layout."""
    try:
        return hashlib.sha256(msgspec.json.encode(run, order="deterministic")).hexdigest()[:12]
    except UnicodeError as error:
        raise BadInput("it holds text that is not Unicode") from error


def collect(sources: Iterable[Path]) -> Collection:
    """Each named file, and each .json file under each named folder. Copies count once."""
    found = Collection()
    for source in sources:
        for path in sorted(source.rglob("*.[jJ][sS][oO][nN]")) if source.is_dir() else [source]:
            try:
                run = load(path)
                key = identity(run)
            except BadInput as error:
                found.refused[path] = str(error)
                continue
            found.runs[key] = run
            found.paths.setdefault(key, path)
    found.runs = dict(sorted(found.runs.items(), key=lambda item: order(item[1])))
    return found


def order(run: Run) -> tuple[datetime.datetime, str, datetime.datetime]:
    return (run.commit.date, run.commit.sha, run.recorded)


def _imported(document: dict[str, Any]) -> dict[str, Any]:
    benchmarks = google_benchmark.benchmarks(document)
    context = document.get("context")
    if not isinstance(context, dict):
        raise BadInput('it has no "context", so nothing says when or where it ran')

    def fact(*names: str) -> str:
        return next((str(context[name]) for name in names if context.get(name)), "")

    try:
        date = datetime.datetime.fromisoformat(fact("date").replace("Z", "+00:00"))
    except ValueError as error:
        raise BadInput(f"its date, {fact('date')!r}, is not in ISO 8601 form") from error
    date = date.replace(tzinfo=date.tzinfo or datetime.timezone.utc)
    sha = fact("commit").lower()
    return {
        "schema_version": files.SCHEMA_VERSION,
        "recorded": date,
        "commit": {"sha": sha if re.fullmatch("[0-9a-f]{7,64}", sha) else "", "date": date},
        "device": {
            "kind": "unknown",
            "name": fact("device", "tw_device", "host_name") or "An unnamed machine",
            "driver": fact("driver"),
        },
        "compiler": fact("compiler"),
        "method": {"native": "Imported from Google Benchmark's JSON."},
        "executable": re.split(r"[/\\]", fact("executable"))[-1] or "benchmark",
        "cases": [_imported_case(benchmark) for benchmark in benchmarks],
    }


def _imported_case(benchmark: google_benchmark.Benchmark) -> dict[str, Any]:
    result = {
        "harness": "native",
        "contender": "imported",
        "nanoseconds": benchmark.nanoseconds,
        "failure": benchmark.failure or "",
    }
    return {"name": benchmark.name, "suite": "imported", "results": [result]}
