"""Side branches under dynamic VRAM, in pages that it counts and evicts like those of the weights.

It never asks one of its models to make room for another, so a tensor of torch's would stay on the card for good.
"""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Hashable, Iterator, Mapping
from typing import Protocol

import comfy_aimdo.model_vbar as paging
import comfy_aimdo.torch
import torch

from ..protocols import HostModel
from . import lora

_ALIGNMENT = 512  # that of torch's own allocations, which compiled code counts on
_EVERYTHING = 1 << 62


class Branched(Protocol):
    """A quantized layer; layers.py imports this file."""

    weight: torch.Tensor
    quench_branch: torch.Tensor
    quench_pages: PagedBranches | None


Loras = Mapping[Branched, list[lora.Patch]]


class PagedBranches:
    """The branches of one module tree for one set of LoRAs, in one range of addresses that never moves.

    They are built on the card from the LoRAs' own tensors, and again only after an eviction. Our wrapper holds them
    for a call of the model; without it, each layer does for its own.
    """

    def __init__(self, loras: Loras, device: torch.device) -> None:
        self.held = 0  # by how many
        self._device, self._identity, self._size = device, _identity(loras, device), 0
        self._places: weakref.WeakKeyDictionary[Branched, tuple[int, list[lora.Patch]]] = weakref.WeakKeyDictionary()
        for layer, patches in loras.items():
            self._places[layer] = self._size, patches
            size = lora.branch_bytes(patches, layer.weight)
            self._size += -(-size // _ALIGNMENT) * _ALIGNMENT
        self._range = paging.ModelVBAR(self._size, device.index)
        self._pages = self._range.alloc(self._size)
        self._signature: object = None  # of the pages that were filled
        self._unpaged = False  # whether torch holds them, as no pages were to be had
        for layer in loras:
            layer.quench_pages = self

    def serves(self, loras: Loras, device: torch.device) -> bool:
        return self._identity == _identity(loras, device)

    def loaded_size(self) -> int:
        return self._range.loaded_size() + self._size * self._unpaged

    def hold(self) -> None:
        """Until `release`, every layer's `quench_branch` is on the card."""
        if not self.held and not self._unpaged:
            self._range.prioritize()  # above the weights, which can be streamed
            signature = paging.vbar_fault(self._pages)
            if signature is None:
                self._fill(torch.empty(self._size, dtype=torch.uint8, device=self._device))
                self._unpaged = True
            elif not paging.vbar_signature_compare(signature, self._signature):
                try:
                    self._fill(comfy_aimdo.torch.aimdo_to_tensor(self._pages, self._device))
                except BaseException:
                    paging.vbar_unpin(self._pages)
                    raise
            self._signature = signature
        self.held += 1

    def release(self) -> None:
        self.held -= 1
        if not self.held and not self._unpaged:
            paging.vbar_unpin(self._pages)

    def evict(self) -> None:
        """Unless they are held."""
        if not self.held:
            self._range.free_memory(_EVERYTHING)
            self._signature, self._unpaged = None, False
            self._empty()

    def detach(self) -> None:
        """Take the LoRAs off the layers for good."""
        self._range.free_memory(_EVERYTHING)
        self._empty()
        for layer in self._places:
            layer.quench_pages = None

    def _empty(self) -> None:
        for layer in self._places:
            layer.quench_branch = lora.packed([], layer.weight, layer.weight.device)

    def _fill(self, buffer: torch.Tensor) -> None:
        for layer, (start, patches) in self._places.items():
            branch = lora.packed(patches, layer.weight, self._device)
            layer.quench_branch = buffer[start : start + branch.nbytes].view(branch.dtype).copy_(branch)


@contextlib.contextmanager
def holding_branches(model: HostModel) -> Iterator[None]:
    """Around a call of the model. Not around a run: between its steps, comfy-aimdo warns of every page that is held."""
    if (pages := vars(model).get("quench_pages")) is None:
        yield
        return
    pages.hold()
    try:
        yield
    finally:
        pages.release()


def _identity(loras: Loras, device: torch.device) -> Hashable:
    """`_places` holds the adapters, so that no other can take their place in memory and pass for them."""
    held = ((layer, [(a, id(b), *rest) for a, b, *rest in patches]) for layer, patches in loras.items())
    return device, tuple((id(layer), layer.weight.dtype, *patches) for layer, patches in held)
