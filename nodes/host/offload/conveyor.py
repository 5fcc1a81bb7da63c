"""Bring streamed blocks to the device ahead of their turn, through two buffers, on the host's transfer stream."""

from __future__ import annotations

import collections
import contextlib
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import comfy.memory_management as memory
import comfy.model_management as management
import torch
from torch import nn

from ....quant.tree import frozen
from .placement import movable


class _Load(NamedTuple):
    name: str
    buffer: torch.Tensor
    arrived: Any  # an event, or None without a stream


class Conveyor:
    """It serves one call of the model. `blocks` are in the order in which they are expected to run."""

    def __init__(self, blocks: Mapping[str, nn.Module], device: torch.device) -> None:
        self._device, self._order = device, list(blocks)
        self._places = {name: _places(block) for name, block in blocks.items()}
        self._upcoming = collections.deque(self._order)
        self._loads: collections.deque[_Load] = collections.deque()
        self._free: list[torch.Tensor] = []
        self._stream: Any = None
        self._started = False

    def start(self) -> None:
        """Not before the first block, so that a step which the cache skips moves nothing."""
        if not self._started:
            self._started, self._stream = True, management.get_offload_stream(self._device)
            size = max(memory.vram_aligned_size(self._weights(name)) for name in self._order)
            self._free = [torch.empty(size, dtype=torch.uint8, device=self._device) for _ in self._order[:2]]
            self._fill()

    @contextlib.contextmanager
    def holding(self, name: str) -> Iterator[None]:
        load = self._take(name)
        if load.arrived is not None:
            management.current_stream(self._device).wait_event(load.arrived)
        places, weights = self._places[name], self._weights(name)
        try:
            for (store, key), view in zip(places, memory.interpret_gathered_like(weights, load.buffer), strict=True):
                store[key] = frozen(view)
            yield
        finally:
            for (store, key), weight in zip(places, weights, strict=True):
                store[key] = weight
        self._free.append(load.buffer)
        self._fill()

    def close(self) -> None:
        """A copy that is still under way must end before the allocator gives its buffer to something else."""
        management.sync_stream(self._device, self._stream)
        self._loads.clear()
        self._free.clear()

    def _take(self, name: str) -> _Load:
        while self._loads and self._loads[0].name != name:  # the model passed over that block
            self._free.append(self._loads.popleft().buffer)
        if not self._loads:
            self._upcoming = collections.deque(self._order[self._order.index(name) :])
        self._fill()
        return self._loads.popleft()

    def _fill(self) -> None:
        while self._free and self._upcoming:
            name, buffer = self._upcoming.popleft(), self._free.pop()
            if self._stream is not None:  # the block that had this buffer may still be running
                self._stream.wait_stream(management.current_stream(self._device))
            non_blocking = management.device_supports_non_blocking(self._device)
            management.cast_to_gathered(self._weights(name), buffer, non_blocking, self._stream)
            self._loads.append(_Load(name, buffer, None if self._stream is None else self._stream.record_event()))

    def _weights(self, name: str) -> list[torch.Tensor]:
        return [store[key] for store, key in self._places[name]]


def _places(block: nn.Module) -> list[tuple[dict[str, Any], str]]:
    stores = [layer._parameters for _, layer in movable(block)]
    return [(store, key) for store in stores for key, weight in store.items() if weight is not None]
