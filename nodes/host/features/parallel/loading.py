"""Have the host load a MODEL without its blocks, whose weights stay unpatched in RAM while the workers hold copies."""

from __future__ import annotations

import contextlib
import uuid
from collections.abc import Iterator, Mapping

import comfy.model_management as management
import torch
from comfy_kitchen.tensor import QuantizedTensor
from torch import nn

from ...patcher.quantized import weight_bytes
from ...patcher.weights import is_packed
from ...protocols import HostLayer, LoadEntry, Patcher
from .checks import ROOT, block_of, linears
from .packing import travelling_format

_READ_BY_THE_STEP_CACHE = ROOT + "double_blocks.0.img_mod."
EVERYTHING = 1e32  # the host's own budget for that


def block_bytes(blocks: Mapping[str, nn.Module]) -> int:
    return sum(management.module_size(block) for block in blocks.values())


def decoded_layers(blocks: Mapping[str, nn.Module]) -> list[HostLayer]:
    """Those in a quantized format that only the host knows, which workers cannot cut."""
    layers = (layer for block in blocks.values() for layer in linears(block).values())
    foreign = (layer for layer in layers if isinstance(layer.weight, QuantizedTensor) and not is_packed(layer.weight))
    return [layer for layer in foreign if not travelling_format(layer)]


@contextlib.contextmanager
def without_blocks(patcher: Patcher, blocks: Mapping[str, nn.Module]) -> Iterator[None]:
    """The module tree stays whole, so that later nodes, and MODELs that share it, see nothing of this."""
    cls, size, identity = type(patcher), weight_bytes(patcher), patcher.patches_uuid

    def stays(key: str) -> bool:
        return block_of(key, blocks) is None or key.startswith(_READ_BY_THE_STEP_CACHE)

    def load_list(*args: object, **kwargs: object) -> list[LoadEntry]:
        return [entry for entry in cls._load_list(patcher, *args, **kwargs) if stays(entry[-3])]

    def load(
        device_to: torch.device | None = None,
        lowvram_model_memory: float = 0,
        full_load: bool = False,
        **kwargs: object,
    ) -> None:
        everything = patcher.patches
        patcher.patches = {key: patches for key, patches in everything.items() if stays(key)}
        try:  # never a full load, which moves the whole tree
            return cls.load(patcher, device_to, EVERYTHING if full_load else lowvram_model_memory, **kwargs)
        finally:
            patcher.patches = everything

    vars(patcher).update(_load_list=load_list, load=load)
    patcher.patches_uuid = uuid.uuid5(identity, "without blocks")  # so that any other load of the tree starts afresh
    if not patcher.is_dynamic():  # that one reserves addresses by its size, for every MODEL of this tree
        patcher.size = max(size - block_bytes(blocks), 1)
    try:
        yield
    finally:
        del patcher._load_list, patcher.load
        patcher.size, patcher.patches_uuid = size, identity
