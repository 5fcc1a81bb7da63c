"""Layers for the text encoders whose files the host's usual ones cannot take in a dry run.

The host picks and multiplies the experts of a bank itself, so a bank stays in its layer and format.
"""

from __future__ import annotations

import functools
from typing import Any

import comfy.ops
import torch
from torch import nn

from ....errors import QuenchError
from ....quant.checkpoint import Checkpoint, Hint
from ....quant.checkpoint.comfy.layer import ComfyLayer
from ....quant.checkpoint.comfy.read import NOTE, note_tensor
from ....quant.storage.tensorfile import AGAIN
from .dry_run import Destination
from .source import PADDED


def needs_operations(file: Checkpoint) -> bool:
    banks = any(".experts." in key and len(entry.shape) == 3 for key, entry in file.entries.items())
    return banks or any(layer.may_be_padded for layer in file.comfy_layers.values())


def is_bank(module: nn.Module) -> bool:
    return isinstance(module, file_operations().MoEExperts)


@functools.cache
def file_operations() -> Any:
    """Its bank has a weight from the start, and its linear layer takes its own part of a padded weight."""
    stock: Any = comfy.ops.mixed_precision_ops(full_precision_mm=True).MoEExperts

    class MoEExperts(stock):
        bias: nn.Parameter | None

        def __init__(self, *args: object, dtype: torch.dtype | None = None, **kwargs: object) -> None:
            super().__init__(*args, **kwargs)
            self.factory_kwargs["dtype"] = dtype
            self.weight = nn.Parameter(torch.empty(self._orig_shape, dtype=dtype), requires_grad=False)
            if self.bias is not None:
                self.bias = nn.Parameter(torch.empty(self.bias.shape, dtype=dtype), requires_grad=False)

        _load_from_state_dict = nn.Module._load_from_state_dict

    class Linear(comfy.ops.manual_cast.Linear):
        def _load_from_state_dict(self, state: dict[str, torch.Tensor], prefix: str, *args: object) -> None:
            if getattr(state.get(key := f"{prefix}weight"), PADDED, False):
                state[key] = state[key][: self.out_features, : self.in_features]
            super()._load_from_state_dict(state, prefix, *args)

    return type("Operations", (comfy.ops.manual_cast,), {"MoEExperts": MoEExperts, "Linear": Linear})


def without_padding(placed: dict[str, Destination]) -> dict[str, Destination]:
    """Have the files cut their padded layers, now that their sizes are known."""
    cut = {
        key: at._replace(view=None)
        for key, at in placed.items()
        if at.view is not None
        and (layer := at.source.comfy_layer(at.name))
        and layer.may_be_padded
        and isinstance(at.slot.module, nn.Linear)
        and not at.view.storage_offset()
        and at.view.stride() == (layer.shape[1], 1)
    }
    for source in dict.fromkeys(at.source for at in cut.values()):
        source.hint({at.name: Hint("linear", at.slot.shape) for at in cut.values() if at.source is source})
    for slot, source, name, _ in cut.values():
        if (shape := source.entries(name)[0].shape) != slot.shape:
            raise QuenchError(
                f"{source.path}: {source.label(name)} has the shape {shape}, but the model needs {slot.shape}. {AGAIN}"
            )
    return placed | cut


def load_bank(bank: Any, found: ComfyLayer, device: torch.device) -> None:
    """Hand a bank its tensors as the file has them."""
    bank.factory_kwargs["device"] = device
    del bank.weight
    vars(bank).pop("weight_comfy_model_dtype", None)
    tensors = found.load() | {NOTE: note_tensor(found.note)}
    super(type(bank), bank)._load_from_state_dict(tensors, "", {}, False, [], [], [])
