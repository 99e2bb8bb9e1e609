"""The timing method of docs/performance.md."""

import time
from collections.abc import Callable, Mapping

import torch

ROUNDS = 4
BURST = 5
REST_SECONDS = 0.1
METHOD = (
    f"One process. {ROUNDS} rounds in alternating order, each a rest of {REST_SECONDS} s and then "
    f"{BURST} timed calls. On a GPU a call is a graph replay between events, after evicting L2."
)

Measure = Callable[[], list[float]]


class Timer:
    def __init__(self, device: torch.device) -> None:
        self._on_gpu = device.type != "cpu"
        self._more_than_l2 = torch.empty(
            256 << 20 if self._on_gpu else 0, dtype=torch.uint8, device=device
        )

    def prepare(self, call: Callable[[], object]) -> Measure:
        """Returns a function that times one burst of `call`, in seconds. `call` has run before."""
        if not self._on_gpu:
            return lambda: [_time_on_host(call) for _ in range(BURST)]
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            call()
        return lambda: self._time_replays(graph)

    def compare(self, contenders: Mapping[str, Measure]) -> dict[str, list[float]]:
        """Every repetition of each contender.

        A power-limited card's speed depends on what it just ran, so each burst follows a rest,
        and the order is reversed in every other round.
        """
        seconds: dict[str, list[float]] = {name: [] for name in contenders}
        for round_index in range(ROUNDS):
            for name in list(contenders)[:: -1 if round_index % 2 else 1]:
                time.sleep(REST_SECONDS)
                seconds[name] += contenders[name]()
        return seconds

    def _time_replays(self, graph: torch.cuda.CUDAGraph) -> list[float]:
        pairs = [(_event(), _event()) for _ in range(BURST)]
        for start, stop in pairs:
            self._more_than_l2.zero_()
            start.record()
            graph.replay()
            stop.record()
        torch.cuda.synchronize()
        return [start.elapsed_time(stop) / 1e3 for start, stop in pairs]


def _event() -> torch.cuda.Event:
    return torch.cuda.Event(enable_timing=True)  # type: ignore[no-untyped-call]


def _time_on_host(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start
