"""Banks of experts. The host picks and multiplies their experts itself, so they stay in its own layer and format."""

from __future__ import annotations

import functools
from typing import Any

import comfy.ops
import torch
from torch import nn

from ....quant.checkpoint import Checkpoint
from ....quant.checkpoint.comfy_layer import ComfyLayer
from ....quant.checkpoint.comfy_read import NOTE, note_tensor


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


def load_bank(bank: Any, found: ComfyLayer, device: torch.device) -> None:
    """Hand a bank its tensors as the file has them."""
    bank.factory_kwargs["device"] = device
    del bank.weight
    vars(bank).pop("weight_comfy_model_dtype", None)
    tensors = found.load() | {NOTE: note_tensor(found.note)}
    super(type(bank), bank)._load_from_state_dict(tensors, "", {}, False, [], [], [])
