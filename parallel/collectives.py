"""What workers exchange inside a block. These ops are opaque to the compiler, so a token count needs no new graph."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from .tokens import Tokens, tokens_of

# Takes q, k and v as [batch, heads, tokens, width], a mask of four dimensions, and whether precision is required.
Attend = Callable[[Tensor, Tensor, Tensor, Tensor | None, bool], Tensor]

JOINED, WHOLE = -1, -2  # keys that are all streams in turn, and keys that every rank has whole


class Context:
    """Of the block in progress. A worker runs one at a time."""

    mesh: DeviceMesh
    attend: Attend
    runs: tuple[tuple[int, ...], ...]  # of each stream
    own_mask: bool
    sent = 0  # bytes


class _Axis:
    def __init__(self, mesh: DeviceMesh, name: str) -> None:
        """A mesh leaves out the axes of one rank."""
        self.group: Any = mesh.get_group(name) if name in (mesh.mesh_dim_names or ()) else None
        self.size, self.rank = (1, 0) if self.group is None else (self.group.size(), self.group.rank())

    def gather(self, x: Tensor) -> Tensor:
        """Joined along the last dimension."""
        if self.size == 1:
            return x
        parts = [torch.empty_like(x, memory_format=torch.contiguous_format) for _ in range(self.size)]
        dist.all_gather(parts, x.contiguous(), self.group)
        Context.sent += x.nbytes * (self.size - 1)
        return torch.cat(parts, -1)

    def swap(self, x: Tensor) -> Tensor:
        """Entry i of dimension 0 goes to rank i, and that rank's comes back in its place."""
        x = x.contiguous()
        dist.all_to_all_single(out := torch.empty_like(x), x, group=self.group)
        Context.sent += x.nbytes * (self.size - 1) // self.size
        return out

    def pass_on(self, x: Tensor) -> tuple[Tensor, list[dist.Work]]:
        """Starts sending to the next rank. The previous rank's tensor is there once all the requests are done."""
        out = torch.empty_like(x)
        after, before = (dist.get_global_rank(self.group, (self.rank + step) % self.size) for step in (1, -1))
        Context.sent += x.nbytes
        both = [dist.P2POp(dist.isend, x, after, self.group), dist.P2POp(dist.irecv, out, before, self.group)]
        return out, dist.batch_isend_irecv(both)


@torch.library.custom_op("quench::tp_sum", mutates_args=())
def tp_sum(x: torch.Tensor) -> torch.Tensor:
    tp, out = _Axis(Context.mesh, "tp"), x.clone(memory_format=torch.contiguous_format)
    dist.all_reduce(out, group=tp.group)
    Context.sent += 2 * x.nbytes * (tp.size - 1) // tp.size
    return out


@torch.library.custom_op("quench::tp_gather", mutates_args=())
def tp_gather(x: torch.Tensor, size: int) -> torch.Tensor:
    return _Axis(Context.mesh, "tp").gather(x)


@torch.library.custom_op("quench::shared_attention", mutates_args=())
def shared_attention(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, mask: torch.Tensor | None, keys: int, precise: bool
) -> torch.Tensor:
    """Gives [batch, tokens, heads, width]. `keys` is the index of their stream, JOINED or WHOLE."""
    ring, ulysses, tp = (_Axis(Context.mesh, name) for name in ("ring", "ulysses", "tp"))
    if mask is not None and mask.shape[1] > 1:
        mask = mask.chunk(tp.size, 1)[tp.rank]
    if keys == WHOLE or ring.size * ulysses.size == 1:
        return Context.attend(q, k, v, mask, precise).transpose(1, 2).contiguous()
    tokens = tokens_of(sum(Context.runs, ()) if keys == JOINED else Context.runs[keys], ring.size * ulysses.size)
    if mask is not None:
        mask = _own_rows(mask, tokens, ring, ulysses)
    if ulysses.size > 1:
        together = q.shape == k.shape
        q, k, v = _by_heads(ulysses, q, k, v) if together else _by_heads(ulysses, q) + _by_heads(ulysses, k, v)
    if ring.size > 1:
        out = _round_the_ring(q, k, v, mask, tokens, ring)
    else:
        out = Context.attend(q, *_real_keys(k, v, mask, tokens, 0, 1), precise)
    if ulysses.size == 1:
        return out.transpose(1, 2).contiguous()
    out = ulysses.swap(out.unflatten(2, (ulysses.size, -1)).permute(2, 0, 3, 1, 4))
    return out.permute(1, 2, 0, 3, 4).contiguous().flatten(2, 3)


