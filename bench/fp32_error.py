"""RMS errors of fp32 attention on a GPU against fp64, beside PyTorch's memory-efficient kernel.

PYTHONPATH=build/full/python python bench/fp32_error.py
"""

import functools
import itertools

import reporting
import torch
from against_fp64 import RESULTS, Attention, pytorch, relative_errors
from torch.nn.attention import SDPBackend

import tilewise

SHAPE = (1, 2048, 4)  # Batch, length and heads.
HEAD_SIZES = (64, 128, 256)
SPREADS = (1, 8)  # The standard deviation of the logits.
CONTENDERS: dict[str, Attention] = {
    "tilewise": tilewise.attention,
    "efficient": functools.partial(pytorch, SDPBackend.EFFICIENT_ATTENTION),
}
METHOD = "Relative RMS error against fp64, for each result in the case where ours compares worst."


def main() -> None:
    path = reporting.parser(__doc__).parse_args().json
    torch.manual_seed(0)
    errors: dict[str, dict[str, list[float]]] = {name: {} for name in RESULTS}
    for head_size, spread in itertools.product(HEAD_SIZES, SPREADS):
        tensors = torch.randn(4, *SHAPE, head_size, device="cuda")
        tensors[0] *= spread
        found = relative_errors(CONTENDERS, tensors[:3].unbind(), tensors[3])
        for name, *pair in zip(RESULTS, found["tilewise"], found["efficient"], strict=True):
            title = f"{name}, at D = {head_size} and a standard deviation of {spread}"
            errors[name][title] = pair
    report = reporting.Report("fp32_error", METHOD, path)
    for cases in errors.values():
        title, (our_error, their_error) = max(cases.items(), key=lambda x: x[1][0] / x[1][1])
        report.add(title, {"tilewise": {"error": our_error}, "efficient": {"error": their_error}})


if __name__ == "__main__":
    main()
