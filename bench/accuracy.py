"""The gate that a result passes before it is timed.

The largest error alone is a weak check: the outputs of long rows are so small that zeroing them can
stay under any limit that the short rows allow. So the gate also bounds the relative RMS error, and
the bias, which is the part of the error that is a multiple of the exact result.
"""

from typing import NamedTuple

import torch
from torch import Tensor


class Limits(NamedTuple):
    rms: float
    bias: float


# By the narrowest type that the softmax weights pass through. Rounding them leaves an RMS error of
# about a third of an epsilon, and no bias. The RMS limits also admit unfused attention, which
# rounds the scores. In fp32 the sums are no wider than the inputs, so the error grows with length.
LIMITS = {
    torch.float8_e4m3fn: Limits(rms=2**-4, bias=2**-7),
    torch.bfloat16: Limits(rms=2**-5, bias=2**-8),
    torch.float16: Limits(rms=2**-8, bias=2**-10),
    torch.float32: Limits(rms=2**-15, bias=2**-15),
}
# No element may be further off than this many times the RMS limit, in units of the largest value.
OUTLIER = 8


class WrongResult(Exception):
    pass


def check(found: Tensor, exact: Tensor, dtype: torch.dtype) -> float:
    """Returns the largest error, or raises WrongResult. The last axis is a row of one head."""
    error = found.double() - exact
    # A few large rows, such as the first ones under a causal mask, must not outweigh the rest.
    norms = exact.norm(dim=-1, keepdim=True)
    weights = norms.clamp(min=norms[norms > 0].median()) ** -2
    energy = (weights * exact**2).sum()
    largest = float(error.abs().max())
    limits = LIMITS[dtype]
    for measure, value, limit in (
        ("largest error", largest, OUTLIER * limits.rms * float(exact.abs().max())),
        ("relative RMS error", float(((weights * error**2).sum() / energy).sqrt()), limits.rms),
        ("relative bias", float((weights * error * exact).sum() / energy), limits.bias),
    ):
        if not abs(value) <= limit:
            raise WrongResult(f"its {measure} is {value:.3g}; expected at most {limit:.3g}")
    return largest
