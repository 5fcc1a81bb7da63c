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

from .....quant.tree import frozen
from ...protocols import Patcher
from .placement import movable


class _Free(NamedTuple):
    buffer: torch.Tensor
    since: torch.Event | None  # None if the transfer stream has nothing to wait for


class _Load(NamedTuple):
    name: str
    buffer: torch.Tensor
    arrived: torch.Event | None  # None without a stream


class Prefetcher:
    """It serves one call of the model.

    A copy from pinned RAM is only queued, so it is sent as soon as a buffer is free. Any other holds up this thread,
    so it is sent just after a block has been queued, into a buffer that this block does not read.
    """

    def __init__(self, blocks: Mapping[str, nn.Module], patcher: Patcher, buffers: list[torch.Tensor]) -> None:
        """`blocks` are in the order in which they are expected to run. It fills `buffers`, or uses them again."""
        self._patcher, self._device, self._buffers = patcher, patcher.load_device, buffers
        self._order = list(blocks)
        self._places = {name: _places(block, f"diffusion_model.{name}") for name, block in blocks.items()}
        self._upcoming = collections.deque(self._order)
        self._loads: collections.deque[_Load] = collections.deque()
        self._free: collections.deque[_Free] = collections.deque()
        self._stream: torch.Stream | None = None
        self._started = False

    @contextlib.contextmanager
    def running(self, name: str) -> Iterator[None]:
        """Around each block, resident or streamed."""
        if not self._started:  # not before the first block, so that a step which the cache skips moves nothing
            self._start()
        with self._holding(name) if name in self._places else contextlib.nullcontext():
            self._send_pinned()
            yield
            if self._free and self._upcoming:
                self._send()
        self._send_pinned()

    def close(self) -> None:
        """A copy that is still under way must end before its buffer, or its source, is put to another use."""
        management.sync_stream(self._device, self._stream)
        stream = self._stream or management.current_stream(self._device)
        if self._started and stream is not None and self._patcher.hook_patches:  # the next hook overwrites that RAM
            stream.synchronize()

    def _start(self) -> None:
        self._started, self._stream = True, management.get_offload_stream(self._device)
        size = max(memory.vram_aligned_size(self._weights(name)) for name in self._order)
        if not self._buffers or len(self._buffers[0]) < size:
            self._buffers.clear()
            self._buffers += [torch.empty(size, dtype=torch.uint8, device=self._device) for _ in self._order[:2]]
        for buffer in self._buffers:
            self._release(buffer)

    @contextlib.contextmanager
    def _holding(self, name: str) -> Iterator[None]:
        load = self._take(name)
        if load.arrived is not None:
            management.current_stream(self._device).wait_event(load.arrived)
        places, weights = self._places[name].values(), self._weights(name)
        try:
            for (store, key), view in zip(places, memory.interpret_gathered_like(weights, load.buffer), strict=True):
                store[key] = frozen(view)
            yield
        finally:
            for (store, key), weight in zip(places, weights, strict=True):
                store[key] = weight
            self._release(load.buffer)

    def _take(self, name: str) -> _Load:
        while self._loads and self._loads[0].name != name:  # the model passed over that block
            self._free.append(_Free(self._loads.popleft().buffer, None))
        if not self._loads:
            self._upcoming = collections.deque(self._order[self._order.index(name) :])
            self._send()
        return self._loads.popleft()

    def _release(self, buffer: torch.Tensor) -> None:
        """It is free once the work that is queued by now has run."""
        since = None if self._stream is None else management.current_stream(self._device).record_event()
        self._free.append(_Free(buffer, since))

    def _send_pinned(self) -> None:
        while self._free and self._upcoming and self._places[self._upcoming[0]].keys() <= self._patcher.pinned:
            self._send()

    def _send(self) -> None:
        name, (buffer, since) = self._upcoming.popleft(), self._free.popleft()
        if since is not None and self._stream is not None:
            self._stream.wait_event(since)
        non_blocking = management.device_supports_non_blocking(self._device)
        management.cast_to_gathered(self._weights(name), buffer, non_blocking, self._stream)
        self._loads.append(_Load(name, buffer, None if self._stream is None else self._stream.record_event()))

    def _weights(self, name: str) -> list[torch.Tensor]:
        return [store[key] for store, key in self._places[name].values()]


def _places(block: nn.Module, path: str) -> dict[str, tuple[dict[str, Any], str]]:
    """By the patcher's key."""
    return {
        f"{name}.{key}": (layer._parameters, key)
        for name, layer in movable(block, path)
        for key, weight in layer._parameters.items()
        if weight is not None
    }
