"""Attention across gloo processes on loopback gives what one process gives."""

import contextlib
import datetime
import multiprocessing
import os

import pytest
import torch
import torch.distributed as dist
from handover import never_hands_over, warns_once
from torch.autograd import grad
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.distributed.tensor.experimental import context_parallel
from torch.distributed.tensor.experimental._attention import _cp_options
from torch.nn import functional
from unfused import assert_close, leaves, unfused

import tilewise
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
    for d_sinks in gradients[3:]:
        dist.all_reduce(d_sinks, group=group)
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


def transfers_run_on_the_tensors_device(group):
    """NCCL needs that. Without two GPUs, this can only check that the device is asked for."""
    current, transfers = [], []

    @contextlib.contextmanager
    def device_of(x):
        current.append(x.device)
        yield
        current.pop()

    def checked(function):
        return lambda *arguments: transfers.append(bool(current)) or function(*arguments)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.cuda, "device_of", device_of)
        for name in ("batch_isend_irecv", "all_gather"):
            patch.setattr(dist, name, checked(getattr(dist, name)))
        (x,) = leaves((1, 2, 1, 8))
        gather(*grad(ring_attention(x, x, x, group=group).sum(), x), group=group)
    assert transfers
    assert all(transfers)


def rings():
    # All four; two whose ranks in the group are not their global ones; and each by itself.
    pair, alone = dist.new_subgroups_by_enumeration([[0, 2], [1, 3]])[0], dist.new_subgroups(1)[0]
    for group in (None, pair, alone):
        for case in CASES:
            matches_one_process(group, *case)
        drops_the_same_weights_in_both_passes(group)
        every_step_has_the_same_work_on_every_rank(group)
        refuses_what_cannot_be_sharded(group)
        transfers_run_on_the_tensors_device(group)


# With Dv unlike D, PyTorch chooses its math backend: the only one that shards on the CPU in 2.11.
DV = 4


def sharded_sdpa_matches(mesh, placements, mask_placements=None, mask_shape=None, heads=(8, 4)):
    torch.manual_seed(0)
    whole = leaves(
        (4, heads[0], 6, 8), (4, heads[1], 6, 8), (4, heads[1], 6, DV), dtype=torch.float64
    )
    mask = None if mask_shape is None else torch.rand(mask_shape) < 0.8
    expected = functional.scaled_dot_product_attention(*whole, mask, enable_gqa=True)

    parts = [distribute_tensor(x.detach(), mesh, placements).requires_grad_() for x in whole]
    mask = None if mask is None else distribute_tensor(mask, mesh, mask_placements)
    out = tilewise.sdpa(*parts, mask, enable_gqa=True)
    gradients = grad(out, parts, out.detach())
    assert_close(
        [x.full_tensor() for x in (out, *gradients)],
        [expected, *grad(expected, whole, expected.detach())],
    )
    return out


def dtensors_that_need_no_communication():
    line, square = init_device_mesh("cpu", (4,)), init_device_mesh("cpu", (2, 2))
    batch, head, replicated = Shard(0), Shard(1), Replicate()
    with never_hands_over():
        for mesh, placements, *mask in [
            (line, (head,)),
            (line, (batch,)),
            (line, (replicated,)),
            (square, (head, head)),
            (line, (head,), (replicated,), (6, 6)),
            (square, (batch, head), (batch, replicated), (4, 1, 6, 6)),
        ]:
            assert sharded_sdpa_matches(mesh, placements, *mask).placements == placements


def dtensors_that_need_communication():
    """In each case a rank lacks keys that its queries need, or holds too much of the mask."""
    mesh = init_device_mesh("cpu", (2,))
    for case in [
        {"placements": [Shard(2)], "heads": (4, 4)},
        {"placements": [Shard(0)], "mask_placements": [Replicate()], "mask_shape": (4, 1, 6, 6)},
    ]:
        with warns_once("is a DTensor"):
            sharded_sdpa_matches(mesh, **case)
    # One rank holds the only KV head. PyTorch 2.11 raises for this on the CPU.
    q, k = (distribute_tensor(torch.ones(1, h, 6, 8), mesh, [Shard(1)]) for h in (4, 1))
    with warns_once("is a DTensor"), contextlib.suppress(RuntimeError):
        tilewise.sdpa(q, k, k, enable_gqa=True)


def context_parallelism():
    mesh = init_device_mesh("cpu", (2,))
    _cp_options.enable_load_balance = False
    torch.manual_seed(0)
    whole = [torch.randn(1, 2, 64, size) for size in (8, 8, DV)]
    expected = functional.scaled_dot_product_attention(*whole).chunk(2, 2)[dist.get_rank()]
    for installed in (functional.scaled_dot_product_attention, tilewise.sdpa):
        with warns_once("context_parallel|DTensor"), pytest.MonkeyPatch.context() as patch:
            patch.setattr(functional, "scaled_dot_product_attention", installed)
            inputs = [x.clone() for x in whole]
            with context_parallel(mesh, buffers=inputs, buffer_seq_dims=[2] * 3):
                own = installed is not tilewise.sdpa
                sdpa = tilewise.sdpa if own else functional.scaled_dot_product_attention
                assert_close(sdpa(*inputs), expected)


def member(rank, ranks, store, scenario):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    timeout = datetime.timedelta(minutes=3)
    dist.init_process_group("gloo", f"file://{store}", timeout, world_size=ranks, rank=rank)
    scenario()
    dist.barrier()
    dist.destroy_process_group()


@pytest.mark.parametrize(
    ("scenario", "ranks"),
    [
        (rings, 4),
        (dtensors_that_need_no_communication, 4),
        (dtensors_that_need_communication, 2),
        (context_parallelism, 2),
    ],
)
def test_several_processes_match_one(tmp_path, scenario, ranks):
    # The fork server imports these once, for all the ranks of all the scenarios.
    multiprocessing.set_forkserver_preload(
        ["pytest", "torch._dynamo", "torch.distributed.tensor.experimental"]
    )
    arguments = ranks, tmp_path / "store", scenario
    torch.multiprocessing.start_processes(member, arguments, ranks, start_method="forkserver")
