"""Where a worker keeps a block's buffer: whole, or as a DTensor shard that FSDP2 gathers one block ahead."""

from __future__ import annotations

from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from .collectives import Context


class Whole:
    def __init__(self, buffer: torch.Tensor) -> None:
        self._buffer = buffer

    @property
    def nbytes(self) -> int:
        return self._buffer.untyped_storage().nbytes()

    def prefetch(self) -> None:
        pass

    def fetch(self) -> torch.Tensor:
        """The same storage every time, so views of it hold from one fetch to the next."""
        return self._buffer

    def release(self) -> None:
        pass


class Sharded(Whole):
    """FSDP2 shards float parameters along their rows, and packed planes are neither. So it gets the bytes as one."""

    def __init__(self, buffer: torch.Tensor, mesh: DeviceMesh) -> None:
        from torch.distributed.fsdp import fully_shard

        self._holder: Any = nn.Module()
        self._holder.words = nn.Parameter(buffer.view(torch.float32), requires_grad=False)
        fully_shard(self._holder, mesh=mesh)
        self._ranks, self._gathering = mesh.size(), None

    @property
    def nbytes(self) -> int:
        words = self._holder.words
        return (words.to_local() if hasattr(words, "to_local") else words).untyped_storage().nbytes()

    def prefetch(self) -> None:
        if self._gathering is None:
            Context.sent += self.nbytes * (self._ranks - 1)
            self._gathering = self._holder.unshard(async_op=True)

    def fetch(self) -> torch.Tensor:
        self.prefetch()
        gathering: Any = self._gathering
        gathering.wait()
        self._gathering = None
        return self._holder.words.detach().view(torch.uint8)

    def release(self) -> None:
        self._holder.reshard()
