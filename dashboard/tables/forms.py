"""The forms that a table can take. Each gives Markdown that names its commits and its device."""

import re
import statistics
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

from ..compare import duration
from ..latest import PEER_TITLES, Measurement
from ..noise import timing
from ..schema import Result, Run
from .selection import Cases, Store

Row = dict[str, str]

NO_RUN = "No stored run has these figures."
FEWEST_FOR_PERCENTILE = 50
UNSTEADY = 2
"""A time is unsteady if its upper quartile is this many times its lower one."""


def ratios(store: Store, rows: Iterable[tuple[str, Cases]], *, brief: bool = False) -> str:
    """For each row, our speed over that of the best peer in each case."""
    lines = []
    for title, cases in rows:
        if not (found := sorted(store.select(cases), key=_ratio)):
            continue
        best = Counter(_title(_best(x), x.run).partition(", ")[0] for x in found)
        peers = [peer for peer, _ in best.most_common()]
        has_percentile = len(found) >= FEWEST_FOR_PERCENTILE and not brief
        lines.append(
            {
                "Work": title,
                "Against": f"{peers[0]} and others" if brief and peers[2:] else ", ".join(peers),
                "Cases": "" if brief else str(len(found)),
                "Ratio": _times(statistics.geometric_mean(map(_ratio, found))),
                "Fifth percentile": _times(_ratio(found[len(found) // 20])) * has_percentile,
                "Worst": _worst(found),
                "Up to": _rate(max(found, key=_speed)) if _is_of_a_suite(found[0]) else "",
                "Run": _origin(x.run for x in found),
            }
        )
    return _markdown(lines)


def processors(store: Store, most: int) -> str:
    """The CPU suites, for each type, on the processors that were measured last."""
    backward = [x for x in store.measurements if x.case.suite == "cpu_backward"]
    devices = list(dict.fromkeys(x.run.device.name for x in reversed(backward)))[:most]
    rows = [
        (f"{dtype}, {name}", Cases(suite, f"/{dtype}/", device=device))
        for device in devices
        for dtype in sorted({x.case.type for x in backward if x.run.device.name == device})
        for name, suite in (("forward", "cpu"), ("backward", "cpu_backward"))
    ]
    return ratios(store, rows)


def times(store: Store, cases: Cases) -> str:
    """A row for each case."""
    found = store.select(cases, beside_peers=False)
    lines = [
        {
            "Case": _case_title(x),
            "Tilewise": duration(_median(x.ours)),
            "Rate": _rate(x) if _is_of_a_suite(x) else "",
            "Extra memory": _mebibytes(x.ours.extra_bytes),
            "Against": _title(_best(x), x.run) if x.peers else "",
            "Its time": duration(_median(_best(x))) if x.peers else "",
            "Ratio": _times(_ratio(x)) if x.peers else "",
        }
        for x in found
    ]
    return _markdown(lines, [x.run for x in found])


def by_length(store: Store, cases: Cases) -> str:
    """Our TFLOP/s and then the best peer's, for each head size, mask and length."""
    found = store.select(cases)
    lines: dict[tuple[int, bool], Row] = defaultdict(dict)
    for x in sorted(found, key=lambda x: (x.case.head_size, x.case.causal, x.case.keys)):
        ours, theirs = (x.case.flops / _median(result) / 1e3 for result in (x.ours, _best(x)))
        lines[x.case.head_size, x.case.causal] |= {
            "D": str(x.case.head_size),
            "Mask": "causal" if x.case.causal else "none",
            _length(x.case.keys): f"{_marked(f'{ours:.0f}', _ratio(x))} / {theirs:.0f}",
        }
    return _markdown(list(lines.values()), [x.run for x in found])


def errors(store: Store, cases: Cases) -> str:
    """A row for each case, and a column for each contender."""
    found = store.select(cases)
    lines = [
        {"Result": x.case.option} | {_title(r, x.run): f"{r.error:.2e}" for r in (x.ours, *x.peers)}
        for x in found
    ]
    return _markdown(lines, [x.run for x in found])


def ladder(store: Store) -> str:
    def shown(value: float | None, form: str, unit: float = 1) -> str:
        return "" if value is None else form.format(value / unit)

    runs = [run for run in store.runs.values() if run.ladder and run.ladder.rungs][-1:]
    lines = []
    for rung in (rung for run in runs if run.ladder for rung in run.ladder.rungs):
        stalls = [(warps, why.replace("_", " ")) for why, warps in rung.stalls.items() if warps]
        lines.append(
            {
                "Step": rung.title or rung.name,
                "ms": shown(rung.seconds, "{:.2f}", 1e-3),
                "Peak GB": shown(rung.peak_bytes, "{:.2f}", 1e9),
                "DRAM GB": shown(rung.dram_bytes, "{:.2f}", 1e9),
                "Occupancy": shown(rung.occupancy_percent, "{:.0f}%"),
                "Tensor pipe": shown(rung.tensor_pipe_percent, "{:.0f}%"),
                "Excessive shared wavefronts": shown(rung.excessive_shared_wavefronts, "{:,.0f}"),
                "MIO throttle": shown(rung.stalls.get("mio_throttle"), "{:.2f}"),
                "Leading stall": "{1} {0:.1f}".format(*max(stalls)) if stalls else "",
            }
        )
    return _markdown(lines, runs)


def _markdown(rows: Sequence[Row], runs: Sequence[Run] = ()) -> str:
    """Empty columns are left out."""
    if not rows:
        return NO_RUN
    titles = dict.fromkeys(title for row in rows for title in row)
    shown = [title for title in titles if any(row.get(title) for row in rows)]
    head, *body = (
        f"| {' | '.join(cells)} |"
        for cells in (shown, *([row.get(title, "") for title in shown] for row in rows))
    )
    caption = ["", f"Run: {_origin(runs)}."] if runs else []
    return "\n".join([head, "|---" * len(shown) + "|", *body, *caption])


def _origin(runs: Iterable[Run]) -> str:
    ordered = sorted(runs, key=lambda run: run.commit.date)
    commits = (run.commit.sha[:7] + " with edits" * run.commit.modified for run in ordered)
    device = re.sub(r"NVIDIA | \d+GB HBM\w+|\(R\)| Processor", "", ordered[0].device.name)
    return f"{device}, {' and '.join(dict.fromkeys(commits))}"


def _case_title(x: Measurement) -> str:
    if not _is_of_a_suite(x):
        return x.case.option
    lengths = f"{x.case.batch} x {_length(x.case.queries)} x {_length(x.case.keys)}"
    facts = (x.case.type, lengths, f"D = {x.case.head_size}", "causal" * x.case.causal)
    return ", ".join(filter(None, (*facts, x.case.pass_, x.case.option)))


def _title(result: Result, run: Run) -> str:
    if not result.peer:
        return "Tilewise"
    if (result.contender, run.device.kind) == ("flash", "cpu"):
        return "PyTorch's fused kernel"
    return PEER_TITLES.get(result.contender, result.contender)


def _median(result: Result) -> float:
    return statistics.median(result.nanoseconds)


def _best(x: Measurement) -> Result:
    return min(x.peers, key=_median)


def _ratio(x: Measurement) -> float:
    return _median(_best(x)) / _median(x.ours)


def _worst(ordered: Sequence[Measurement]) -> str:
    """If the worst case is unsteady, as when the host stalls, the next one is given too."""
    first, *second = (_times(_ratio(x)) for x in ordered[:2])
    low, _, high, _ = timing(ordered[0].ours.nanoseconds)
    return f"{first} (unsteady), then {second[0]}" if second and high > UNSTEADY * low else first


def _is_of_a_suite(x: Measurement) -> bool:
    """Only such a case has a rate, since it says whether arithmetic or memory bounds it."""
    return x.ours.harness not in ("sweep", "script")


def _speed(x: Measurement) -> float:
    """Giga-units a second: bytes of the cache for decoding, and otherwise operations."""
    return (x.ours.kv_bytes or x.case.flops) / _median(x.ours)


def _rate(x: Measurement) -> str:
    if x.ours.kv_bytes:
        return f"{_speed(x) / 1e3:.2f} TB/s"
    on_cpu = x.run.device.kind == "cpu"
    return f"{_speed(x):.0f} GFLOP/s" if on_cpu else f"{_speed(x) / 1e3:.0f} TFLOP/s"


def _times(ratio: float) -> str:
    return _marked(f"{ratio:.2f}", ratio)


def _marked(text: str, ratio: float) -> str:
    return f"**{text}**" if round(ratio, 2) < 1 else text


def _length(tokens: int) -> str:
    return f"{tokens // 1024}k" if tokens and tokens % 1024 == 0 else str(tokens)


def _mebibytes(amount: object) -> str:
    return f"{amount / 2**20:.0f} MiB" if isinstance(amount, int | float) else ""
