"""One head of 1,048,576 tokens on a GPU: its time, its error, and all the memory that it takes."""

import time

import accuracy
import torch

import tilewise

LENGTH = 1 << 20
HEAD_SIZE = 128


def used_bytes() -> int:
    """By the driver's count, so that memory taken behind PyTorch's back shows too."""
    torch.cuda.synchronize()
    free, total = torch.cuda.mem_get_info()
    return total - free


def main() -> None:
    q, k, v = torch.randn(3, 1, LENGTH, 1, HEAD_SIZE, device="cuda", dtype=torch.float16)
    operands = 4 * q.nbytes
    for causal in (False, True):
        torch.cuda.empty_cache()
        before = used_bytes()
        start = time.perf_counter()
        out = tilewise.attention(q, k, v, causal=causal)
        extra = used_bytes() - before - out.nbytes
        seconds = time.perf_counter() - start
        weights = (k[0, :, 0].double() @ q[0, -1, 0].double() / HEAD_SIZE**0.5).softmax(0)
        error = accuracy.check(out[0, -1, 0], weights @ v[0, :, 0].double(), torch.float16)
        print(
            f"{torch.cuda.get_device_name()}, causal={causal}: {seconds:.2f} s, error {error:.1e}; "
            f"{operands >> 20} MiB of inputs and output, and {extra / operands:.2%} more"
        )
        del out, weights


if __name__ == "__main__":
    main()
