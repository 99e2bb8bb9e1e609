"""RMS errors of fp32 attention on a GPU against fp64, beside PyTorch's memory-efficient kernel.

PYTHONPATH=build/full/python python bench/fp32_error.py
"""

import itertools
from collections.abc import Callable

import reporting
import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

import tilewise

SHAPE = (1, 2048, 4)  # Batch, length and heads.
HEAD_SIZES = (64, 128, 256)
SPREADS = (1, 8)  # The standard deviation of the logits.
RESULTS = ("out", "d_q", "d_k", "d_v")
METHOD = "Relative RMS error against fp64, for each result in the case where ours compares worst."


def pytorch(backend: SDPBackend) -> Callable[..., Tensor]:
    def attend(*operands: Tensor) -> Tensor:
        q, k, v = (x.transpose(1, 2) for x in operands)
        with sdpa_kernel(backend):
            return torch.nn.functional.scaled_dot_product_attention(q, k, v).transpose(1, 2)

    return attend


def results(attend: Callable[..., Tensor], tensors: Tensor) -> list[Tensor]:
    """`tensors` stacks q, k, v and d_out."""
    operands = [x.clone().requires_grad_() for x in tensors[:3]]
    out = attend(*operands)
    return [out.detach(), *torch.autograd.grad(out, operands, tensors[3])]


def main() -> None:
    path = reporting.parser(__doc__).parse_args().json
    torch.manual_seed(0)
    errors: dict[str, dict[str, list[float]]] = {name: {} for name in RESULTS}
    for head_size, spread in itertools.product(HEAD_SIZES, SPREADS):
        tensors = torch.randn(4, *SHAPE, head_size, device="cuda")
        tensors[0] *= spread
        exact = results(pytorch(SDPBackend.MATH), tensors.double())
        ours = results(tilewise.attention, tensors)
        theirs = results(pytorch(SDPBackend.EFFICIENT_ATTENTION), tensors)
        for name, truth, *found in zip(RESULTS, exact, ours, theirs, strict=True):
            title = f"{name}, at D = {head_size} and a standard deviation of {spread}"
            errors[name][title] = [((x - truth).norm() / truth.norm()).item() for x in found]
    report = reporting.Report("fp32_error", METHOD, path)
    for cases in errors.values():
        title, (our_error, their_error) = max(cases.items(), key=lambda x: x[1][0] / x[1][1])
        report.add(title, {"tilewise": {"error": our_error}, "efficient": {"error": their_error}})


if __name__ == "__main__":
    main()
