"""The figures that sum up a sweep."""

import itertools
import statistics

from .common import Case

# An H100's, which stand in where no peer takes a problem.
MATRIX_RATE = 788e12
MEMORY_RATE = 3.13e12


def ratio(case: Case) -> float | None:
    """Our speed over the best peer's. None if we were not timed."""
    ours, *peers = (
        statistics.median(x["nanoseconds"]) / 1e9 if "nanoseconds" in x else None
        for x in case["results"]
    )
    ceiling: float = max(case["flops"] / MATRIX_RATE, case["bytes"] / MEMORY_RATE)
    best: float = min((time for time in peers if time is not None), default=ceiling)
    return None if ours is None else best / ours


def failures(cases: list[Case]) -> list[str]:
    return [
        f"{result['contender']} failed on {case['name']}: {result['failure']}"
        for case in cases
        for result in case["results"]
        if "failure" in result
    ]


def steepest_step(cases: list[Case]) -> str:
    """The most that one more query costs."""
    times = [
        (case["queries"], statistics.median(case["results"][0]["nanoseconds"]))
        for case in cases
        if "nanoseconds" in case["results"][0]
    ]
    steps = [(b / a, m) for (m, a), (n, b) in itertools.pairwise(times) if n == m + 1]
    factor, queries = max(steps, default=(1, 0))
    return f"The steepest step is {factor:.3f}x, from {queries} queries to {queries + 1}"


def has_peer(case: Case) -> bool:
    return any("nanoseconds" in x for x in case["results"][1:])


def summary(cases: list[Case]) -> list[str]:
    """Problems that no peer takes are summed up apart, since no small one comes near a ceiling."""
    rated = sorted(((r, case) for case in cases if (r := ratio(case))), key=lambda x: x[0])
    beside_peers = [x for x in rated if has_peer(x[1])]
    groups = {"Against the best peer": beside_peers}
    for suite in sorted({case["suite"] for _, case in beside_peers}):
        groups[f"  {suite}"] = [x for x in beside_peers if x[1]["suite"] == suite]
    groups["With no peer, against the ceilings"] = [x for x in rated if not has_peer(x[1])]
    lines = []
    for name, group in groups.items():
        if ratios := [r for r, _ in group]:
            mean, fifth = statistics.geometric_mean(ratios), ratios[len(ratios) // 20]
            lines.append(
                f"{name}: {mean:.3f}x over {len(ratios)} problems; "
                f"fifth percentile {fifth:.2f}x; worst {ratios[0]:.2f}x"
            )
    for r, case in (beside_peers or rated)[:10]:
        _, kind, seed, index = case["name"].split("/")
        command = f"python -m sweep {kind} --seed {seed} --only {index}"
        lines.append(f"{r:.2f}x {case['option']}: {command}")
    return lines + failures(cases)
