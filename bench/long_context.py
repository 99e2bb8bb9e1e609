"""One head of 524,288 tokens on a GPU: its time, its error, and all the memory that it takes."""

import time

import accuracy
import torch
from reporting import Report, parser

import tilewise

LENGTH = 1 << 19
HEAD_SIZE = 128


def used_bytes() -> int:
    """By the driver's count, so that memory taken behind PyTorch's back shows too."""
    torch.cuda.synchronize()
    free, total = torch.cuda.mem_get_info()
    return total - free


def main() -> None:
    method = "One eager call, timed on the host. Memory is by the driver's count."
    report = Report("long_context", method, parser(__doc__).parse_args().json)
    q, k, v = torch.randn(3, 1, LENGTH, 1, HEAD_SIZE, device="cuda", dtype=torch.float16)
    for causal in (False, True):
        torch.cuda.empty_cache()
        before = used_bytes()
        start = time.perf_counter()
        out = tilewise.attention(q, k, v, causal=causal)
        extra = used_bytes() - before - out.nbytes
        seconds = time.perf_counter() - start
        weights = (k[0, :, 0].double() @ q[0, -1, 0].double() / HEAD_SIZE**0.5).softmax(0)
        error = accuracy.check(out[0, -1, 0], weights @ v[0, :, 0].double(), torch.float16)
        title = f"{LENGTH:,} tokens, {'causal' if causal else 'no mask'}"
        facts = {"nanoseconds": [round(seconds * 1e9)], "error": error}
        report.add(title, {"tilewise": facts | {"extra_bytes": max(extra, 0)}})
        del out, weights


if __name__ == "__main__":
    main()