tp_sum.register_fake(lambda x: x.new_empty(x.shape))
tp_gather.register_fake(lambda x, size: x.new_empty((*x.shape[:-1], x.shape[-1] * size)))
shared_attention.register_fake(lambda q, k, v, *_: q.new_empty((q.shape[0], q.shape[2], q.shape[1], v.shape[3])))


def _by_heads(ulysses: _Axis, *tensors: Tensor) -> tuple[Tensor, ...]:
    """From all heads of some tokens to some heads of all the group's tokens, in one exchange."""
    joined = torch.stack([x.unflatten(1, (ulysses.size, -1)).permute(1, 3, 0, 2, 4) for x in tensors], 3)
    return ulysses.swap(joined).flatten(0, 1).permute(2, 1, 3, 0, 4).unbind()


@functools.lru_cache(maxsize=256)
def _places(tokens: Tokens, chunk: int, chunks: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """The positions of the tokens that one place in the ring has, and which of them are real."""
    positions, real = (each.view(chunks, -1)[chunk] for each in (tokens.positions, tokens.real))
    return positions.to(device), real.nonzero().flatten().to(device)


def _own_rows(mask: Tensor, tokens: Tokens, ring: _Axis, ulysses: _Axis) -> Tensor:
    """The mask for this rank's heads and queries, over all keys in the model's order."""
    if Context.own_mask:
        positions, real = _places(tokens, 0, 1, mask.device)
        gathered = ring.gather(ulysses.gather(mask))
        mask = mask.new_empty((*mask.shape[:3], tokens.total)).index_copy_(3, positions[real], gathered[..., real])
    if mask.shape[1] > 1:
        mask = mask.chunk(ulysses.size, 1)[ulysses.rank]
    return mask if mask.shape[2] == 1 else mask[:, :, _places(tokens, ring.rank, ring.size, mask.device)[0]]


def _real_keys(
    k: Tensor, v: Tensor, mask: Tensor | None, tokens: Tokens, chunk: int, chunks: int
) -> tuple[Tensor, Tensor, Tensor | None]:
    positions, real = _places(tokens, chunk, chunks, k.device)
    if len(real) < len(positions):
        k, v = k.index_select(2, real), v.index_select(2, real)
    return k, v, mask if mask is None or mask.shape[3] == 1 else mask[..., positions[real]]


def _round_the_ring(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, tokens: Tokens, ring: _Axis) -> Tensor:
    """Each rank's keys travel on while they are being used. The partial results are merged by log-sum-exp."""
    held, total = torch.stack([k, v]), None
    for step in range(ring.size):
        arriving, requests = ring.pass_on(held) if step < ring.size - 1 else (held, [])
        keys = _real_keys(held[0], held[1], mask, tokens, (ring.rank - step) % ring.size, ring.size)
        if keys[0].shape[2]:
            part, weight = _with_log_sum(q, *keys)
            if total is None:
                out, total = part.float(), weight
            else:
                out.lerp_(part.float(), torch.sigmoid(weight - total).unsqueeze(3))
                total = torch.logaddexp(total, weight)
        for request in requests:
            request.wait()
        held = arriving
    return out.to(q.dtype)


def _with_log_sum(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor]:
    """torch's public attention keeps the log-sum-exp to itself."""
    aten = torch.ops.aten
    if mask is not None:
        lowest = max(torch.finfo(q.dtype).min, -1e30)  # finite, as one rank's keys may all be masked
        mask = torch.where(mask, 0.0, lowest) if mask.dtype == torch.bool else mask.float().clamp(min=lowest)
        mask = mask.to(q.dtype)
    if q.device.type == "cpu":
        out, weight = aten._scaled_dot_product_flash_attention_for_cpu(q, k, v, attn_mask=mask)
    elif mask is None and _takes_flash(q, k, v):
        out, weight, *_ = aten._scaled_dot_product_flash_attention(q, k, v)
    else:
        if mask is not None:  # this kernel wants aligned rows, and does not broadcast
            keys = mask.shape[3]
            mask = torch.nn.functional.pad(mask, (0, -keys % 16))[..., :keys].expand(*q.shape[:3], k.shape[2])
        out, weight, *_ = aten._scaled_dot_product_efficient_attention(q, k, v, mask, True)
    return out, weight[:, :, : q.shape[2]].float()


def _takes_flash(q: Tensor, k: Tensor, v: Tensor) -> bool:
    cuda = torch.backends.cuda
    return cuda.can_use_flash_attention(cuda.SDPAParams(q, k, v, None, 0.0, False, False))
