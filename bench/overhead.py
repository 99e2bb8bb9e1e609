"""What an eager call costs when there is next to nothing to compute, beside PyTorch's own."""

import statistics
import time
from collections.abc import Callable

import accuracy
import torch
from timing import BURST, Timer

import tilewise

CALLS = 200
ROUNDS = 8


def seconds_per_call(call: Callable[[], torch.Tensor]) -> float:
    start = time.perf_counter()
    for _ in range(CALLS - 1):
        call()
    call().cpu()  # Waits for the device.
    return (time.perf_counter() - start) / CALLS


def main() -> None:
    on_gpu = torch.cuda.is_available()
    q, k, v = torch.randn(3, 1, 16, 1, 64, device="cuda" if on_gpu else "cpu", dtype=torch.float16)
    heads_first = [x.transpose(1, 2) for x in (q, k, v)]
    calls: dict[str, Callable[[], torch.Tensor]] = {
        "PyTorch": lambda: torch.nn.functional.scaled_dot_product_attention(*heads_first),
        "tilewise.attention": lambda: tilewise.attention(q, k, v),
        "tilewise.sdpa": lambda: tilewise.sdpa(*heads_first),
    }
    exact = torch.nn.functional.scaled_dot_product_attention(*(x.double() for x in heads_first))
    for call in calls.values():  # With one head, the two layouts are the same.
        accuracy.check(call().reshape(exact.shape), exact, torch.float16)

    def burst(call: Callable[[], torch.Tensor]) -> Callable[[], list[float]]:
        return lambda: [seconds_per_call(call) for _ in range(BURST)]

    seconds = Timer(q.device).compare({name: burst(call) for name, call in calls.items()}, ROUNDS)
    print(f"PyTorch {torch.__version__} on", torch.cuda.get_device_name() if on_gpu else "the CPU")
    for name, times in seconds.items():
        median = statistics.median(times)
        ratio = median / statistics.median(seconds["PyTorch"])
        print(f"{name:<20}{median * 1e6:6.1f} us  {ratio:.2f}x")


if __name__ == "__main__":
    main()
