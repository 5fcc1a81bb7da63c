"""What a block's runner needs from ComfyUI."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import comfy.ldm.modules.attention as attention
import folder_paths
import torch
from comfyui_version import __version__ as host_version
from torch import nn

from ...compile.host import Host, Memo
from ...kernels.trace import Trace, recording
from .fork import LOAD_STATE
from .residency import Residency

CPU_ATTENTION = "Compiled blocks use PyTorch attention, as ComfyUI's default on a CPU cannot be traced."
OVERRIDE = "optimized_attention_override"
_MEMORY_MANAGEMENT = (
    *("comfy.model_management", "comfy.memory_management", "comfy.pinned_memory", "comfy.float", "comfy.utils"),
    *("comfy_aimdo", "comfy_kitchen", "comfyui_quench.nodes"),
)

# Where a block is and which step this is. Only patches read these, and each would tie a graph to one block or step.
BOOKKEEPING = frozenset(
    {
        *("block", "block_index", "block_type", "total_blocks", "transformer_index"),
        *("activations_shape", "grid_sizes", "img_slice", "original_shape", "reference_image_num_tokens"),
        *("cond_or_uncond", "sample_sigmas", "sigmas", "uuids"),
        *("callbacks", "wrappers", "multigpu_thread_device", "prefetch_dynamic_vbars", "rope_options", "easycache"),
        *("patches", "patches_replace"),
    }
)

# Patches that the model applies around its blocks.
OUTSIDE_BLOCKS = frozenset(
    {
        *("dit", "double_block", "post_input", "noise_refiner", "emb_patch", "forward_timestep_embed_patch"),
        *("input_block_patch", "input_block_patch_after_skip", "middle_block_after_patch", "output_block_patch"),
    }
)


class ComfyHost(Host):
    """Serves one module tree. `device` and `dtype` are those of the call in progress."""

    version = f"ComfyUI {host_version}"
    device = torch.device("cpu")
    dtype = torch.float32
    hooked = True  # whether hooks may overwrite weights between calls

    def __init__(self, fetched: dict[str, nn.Module], trace: Trace) -> None:
        """`fetched` are the units small enough to fetch whole; in the others each layer fetches its own weight."""
        self._residencies = {name: Residency(block) for name, block in fetched.items()}
        self._trace = trace

    @contextlib.contextmanager
    def holding(self, name: str, block: nn.Module) -> Iterator[Memo | None]:
        if (residency := self._residencies.get(name)) is None:
            yield None
            return
        with residency.holding(self.device, self.dtype, not self.hooked) as memo, recording(self._trace, name):
            yield memo

    def release(self) -> None:
        """Let go of the weights, so that the host can free them."""
        for residency in self._residencies.values():
            residency.release()

    def device_of(self, block: nn.Module) -> torch.device:
        return self.device

    def package_folder(self) -> Path:
        """A system folder: the server's file API, through which anyone could plant native code, cannot reach it."""
        return Path(folder_paths.get_system_user_directory("quench"), "packages")

    @staticmethod
    def moves_weights(module_name: str) -> bool:
        return module_name.startswith(_MEMORY_MANAGEMENT)

    @staticmethod
    def is_load_state(attribute: str) -> bool:
        return attribute in LOAD_STATE or attribute.endswith(("_comfy_model_dtype", "_function"))

    def simplify(self, arguments: dict[str, Any], reads: frozenset[str] | None) -> dict[str, Any]:
        options = arguments.get("transformer_options")
        if not isinstance(options, dict):
            return arguments
        patches = {*options.get("patches", ()), *options.get("patches_replace", ())}
        stateless = getattr(options.get(OVERRIDE, _pytorch_attention), "quench_stateless", False)
        if reads is not None and stateless and patches <= OUTSIDE_BLOCKS:
            options = {key: value for key, value in options.items() if key not in BOOKKEEPING or key in reads}
        if OVERRIDE not in options and replaces_attention(self.device):
            options = options | {OVERRIDE: _pytorch_attention}
        return arguments | {"transformer_options": options}


def replaces_attention(device: torch.device) -> bool:
    """The host's default on a CPU asks for free memory on every call, which cuts a block into many graphs."""
    return device.type == "cpu" and attention.optimized_attention is attention.attention_sub_quad


def _pytorch_attention(_: Any, *args: Any, **kwargs: Any) -> torch.Tensor:
    return attention.attention_pytorch(*args, **kwargs)


_pytorch_attention.quench_stateless = True  # type: ignore[attr-defined] # so a package may hold it
