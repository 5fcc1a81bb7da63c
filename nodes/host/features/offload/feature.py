"""Offload a MODEL: its place in the plan."""

from __future__ import annotations

import contextlib
import functools
import uuid
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import comfy.model_prefetch as prefetch
import torch
from torch import nn

from .....compile.blocks import find_blocks
from .....compile.swap import wrapped
from .....errors import QuenchError
from .....quant.options import gigabytes, whole_number
from ...call.feature import Call, Feature
from ...call.plan import set_feature
from ...patcher.fork import fork, seal
from ...protocols import Patcher
from .choice import OffloadLimits
from .placement import RAM, Placement, leave_blocks_out, placement_of
from .prefetch import Prefetcher

_BY_LAYER = "so its layers are fetched one by one and not ahead"
_MERGES = (
    "dynamic VRAM merges patches into streamed layers again on every call; to avoid that, quantize after the patches, "
    "with lora set to auto"
)


def offload_model(source: Patcher, resident_blocks: int = 0, resident_gb: float = 0.0) -> Patcher:
    whole_number("resident_blocks", resident_blocks, 0, "0 or a number of blocks")
    return offload_within(source, OffloadLimits(resident_blocks, gigabytes("resident_gb", resident_gb)))


def offload_within(source: Patcher, limits: OffloadLimits) -> Patcher:
    if not find_blocks(source.get_model_object("diffusion_model")):
        raise QuenchError(
            "This model has no repeated blocks to stream. Remove Quench Offload: ComfyUI offloads by layer."
        )
    if source.is_dynamic():  # a layer's pages belong to the tree, and the input MODEL must keep its own
        out = fork(source, node="Quench Offload")
        seal(out)
        vars(out.model).setdefault("quench_origin", weakref.ref(source.model))  # fits are remembered for that tree
    else:
        out = source.clone()
        out.patches_uuid = uuid.uuid4()  # so that the host loads the shared tree afresh
    set_feature(out, "offload", Offload(limits))
    leave_blocks_out(out)
    return out


class Offload(Feature):
    def __init__(self, limits: OffloadLimits) -> None:
        self.limits = limits
        self._placement: Placement | None = None  # of the last run
        self._order: dict[str, None] = {}  # in which the blocks were seen to run
        self._reason: str | None = None  # why it is slower than it could be, or does nothing
        self._called = False  # whether a block was, in this run
        # Kept for a run, as a CUDA graph reads its weights by address. Each GPU has a patcher.
        self._buffers: weakref.WeakKeyDictionary[Patcher, list[torch.Tensor]] = weakref.WeakKeyDictionary()

    def begin(self, patcher: Patcher) -> None:
        self._called = False

    def run(self, call: Call, proceed: Callable[[], torch.Tensor]) -> torch.Tensor:
        patcher = call.model.current_patcher
        if patcher is None:  # called outside a sampler: each layer fetches its own weight
            return proceed()
        placement = self._placement = placement_of(patcher)
        self._reason = "the model runs on the CPU" if patcher.load_device == RAM else None
        if placement.streamed and call.layout.traces_across_blocks:
            self._reason = f"the model is compiled whole, {_BY_LAYER}"
        if self._reason or not placement.streamed:
            return proceed()
        blocks = {name: call.network.get_submodule(name) for name in (*self._order, *placement.blocks)}
        streamed = {name: block for name, block in blocks.items() if name in placement.streamed}
        seen: dict[str, None] = {}
        with contextlib.ExitStack() as stack:
            fetching = self._fetcher(patcher, streamed, stack)

            def carried(name: str, forward: Callable[..., object], /, *args: object, **kwargs: object) -> object:
                seen[name], self._called = None, True
                with fetching(name):
                    return forward(*args, **kwargs)

            for name, block in blocks.items():
                stack.enter_context(wrapped(block, functools.partial(carried, name)))
            result = proceed()
        if len(seen) >= len(self._order):
            self._order = seen
        if not self._called:
            self._reason = f"the model does not call its blocks' forward, {_BY_LAYER}"
        return result

    def _fetcher(
        self, patcher: Patcher, streamed: dict[str, nn.Module], stack: contextlib.ExitStack
    ) -> Callable[[str], contextlib.AbstractContextManager[None]]:
        """What goes around the block of that name, in this call."""
        if not patcher.is_dynamic():
            prefetcher = Prefetcher(streamed, patcher, self._buffers.setdefault(patcher, []))
            stack.callback(prefetcher.close)
            return prefetcher.running
        if any(vars(layer).get("weight_lowvram_function") for block in streamed.values() for layer in block.modules()):
            self._reason = _MERGES
        return lambda name: _prefetching(streamed.get(name), patcher.load_device)

    def end(self, patcher: Patcher) -> None:
        self._buffers.pop(patcher, None)

    def report(self) -> dict[str, Any]:
        if (placement := self._placement) is None:
            return {"summary": "Offload: it has not run yet"}
        streamed, total = sum(placement.streamed.values()), len(placement.blocks)
        summary = (
            f"Offload: {len(placement.streamed)} of {total} blocks streamed ({streamed / 1e6:,.1f} MB a pass), "
            f"{placement.resident_bytes / 1e6:,.1f} MB resident"
        )
        return {
            "blocks_streamed": list(placement.streamed),
            "streamed_bytes": streamed,
            "resident_bytes": placement.resident_bytes,
            "buffer_bytes": placement.buffer_bytes,
            "reason": self._reason,
            "summary": summary + (f" ({self._reason})" if self._reason else ""),
        }


@contextlib.contextmanager
def _prefetching(block: nn.Module | None, device: torch.device) -> Iterator[None]:
    """Dynamic VRAM's own prefetch: it queues a block on one stream while the card still runs the block before.

    Each block has a queue of its own, as the host's takes no notice of a block that is skipped.
    """
    if block is None or any("_prefetch" in vars(layer) for layer in block.modules()):  # some models ask by themselves
        yield
        return
    queue = prefetch.make_prefetch_queue([block], device, {"prefetch_dynamic_vbars": True})
    prefetch.prefetch_queue_pop(queue, device, block)
    try:
        yield
    finally:
        prefetch.prefetch_queue_pop(queue, device, None)
