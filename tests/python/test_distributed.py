"""A ring of gloo processes on loopback gives what one process gives."""

import datetime
import os

import pytest
import torch
import torch.distributed as dist
from torch.autograd import grad
from unfused import assert_close, leaves, unfused

from tilewise import distributed
from tilewise.distributed import gather, ring_attention, shard

CASES = [
    (torch.float64, {}),
    (torch.float64, {"causal": True}),
    (torch.float16, {"causal": True, "scale": 0.2}),
    (torch.float64, {"causal": True, "window": (7, None), "softcap": 2.0}),
    (torch.float64, {"window": (1, 6), "alibi_slopes": [0.5, 0.25, 0.125, 0.0625]}),
    (torch.float32, {"causal": True, "sinks": True}),
]


def matches_one_process(group, dtype, options):
    torch.manual_seed(0)
    *whole, d_out, sinks = leaves(
        (2, 48, 4, 8), (2, 48, 2, 8), (2, 48, 2, 5), (2, 48, 4, 5), 4, dtype=dtype
    )
    learned = [sinks] if "sinks" in options else []
    options = {**options, "sinks": sinks} if learned else options
    parts = [shard(x, group=group) for x in whole]
    out = ring_attention(*parts, group=group, **options)
    gradients = grad(out, parts + learned, shard(d_out, group=group))
    for share in gradients[3:]:
        dist.all_reduce(share, group=group)
    found = [*(gather(x, group=group) for x in (out, *gradients[:3])), *gradients[3:]]
    expected = unfused(*whole, **options)[0]
    assert_close(found, [expected, *grad(expected, whole + learned, d_out.double())])


def drops_the_same_weights_in_both_passes(group):
    torch.manual_seed(0)
    identity = shard(torch.eye(48)[None, :, None], group=group).requires_grad_()
    zeros = torch.zeros_like(identity)
    out = ring_attention(zeros, zeros, identity, dropout=0.5, group=group)
    weights, transposed = (
        gather(x, group=group)[0, :, 0] for x in (out, *grad(out, identity, identity))
    )
    assert_close(transposed, weights.T)
    blocks = (weights > 0).view(8, 6, 8, 6).transpose(1, 2).reshape(64, 36)
    assert 0.45 < blocks.float().mean() < 0.55
    assert len(blocks.unique(dim=0)) == 64


def every_step_has_the_same_work_on_every_rank(group):
    ring = distributed._Ring(group, 2, {"causal": True, "window": None, "seed": None})
    for owner in range(ring.ranks):
        assert sum(1 if pair.options["q_offset"] else 0.5 for pair in ring.pairs(owner)) == 2


def refuses_what_cannot_be_sharded(group):
    x = torch.ones(1, 3, 1, 8)
    with pytest.raises(ValueError, match=r"^x has length 3; expected a multiple of"):
        shard(x, group=group)
    with pytest.raises(ValueError, match=r"^q, k and v have lengths 3, 3 and 3"):
        ring_attention(x, x, x, group=group)
    with pytest.raises(ValueError, match=r"^softcap is -1"):
        ring_attention(*[x[:, :2]] * 3, softcap=-1, group=group)


def member(rank, store):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    timeout = datetime.timedelta(minutes=3)
    dist.init_process_group("gloo", f"file://{store}", timeout, world_size=4, rank=rank)
    # All four; two whose ranks in the group are not their global ones; and each by itself.
    pair, alone = dist.new_subgroups_by_enumeration([[0, 2], [1, 3]])[0], dist.new_subgroups(1)[0]
    for group in (None, pair, alone):
        for case in CASES:
            matches_one_process(group, *case)
        drops_the_same_weights_in_both_passes(group)
        every_step_has_the_same_work_on_every_rank(group)
        refuses_what_cannot_be_sharded(group)
    dist.barrier()
    dist.destroy_process_group()


def test_rings_of_four_two_and_one(tmp_path):
    torch.multiprocessing.spawn(member, (tmp_path / "store",), nprocs=4)
