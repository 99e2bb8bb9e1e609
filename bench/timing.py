"""The timing method of docs/performance.md."""

import time
from collections.abc import Callable, Mapping

import torch

ROUNDS = 4
BURST = 5
REST_SECONDS = 0.1
REST_PER_BUSY_SECOND = 20
SUSTAINED_SECONDS = 0.25
HEAD_START_CYCLES = 1_000_000
EAGER_ROUNDS = range(6, 61)
EAGER_SECONDS = 0.6

Measure = Callable[[], list[float]]


def method(rounds: int, *, sustained: bool = False) -> str:
    rest = (
        f"a rest of {REST_SECONDS} s (between graph replays, at most {REST_PER_BUSY_SECOND} times "
        "as long as the last burst)"
    )
    before = f"{SUSTAINED_SECONDS} s of the contender's own work" if sustained else rest
    return (
        f"One process. {rounds} rounds in alternating order, each {before} and then a burst of "
        f"{BURST} timed calls. On a GPU a call is a graph replay between events, after evicting "
        "L2, which for decoding is left clean. A whole model's step is eager instead, and is timed "
        "on the host: the contenders take single steps in turn, with no rest, for "
        f"{EAGER_SECONDS} s and {EAGER_ROUNDS[0]} to {EAGER_ROUNDS[-1]} rounds."
    )


class Timer:
    def __init__(
        self, device: torch.device, *, clean_l2: bool = False, eager: bool = False
    ) -> None:
        """Eviction leaves L2 full of lines to write back, which a call that is bound by memory
        would pay for. `clean_l2` replaces them with lines that were only read. An `eager` call is
        timed on the host, and must itself wait for the device."""
        self._clean_l2, self._eager = clean_l2, eager
        self._on_gpu = device.type != "cpu" and not eager
        self._captured: list[Callable[[], object]] = []
        self._more_than_l2 = torch.empty(
            256 << 20 if self._on_gpu else 0, dtype=torch.uint8, device=device
        )

    def prepare(self, call: Callable[[], object]) -> Measure:
        """Returns a function that times one burst of `call`, in seconds. `call` has run before."""
        if self._eager:
            return lambda: [_time_on_host(call)]
        if not self._on_gpu:
            return lambda: [_time_on_host(call) for _ in range(BURST)]
        graph = torch.cuda.CUDAGraph()
        # Autograd runs a backward pass on the stream of its forward pass, so that is the one to
        # capture. The default stream cannot be.
        stream = torch.cuda.current_stream()
        on_default = stream == torch.cuda.default_stream()
        with torch.cuda.graph(graph, stream=None if on_default else stream):
            call()
        self._captured.append(call)  # A graph does not keep alive the tensors that it reads.
        return lambda: self._time_replays(graph)

    def compare(
        self, contenders: Mapping[str, Measure], rounds: int = ROUNDS, *, sustained: bool = False
    ) -> dict[str, list[float]]:
        """Every repetition of each contender.

        A power-limited card's speed depends on what it just ran, so each burst follows a rest,
        and the order is reversed in every other round. A short burst draws little energy, and needs
        only a short rest. If `sustained`, each follows the contender's own work instead.
        """
        if self._eager:
            return _in_turn(contenders, max(rounds, EAGER_ROUNDS.start))
        seconds: dict[str, list[float]] = {name: [] for name in contenders}
        rest = REST_SECONDS
        for round_index in range(rounds):
            for name in list(contenders)[:: -1 if round_index % 2 else 1]:
                end = time.perf_counter() + SUSTAINED_SECONDS
                while sustained and time.perf_counter() < end:
                    contenders[name]()
                time.sleep(0 if sustained else rest)
                start = time.perf_counter()
                seconds[name] += contenders[name]()
                if self._on_gpu:
                    rest = min(REST_SECONDS, REST_PER_BUSY_SECOND * (time.perf_counter() - start))
        return seconds

    def _time_replays(self, graph: torch.cuda.CUDAGraph) -> list[float]:
        pairs = [(_event(), _event()) for _ in range(BURST)]
        # The card waits while the host enqueues the burst, so that no replay waits for the host.
        torch.cuda._sleep(HEAD_START_CYCLES)  # type: ignore[no-untyped-call]
        for start, stop in pairs:
            self._more_than_l2.zero_()
            if self._clean_l2:
                self._more_than_l2.view(torch.float32).sum()
            start.record()
            graph.replay()
            stop.record()
        torch.cuda.synchronize()
        return [start.elapsed_time(stop) / 1e3 for start, stop in pairs]


def _in_turn(contenders: Mapping[str, Measure], fewest_rounds: int) -> dict[str, list[float]]:
    """A shared host's speed drifts by more, from one burst to the next, than contenders differ."""
    seconds: dict[str, list[float]] = {name: [] for name in contenders}
    end = time.perf_counter() + EAGER_SECONDS
    for done in range(1, EAGER_ROUNDS.stop):
        for name in list(contenders)[:: 1 if done % 2 else -1]:
            seconds[name] += contenders[name]()
        if done >= fewest_rounds and time.perf_counter() > end:
            break
    return seconds


def _event() -> torch.cuda.Event:
    return torch.cuda.Event(enable_timing=True)  # type: ignore[no-untyped-call]


def _time_on_host(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start
