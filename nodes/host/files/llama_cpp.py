"""Where a text encoder from llama.cpp differs from the file that ComfyUI expects, beyond what the reader undoes."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NoReturn

import torch
from torch import nn

from ....errors import QuenchError
from ....quant.checkpoint import Checkpoint
from .dry_run import Destination

_TOWERS = ("visual", "vision_model", "multi_modal_projector")
_REMEDY = "Put the model's mmproj file in the same folder, named after it or as mmproj-F16.gguf, and load it again."


class _Absent(nn.Module):
    def __init__(self, message: str) -> None:
        super().__init__()
        self.message = message

    def forward(self, *args: object, **kwargs: object) -> NoReturn:
        raise QuenchError(self.message)


def check_complete(file: Checkpoint) -> None:
    """ComfyUI would take Qwen3-VL without its tower for Qwen3, and give it another model's prompt template."""
    architecture = file.metadata.get("general.architecture", "")
    if architecture == "qwen3vl" and not _has_tower(file):
        raise QuenchError(f"{file.path} is a Qwen3-VL, which ComfyUI knows only by its vision tower. {_REMEDY}")
    if architecture in ("gemma2", "gemma3") and "spiece_model" not in file.entries:
        raise QuenchError(f"{file.path} lacks Gemma's SentencePiece vocabulary. Use another file of the model.")


def remove_absent_towers(encoders: nn.Module, files: Sequence[Checkpoint]) -> None:
    """Text is then encoded as usual, and a picture raises."""
    without = [file for file in files if file.metadata.get("general.architecture") in ("qwen2vl", "qwen2", "gemma3")]
    if without and not any(map(_has_tower, files)):
        message = f"{without[0].path} was loaded without its vision tower, so it cannot read pictures. {_REMEDY}"
        for module in list(encoders.modules()):
            for name in module._modules.keys() & _TOWERS:
                setattr(module, name, _Absent(message))


def keep_half_floats(placed: Iterable[Destination]) -> None:
    """ComfyUI holds an encoder in the type of its last norm. That is fp32 here, which would double an F16 file."""
    for slot, source, name, _ in placed:
        stored = source.entries(name)[0]
        half = stored.dtype in (torch.float16, torch.bfloat16) and not stored.stored_type
        casts = slot.name == "weight" and getattr(slot.module, "comfy_cast_weights", False)
        if half and casts and slot.dtype == torch.float32 and "general.architecture" in source.checkpoint.metadata:
            setattr(slot.module, f"{slot.name}_comfy_model_dtype", stored.dtype)


def _has_tower(file: Checkpoint) -> bool:
    return any(key.removeprefix("model.").partition(".")[0] in _TOWERS for key in file.entries)
