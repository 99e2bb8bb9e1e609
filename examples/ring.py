"""Causal attention over one sequence that is spread across processes, forward and backward.

    torchrun --nproc-per-node 2 examples/ring.py

Each process takes a GPU if there are enough of them. The result is checked against one process.
"""

import os

import torch
import torch.distributed as dist

import tilewise
from tilewise.distributed import gather, ring_attention, shard


def main() -> None:
    if torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"]):
        # Every supported GPU takes fp16. A T4 has no bf16.
        device, dtype, transport = f"cuda:{os.environ['LOCAL_RANK']}", torch.float16, "nccl"
        torch.cuda.set_device(device)
    else:
        device, dtype, transport = "cpu", torch.float32, "gloo"
    dist.init_process_group(transport)

    # A model would shard its tokens and positions, and never hold the whole of q, k or v.
    torch.manual_seed(0)
    whole = torch.randn(3, 1, 512 * dist.get_world_size(), 4, 64).to(device, dtype)
    q, k, v = (shard(x).requires_grad_() for x in whole)
    out = ring_attention(q, k, v, causal=True)
    gradients = torch.autograd.grad(out.square().sum(), (q, k, v))

    found = torch.stack([gather(x) for x in (out, *gradients)])
    alone = tilewise.attention(*whole.requires_grad_(), causal=True)
    expected = torch.cat([alone[None], *torch.autograd.grad(alone.square().sum(), whole)]).detach()
    error = float((found - expected).abs().max() / expected.abs().max())
    if dist.get_rank() == 0:
        print(f"{dist.get_world_size()} processes over {transport} differ from one by {error:.1e}")
    dist.destroy_process_group()
    if not error < 4 * torch.finfo(dtype).eps + 16 * torch.finfo(torch.float32).eps:
        raise SystemExit("The difference is larger than rounding can explain")


if __name__ == "__main__":
    main()
