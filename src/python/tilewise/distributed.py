"""Context parallelism: attention over a sequence that is spread across a process group.

The sequence is cut into two chunks for each of N ranks, and rank r holds chunks r and 2N - 1 - r.
So under a causal mask every rank has the same work at every step. This is ring attention with
zigzag sharding: KV blocks travel round the ring, and each rank computes on one while it receives
the next. In the backward pass dK and dV follow one step behind, and end at the block's owner.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from . import ops  # noqa: F401  It registers the backward operator.
from ._attention import attention
from ._frameworks import torch_tensors
from ._inspect import explain
from ._keywords import DENSE, expect_operands, read_options
from ._merge import merge

__all__ = ["gather", "ring_attention", "shard"]

Group = dist.ProcessGroup | None


def _chunks_of(rank: int, ranks: int) -> tuple[int, int]:
    return rank, 2 * ranks - 1 - rank


def shard(x: Tensor, dim: int = 1, *, group: Group = None) -> Tensor:
    """This rank's part of a whole sequence: of its tokens, its positions, its labels or its q."""
    ranks = dist.get_world_size(group)
    if x.shape[dim] % (2 * ranks):
        raise ValueError(f"x has length {x.shape[dim]}; expected a multiple of {2 * ranks}")
    chunks = x.tensor_split(2 * ranks, dim)
    return torch.cat([chunks[i] for i in _chunks_of(dist.get_rank(group), ranks)], dim)


def gather(x: Tensor, dim: int = 1, *, group: Group = None) -> Tensor:
    """The whole sequence, from every rank's part. No gradient flows through it."""
    x = x.detach().contiguous()
    parts = [torch.empty_like(x) for _ in range(dist.get_world_size(group))]
    with torch.cuda.device_of(x):  # type: ignore[no-untyped-call]
        dist.all_gather(parts, x, group)
    early, late = zip(*(part.tensor_split(2, dim) for part in parts), strict=True)
    return torch.cat([*early, *reversed(late)], dim)


class _Pair(NamedTuple):
    """One attention call: a chunk of this rank's queries, and a chunk of the current KV block."""

    rows: slice
    keys: slice
    options: dict[str, Any]


class _Ring:
    def __init__(self, group: Group, length: int, options: dict[str, Any]) -> None:
        self.group, self.chunk, self.options = group, length // 2, options
        self.rank, self.ranks = dist.get_rank(group), dist.get_world_size(group)
        self.halves = slice(0, self.chunk), slice(self.chunk, length)

    def send_and_receive(self, block: list[Tensor]) -> Callable[[], list[Tensor]]:
        """Starts to send `block` to the next rank, and to receive the previous rank's. Returns a
        function that waits for both, and returns the received block."""
        if self.ranks == 1:
            return lambda: block
        members = dist.get_process_group_ranks(self.group or dist.group.WORLD)
        after, before = members[(self.rank + 1) % self.ranks], members[self.rank - 1]
        arriving = [torch.empty_like(x) for x in block]
        sends = [dist.P2POp(dist.isend, x, after, self.group) for x in block]
        receives = [dist.P2POp(dist.irecv, x, before, self.group) for x in arriving]
        # NCCL hangs if batched transfers start while another device is current.
        with torch.cuda.device_of(block[0]):  # type: ignore[no-untyped-call]
            transfers = dist.batch_isend_irecv(sends + receives)

        def wait() -> list[Tensor]:
            for transfer in transfers:
                transfer.wait()
            sends.clear()  # They kept the sent block alive during the transfer.
            return arriving

        return wait

    def steps(self, k: Tensor, v: Tensor) -> Iterator[tuple[Tensor, Tensor, list[_Pair]]]:
        """Each rank's k and v in turn, starting with our own, and the calls to make on them."""
        block = [k.contiguous(), v.contiguous()]
        for step in range(self.ranks):
            arrival = self.send_and_receive(block) if step + 1 < self.ranks else None
            yield block[0], block[1], list(self.pairs((self.rank - step) % self.ranks))
            if arrival is not None:
                block = arrival()

    def pairs(self, owner: int) -> Iterator[_Pair]:
        """The calls on `owner`'s KV block, leaving out those in which no query sees a key."""
        left, right = self.options["window"] or (None, None)
        right = 0 if self.options["causal"] else right
        for rows, i in zip(self.halves, _chunks_of(self.rank, self.ranks), strict=True):
            for keys, j in zip(self.halves, _chunks_of(owner, self.ranks), strict=True):
                nearest = (abs(i - j) - 1) * self.chunk + 1
                reach = left if j < i else right
                if i != j and reach is not None and nearest > reach:
                    continue
                options = {**self.options, "q_offset": (i - j) * self.chunk}
                if i != j:
                    options["sinks"] = None  # Only the diagonal call counts a row's sink.
                if options["seed"] is not None:
                    options["seed"] = options["seed"] + 2 * self.ranks * i + j
                yield _Pair(rows, keys, options)


