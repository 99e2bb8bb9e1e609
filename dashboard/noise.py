"""What counts as a change: between two measurements, and along a series."""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

SMALLEST_CHANGE = 0.03
"""Two runs of one binary on one card can differ by this much, however steady each is."""
FEWEST_REPETITIONS = 3
SHORTEST_LEVEL = 3
"""How many runs must agree on each side of a step."""


class Timing(NamedTuple):
    """The quartiles of some repetitions, in nanoseconds. From low to high is the noise band."""

    low: float
    median: float
    high: float
    repetitions: int


class Step(NamedTuple):
    position: int
    """Of the first run at the new level."""
    ratio: float
    """The new level's time over the old level's."""


def timing(nanoseconds: Sequence[float]) -> Timing:
    ordered = sorted(nanoseconds)

    def quantile(fraction: float) -> float:
        index, weight = divmod(fraction * (len(ordered) - 1), 1)
        below, above = ordered[int(index)], ordered[min(int(index) + 1, len(ordered) - 1)]
        return float(f"{below + weight * (above - below):.6g}")

    return Timing(quantile(0.25), quantile(0.5), quantile(0.75), len(ordered))


def threshold(before: Timing, after: Timing) -> float:
    """The ratio of the slower median to the faster at which their noise bands part."""
    fast, slow = (before, after) if before.median <= after.median else (after, before)
    return max(1 + SMALLEST_CHANGE, fast.high / fast.median * slow.median / slow.low)


def find_steps(times: Sequence[float]) -> list[Step]:
    """Lasting changes of level. ruptures proposes them, and those within the noise are dropped."""
    if len(times) < 2 * SHORTEST_LEVEL:
        return []
    # Imported here, because they take a second and comparing two runs needs neither.
    import numpy as np
    import ruptures

    logs = np.log(times)
    # Differences between neighbours show the noise, and a few steps barely move their median.
    gaps = np.abs(np.diff(logs))
    usual = gaps[gaps <= 5 * np.median(gaps)]
    sigma = max(math.sqrt(float(np.mean(usual**2)) / 2), 0.002)
    signal = (logs - logs.mean()) / sigma

    def split(start: int, end: int, **how: float) -> list[int]:
        search = ruptures.KernelCPD(kernel="linear", min_size=SHORTEST_LEVEL)
        return [start + int(edge) for edge in search.fit_predict(signal[start:end], **how)]

    edges = [0, *split(0, len(logs), pen=3 * math.log(len(logs)))]
    doubt = 4.5 * sigma * (1 + 4 / len(logs))  # A short series can understate its noise.

    while True:
        spans = list(itertools.pairwise(edges))
        levels = [float(np.median(logs[start:end])) for start, end in spans]
        shifts = [after - before for before, after in itertools.pairwise(levels)]
        strengths = [
            abs(shift)
            / max(math.log1p(SMALLEST_CHANGE), doubt * math.sqrt(1 / (b - a) + 1 / (c - b)))
            for shift, ((a, b), (_, c)) in zip(shifts, itertools.pairwise(spans), strict=True)
        ]
        if min(strengths, default=1) >= 1:
            return [Step(at, math.exp(s)) for at, s in zip(edges[1:-1], shifts, strict=True)]
        dropped = 1 + strengths.index(min(strengths))
        del edges[dropped]
        for i in (dropped - 1, dropped):  # Its neighbours were placed to suit it.
            if 0 < i < len(edges) - 1:
                edges[i] = split(edges[i - 1], edges[i + 1], n_bkps=1)[0]
