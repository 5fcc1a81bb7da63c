"""Banks of experts. The host picks and multiplies their experts itself, so they stay in its own layer and format."""

from __future__ import annotations

import functools
from typing import Any

import comfy.ops
import torch
from torch import nn

from ....quant.checkpoint import Checkpoint, Hint
from ....quant.checkpoint.comfy_read import NOTE, find_layers, note_tensor
from ....quant.checkpoint.locate import locate
from .rehearsal import Placement


def has_banks(file: Checkpoint) -> bool:
    return any(".experts." in key and len(entry.shape) == 3 for key, entry in file.entries.items())


def is_bank(module: nn.Module) -> bool:
    return isinstance(module, bank_operations().MoEExperts)


@functools.cache
def bank_operations() -> Any:
    """The host's usual layers, and a bank that has a weight from the start, so that a Rehearsal can place one."""
    stock: Any = comfy.ops.mixed_precision_ops(full_precision_mm=True).MoEExperts

    class MoEExperts(stock):
        def __init__(self, *args: Any, dtype: torch.dtype | None = None, **kwargs: Any) -> None:
            super().__init__(*args, **kwargs)
            self.factory_kwargs["dtype"] = dtype
            self.weight = nn.Parameter(torch.empty(self._orig_shape, dtype=dtype), requires_grad=False)
            if self.bias is not None:
                self.bias = nn.Parameter(torch.empty(self.bias.shape, dtype=dtype), requires_grad=False)

        _load_from_state_dict = nn.Module._load_from_state_dict

    return type("Operations", (comfy.ops.manual_cast,), {"MoEExperts": MoEExperts})


def load_banks(placed: list[Placement], device: torch.device) -> None:
    """Hand each bank its tensors as the file has them."""
    for file in dict.fromkeys(at.source.checkpoint for at in placed):
        own = {at.source.parts[at.name][0]: at.slot for at in placed if at.source.checkpoint is file}
        hints = {key: Hint("linear", slot.shape) for key, slot in own.items()}
        layers = find_layers(locate(file.files[0], None, None), hints).layers
        for key, (bank, _) in own.items():
            tensors = layers[key].load() | {NOTE: note_tensor(layers[key].note)}
            bank.factory_kwargs["device"] = device
            del bank.weight
            vars(bank).pop("weight_comfy_model_dtype", None)
            type(bank).__base__._load_from_state_dict(bank, tensors, "", {}, False, [], [], [])
