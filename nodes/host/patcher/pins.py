"""Pin a packed weight where it lies, so that it is in RAM once.

Dynamic VRAM copies each layer into pinned RAM of its own, as its weights are mapped from a file and cost nothing until
then. Packed weights are in RAM already. So each buffer has room for the bias behind it, which is the form of such a
copy, and the host is handed the buffer as the copy that it would have made.
"""

from __future__ import annotations

import collections
import math
import weakref

import comfy.memory_management as memory
import comfy.model_management as management
import torch
from torch import nn

from ..contract import pin_subset
from .layers import HostStorage

_HEADROOM = 1 << 30  # of its budget. It asks for a block's worth at a time, and unpins gigabytes when that fails


class Pin:
    """One buffer, for all module trees that share it. It is unpinned before it is freed."""

    def __init__(self, storage: torch.UntypedStorage) -> None:
        self.buffer = torch.empty(0, dtype=torch.uint8).set_(storage)
        self._bias: torch.Tensor | None = None
        self._unpin: weakref.finalize | None = None

    @property
    def pinned(self) -> bool:
        return self._unpin is not None

    def pin(self) -> bool:
        """Always the whole buffer: CUDA refuses to copy a range that is pinned in part."""
        if not self.pinned and management.pin_memory(self.buffer):
            self._unpin = weakref.finalize(self, management.unpin_memory, self.buffer)
            self._unpin.atexit = False
        return self.pinned

    def unpin(self) -> int:
        """The bytes that are no longer pinned."""
        unpin, self._unpin = self._unpin, None
        return self.buffer.nbytes if unpin is not None and unpin() else 0

    def gathered(self, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor | None:
        """The weight and the bias as the host sends them, or None if the room is too small or holds another bias."""
        size = memory.vram_aligned_size([weight, bias])
        if size > len(self.buffer) or (bias is not None and not bias.is_cpu):
            return None
        whole = self.buffer[:size]
        if bias is None:
            return whole
        wanted = bias.detach().flatten().view(torch.uint8)
        if self._bias is None:
            with torch.inference_mode():
                self._bias = whole[memory.vram_aligned_size(weight) :][: len(wanted)].copy_(wanted)
        return whole if torch.equal(wanted, self._bias) else None


_PINS: weakref.WeakValueDictionary[int, Pin] = weakref.WeakValueDictionary()  # by address


def pin_of(layer: HostStorage) -> Pin | None:
    """None unless the weight is at the start of a buffer in RAM. The layer keeps its pin alive."""
    buffer, pin = layer.weight._qdata, None
    if buffer.is_cpu and not buffer.storage_offset():
        pin = _PINS.get(buffer.data_ptr()) or _PINS.setdefault(buffer.data_ptr(), Pin(buffer.untyped_storage()))
    vars(layer)["quench_pin"] = pin
    return pin


def lend_pins(model: nn.Module) -> None:
    """After a dynamic load. What the host's budget leaves unpinned is sent from where it is, too."""
    lent = collections.deque(pin for layer in _packed_layers(model) if (pin := _lend(layer)) is not None)
    while lent:
        pin = lent.popleft()
        while not pin.pinned and not management.ensure_pin_registerable(pin.buffer.nbytes + _HEADROOM, False):
            if not lent:
                return
            lent.pop().unpin()  # it may have been streamed under an earlier LoRA
        if not pin.pin():
            return


def unpin_layers(model: nn.Module, size: float) -> int:
    """Unpin `size` bytes, or as many as there are, from the layers that need it least. Returns how many."""
    freed = 0
    for layer in reversed(_packed_layers(model)) if size > 0 else ():
        if freed < size and (pin := vars(layer).get("quench_pin")) is not None:
            freed += pin.unpin()
    return freed


def _lend(layer: HostStorage) -> Pin | None:
    """None if the host does not page the layer, or has to make a copy after all."""
    pins = vars(layer).setdefault("_pins", {})
    for subset in [subset for subset, entry in pins.items() if entry.get("lent")]:
        del pins[subset]
    if "_v" not in vars(layer) or any("pin" in entry for entry in pins.values()):
        return None
    if (pin := pin_of(layer)) is None or (whole := pin.gathered(layer.weight, layer.bias)) is None:
        return None
    pins[pin_subset(layer)] = {"pin": whole, "registered": True, "lent": True}  # registered: the host leaves it alone
    return pin


def _packed_layers(model: nn.Module) -> list[HostStorage]:
    """By how likely each is to be streamed: those without an address on the card, then from the highest down."""
    layers = [layer for layer in model.modules() if isinstance(layer, HostStorage)]
    return sorted(layers, key=lambda layer: vars(layer).get("_v", (None, 0))[1] or math.inf, reverse=True)
