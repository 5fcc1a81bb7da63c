"""What a block's runner needs from ComfyUI."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import comfy.ldm.modules.attention as attention
import torch
from torch import nn

from ...compile.runner import Host
from ...kernels.trace import Trace, recording
from .residency import holding

_OVERRIDE = "optimized_attention_override"

# Where a block is and which step this is. Only patches read these, and each would tie a graph to one block or step.
_BOOKKEEPING = frozenset(
    {
        *("block", "block_index", "block_type", "total_blocks", "transformer_index"),
        *("activations_shape", "grid_sizes", "img_slice", "original_shape", "reference_image_num_tokens"),
        *("cond_or_uncond", "sample_sigmas", "sigmas", "uuids"),
        *("callbacks", "wrappers", "multigpu_thread_device", "prefetch_dynamic_vbars", "rope_options"),
        *("patches", "patches_replace"),
    }
)

# Patches that the model applies around its blocks.
_OUTSIDE_BLOCKS = frozenset(
    {
        *("dit", "double_block", "post_input", "noise_refiner", "emb_patch", "forward_timestep_embed_patch"),
        *("input_block_patch", "input_block_patch_after_skip", "middle_block_after_patch", "output_block_patch"),
    }
)


class ComfyHost(Host):
    """Serves one module tree. `device` and `dtype` are those of the call in progress."""

    device = torch.device("cpu")
    dtype = torch.float32

    def __init__(self, fetched: dict[str, nn.Module], trace: Trace) -> None:
        """`fetched` are the units small enough to fetch whole; in the others each layer fetches its own weight."""
        self._modules = {name: list(block.modules()) for name, block in fetched.items()}
        self._trace = trace

    @contextlib.contextmanager
    def holding(self, name: str, block: nn.Module) -> Iterator[None]:
        if name not in self._modules:
            yield
            return
        with holding(block, self._modules[name], self.device, self.dtype), recording(self._trace, name):
            yield

    def simplify(self, arguments: dict[str, Any], unpatched: bool) -> dict[str, Any]:
        options = arguments.get("transformer_options")
        if not isinstance(options, dict):
            return arguments
        patches = {*options.get("patches", ()), *options.get("patches_replace", ())}
        if unpatched and _OVERRIDE not in options and patches <= _OUTSIDE_BLOCKS:
            options = {key: value for key, value in options.items() if key not in _BOOKKEEPING}
        if _OVERRIDE not in options and replaces_attention(self.device):
            options = options | {_OVERRIDE: _pytorch_attention}
        return arguments | {"transformer_options": options}


def replaces_attention(device: torch.device) -> bool:
    """The host's default on a CPU asks for free memory on every call, which cuts a block into many graphs."""
    return device.type == "cpu" and attention.optimized_attention is attention.attention_sub_quad


def _pytorch_attention(_: Any, *args: Any, **kwargs: Any) -> torch.Tensor:
    return attention.attention_pytorch(*args, **kwargs)
