"""What a call costs the host when there is next to nothing to compute, beside PyTorch's own."""

import contextlib
import functools
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import accuracy
import torch
from reporting import Report, parser, timed
from timing import Timer
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

import tilewise
from tilewise import flash_attn, flash_attn_3

CALLS = 10
ROUNDS = 60
TOKENS = 16


class Entry(NamedTuple):
    """An entry point, and how it wants q, k and v, given one head of TOKENS rows."""

    function: Callable[..., Any]
    leading_shape: tuple[int, ...]
    context: Callable[[], Any] = contextlib.nullcontext


def entries(device: torch.device) -> dict[str, Entry]:
    starts = torch.tensor([0, TOKENS], dtype=torch.int32, device=device)
    heads_first, rows_first = (1, 1, TOKENS), (1, TOKENS, 1)
    return {
        "PyTorch": Entry(scaled_dot_product_attention, heads_first),
        "attention": Entry(tilewise.attention, rows_first),
        "attention_varlen": Entry(
            lambda q, k, v: tilewise.attention_varlen(q, k, v, starts, starts, TOKENS, TOKENS),
            (TOKENS, 1),
        ),
        "sdpa": Entry(tilewise.sdpa, heads_first),
        "patch()": Entry(scaled_dot_product_attention, heads_first, tilewise.patch),
        "flash_attn": Entry(flash_attn.flash_attn_func, rows_first),
        "flash_attn_3": Entry(flash_attn_3.flash_attn_func, rows_first),
    }


def checked_call(
    entry: Entry, operands: Tensor, *, trains: bool, compiled: bool
) -> Callable[[], Tensor]:
    """`operands` holds q, k, v and d_out. The call returns out, or d_v."""

    def run(function: Callable[..., Tensor], leaves: list[Tensor], d_out: Tensor) -> Tensor:
        out = function(*leaves)
        return torch.autograd.grad(out, leaves, d_out)[2] if trains else out

    def bind(
        function: Callable[..., Tensor], values: Tensor, shape: tuple[int, ...]
    ) -> Callable[[], Tensor]:
        *leaves, d_out = (x.reshape(*shape, -1).clone() for x in values)
        return functools.partial(run, function, [x.requires_grad_(trains) for x in leaves], d_out)

    function = torch.compile(entry.function, fullgraph=True) if compiled else entry.function
    call = bind(function, operands, entry.leading_shape)
    exact = bind(scaled_dot_product_attention, operands.double(), (1, 1, TOKENS))()
    with entry.context():
        accuracy.check(call().reshape(exact.shape), exact, operands.dtype)
    return call


def burst(entry: Entry, call: Callable[[], Tensor]) -> list[float]:
    with entry.context():
        call()  # Warms the host's caches, which the last entry has filled.
        start = time.perf_counter()
        for _ in range(CALLS):
            call()
        seconds = time.perf_counter() - start
        call().cpu()  # Leaves the device idle for the next entry.
        return [seconds / CALLS]


def main() -> None:
    method = f"{ROUNDS} rounds in alternating order, each the host's mean time for {CALLS} calls."
    report = Report("overhead", method, parser(__doc__).parse_args().json)
    on_gpu = torch.cuda.is_available()
    device = torch.device("cuda" if on_gpu else "cpu")
    print(f"PyTorch {torch.__version__} on", torch.cuda.get_device_name() if on_gpu else "the CPU")
    operands = torch.randn(4, TOKENS, 64, device=device, dtype=torch.bfloat16)
    for title, trains, compiled in [
        ("Eager, forward", False, False),
        ("Eager, forward and backward", True, False),
        ("Compiled, forward and backward", True, True),
    ]:
        bursts = {
            name: functools.partial(
                burst, entry, checked_call(entry, operands, trains=trains, compiled=compiled)
            )
            for name, entry in entries(device).items()
            if not compiled or name in ("PyTorch", "attention", "sdpa")
        }
        seconds = Timer(device, eager=True).compare(bursts, ROUNDS)
        theirs = seconds.pop("PyTorch")
        for name, ours in seconds.items():
            report.add(f"{title}, {name}", timed({"tilewise": ours, "PyTorch": theirs}))


if __name__ == "__main__":
    main()
