"""RMS errors of fp32 attention on a GPU against fp64, beside PyTorch's memory-efficient kernel.

PYTHONPATH=build/full/python python bench/fp32_error.py
"""

import itertools
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

import tilewise

SHAPE = (1, 2048, 4)  # Batch, length and heads.
HEAD_SIZES = (64, 128, 256)
SPREADS = (1, 8)  # The standard deviation of the logits.
RESULTS = ("out", "d_q", "d_k", "d_v")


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
    torch.manual_seed(0)
    print(f"{torch.cuda.get_device_name()}: relative RMS error, Tilewise / PyTorch")
    for head_size, spread in itertools.product(HEAD_SIZES, SPREADS):
        tensors = torch.randn(4, *SHAPE, head_size, device="cuda")
        tensors[0] *= spread
        exact = results(pytorch(SDPBackend.MATH), tensors.double())
        ours = results(tilewise.attention, tensors)
        theirs = results(pytorch(SDPBackend.EFFICIENT_ATTENTION), tensors)
        cells = (
            f"{name} " + " / ".join(f"{(x - truth).norm() / truth.norm():.1e}" for x in found)
            for name, truth, *found in zip(RESULTS, exact, ours, theirs, strict=True)
        )
        print(f"D = {head_size:3}, spread {spread}", *cells, sep="    ")


if __name__ == "__main__":
    main()