class _RingAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, sinks: Any, ring: _Ring) -> Tensor:
        wide = torch.promote_types(q.dtype, torch.float32)
        parts: dict[int, list[tuple[Tensor, Tensor]]] = {half.start: [] for half in ring.halves}
        for k_block, v_block, pairs in ring.steps(k, v):
            for rows, keys, options in pairs:
                operands = q[:, rows], k_block[:, keys], v_block[:, keys]
                result = attention(*operands, out_dtype=wide, return_lse=True, **options)
                parts[rows.start].append(result)
            for results in parts.values():
                if len(results) > 1:
                    results[:] = [merge(*zip(*results, strict=True))]
        outs, lses = zip(*(results[0] for results in parts.values()), strict=True)
        out = torch.cat([x.to(q.dtype) for x in outs], 1)
        ctx.save_for_backward(q, k, v, out, torch.cat(lses, 2))
        ctx.ring = ring
        return out

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, out, lse = ctx.saved_tensors
        wide = lse.dtype
        d_q, d_k, d_v = (x.new_zeros(x.shape, dtype=wide) for x in (q, k, v))
        d_sinks = q.new_zeros(q.shape[2], dtype=torch.float32) if ctx.needs_input_grad[3] else None
        arrival = None
        for k_block, v_block, pairs in ctx.ring.steps(k, v):
            partials = []
            for rows, keys, options in pairs:
                operands = q[:, rows], k_block[:, keys], v_block[:, keys]
                given = read_options(torch_tensors, q, out_dtype=wide, **options)
                gradients = torch.ops.tilewise.attention_backward(
                    d_out[:, rows], None, *operands, out[:, rows], lse[..., rows], False, **given
                )
                d_q[:, rows] += gradients[0]
                partials.append((keys, gradients[1], gradients[2]))
                if d_sinks is not None and "sinks" in given:
                    d_sinks += gradients[4]
            if arrival is not None:
                d_k, d_v = arrival()
            for keys, partial_d_k, partial_d_v in partials:
                d_k[:, keys] += partial_d_k
                d_v[:, keys] += partial_d_v
            arrival = ctx.ring.send_and_receive([d_k, d_v])
        assert arrival is not None
        return *(x.to(q.dtype) for x in (d_q, *arrival())), d_sinks, None


def ring_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    causal: bool = False,
    window: tuple[int | None, int | None] | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    alibi_slopes: Tensor | None = None,
    sinks: Tensor | None = None,
    dropout: float = 0.0,
    deterministic: bool = False,
    backend: str = "auto",
    group: Group = None,
) -> Tensor:
    """`tilewise.attention` of a sequence with itself, from each rank's `shard` of q, k and v.

    Every rank of the group must call it, with equal shapes and options, and later run its backward
    pass. It returns the rank's shard of the output. The gradient of `sinks` covers this rank's
    rows only, so sum it over the group like any other parameter's.
    """
    expect_operands(torch_tensors, q, k, v, DENSE, DENSE)
    if not q.shape[1] == k.shape[1] == v.shape[1] or q.shape[1] % 2 or q.shape[1] == 0:
        raise ValueError(
            f"q, k and v have lengths {q.shape[1]}, {k.shape[1]} and {v.shape[1]}; "
            "expected one that is even and not 0, as shard() gives"
        )
    q, k, v, _ = torch_tensors.autocast(q, k, v, None)
    options: dict[str, Any] = {
        "causal": causal,
        "window": window,
        "scale": scale,
        "softcap": softcap,
        "alibi_slopes": alibi_slopes,
        "sinks": sinks,
        "dropout": dropout,
        "seed": torch.randint(2**62, (), device=q.device) if dropout else None,
        "deterministic": deterministic or torch.are_deterministic_algorithms_enabled(),
        "backend": backend,
    }
    explain(q, k, v, **options)  # Bad arguments fail here, before any transfer is under way.
    ring = _Ring(group, q.shape[1], options)
    out: Tensor = _RingAttention.apply(q, k, v, sinks, ring)  # type: ignore[no-untyped-call]
    return out
