"""What a block's runner needs from ComfyUI."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import folder_paths
import torch
from torch import nn

from ....compile.host import Host, Memo
from ....kernels.trace import Trace, recording
from ..contract import host_version
from ..patcher.fork import LOAD_STATE
from ..protocols import HostModel, Options
from .overrides import OVERRIDE, default_override, launches_on_our_stream, outside_the_graph
from .residency import Residency

CPU_ATTENTION = "Compiled blocks use PyTorch attention, as ComfyUI's default on a CPU cannot be traced."
_STEPS_FOR_GRAPHS = 4  # the second step captures, which takes longer than launching
_MEMORY_MANAGEMENT = (
    *("comfy.model_management", "comfy.memory_management", "comfy.pinned_memory", "comfy.float", "comfy.utils"),
    *("comfy_aimdo", "comfy_kitchen", "comfyui_quench.nodes"),
)
_PATCHES = ("patches", "patches_replace")

# Where a block is and which step this is. Only patches read these, and each would tie a graph to one block or step.
BOOKKEEPING = frozenset(
    {
        *("block", "block_index", "block_type", "total_blocks", "transformer_index"),
        *("activations_shape", "grid_sizes", "img_slice", "original_shape", "reference_image_num_tokens"),
        "minimax_h3_layout",
        *("cond_or_uncond", "sample_sigmas", "sigmas", "uuids"),
        *("callbacks", "wrappers", "multigpu_thread_device", "prefetch_dynamic_vbars", "rope_options", "easycache"),
        *_PATCHES,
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

    version = f"ComfyUI {host_version()}"
    device = torch.device("cpu")
    dtype = torch.float32

    def __init__(self, fetched: dict[str, nn.Module], trace: Trace, overrides: bool = True) -> None:
        """`fetched` are the units small enough to fetch whole; in the others each layer fetches its own weight.

        Unless it `overrides`, attention stays as the blocks choose it, also where that cannot be traced.
        """
        self._overrides = overrides
        self._residencies = {name: Residency(block) for name, block in fetched.items()}
        self._trace = trace
        self._options: Options = {}
        self._keeps_casts = False

    def begin_call(self, model: HostModel, x: torch.Tensor, options: Options) -> None:
        self.device, self.dtype, self.batch = x.device, model.get_dtype_inference(), len(x)
        self._options = {key: options[key] for key in ("multigpu_thread_device", "sample_sigmas") if key in options}
        patcher = model.current_patcher
        self._keeps_casts = patcher is not None and not patcher.hook_patches  # hooks overwrite weights in place

    @contextlib.contextmanager
    def holding(self, name: str, block: nn.Module) -> Iterator[Memo | None]:
        if (residency := self._residencies.get(name)) is None:
            yield None
            return
        with residency.holding(self.device, self.dtype, self._keeps_casts) as memo, recording(self._trace, name):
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

    def simplify(self, arguments: dict[str, object], reads: frozenset[str] | None) -> dict[str, object]:
        options = arguments.get("transformer_options")
        if not isinstance(options, dict):
            return arguments
        if reads is not None and not _has_foreign_attention(options) and _patches_stay_outside(options, reads):
            options = _without_bookkeeping(options, reads)
        if self._overrides and OVERRIDE not in options and (override := default_override(self.device)):
            options = options | {OVERRIDE: override}
        return arguments | {"transformer_options": options}

    def can_cut(self, arguments: dict[str, object], reads: frozenset[str]) -> bool:
        options = arguments.get("transformer_options")
        return isinstance(options, dict) and _has_foreign_attention(options) and _patches_stay_outside(options, reads)

    @contextlib.contextmanager
    def cutting(self, arguments: dict[str, Any], reads: frozenset[str]) -> Iterator[dict[str, object]]:
        options = arguments["transformer_options"]
        with outside_the_graph(options) as override:
            yield arguments | {"transformer_options": _without_bookkeeping(options, reads) | {OVERRIDE: override}}

    def graph_refusal(self, arguments: dict[str, object], optional: bool) -> str | None:
        options = arguments.get("transformer_options")
        override = options.get(OVERRIDE) if isinstance(options, dict) else None
        if self.device.type == "cuda" and not (self._overrides and launches_on_our_stream(override)):
            return "its attention cannot be captured"
        if optional and "multigpu_thread_device" in self._options:
            return "several GPUs sample at once"
        steps = len(self._options.get("sample_sigmas", ())) - 1
        return "the run has too few steps to gain" if optional and steps < _STEPS_FOR_GRAPHS else None


def _without_bookkeeping(options: Options, reads: frozenset[str]) -> Options:
    kept = reads.difference(_PATCHES)
    return {key: value for key, value in options.items() if key not in BOOKKEEPING or key in kept}


def _has_foreign_attention(options: Options) -> bool:
    return OVERRIDE in options and not getattr(options[OVERRIDE], "quench_stateless", False)


def _patches_stay_outside(options: Options, reads: frozenset[str]) -> bool:
    """A block whose code names a kind of patch may apply it itself."""
    return {kind for key in _PATCHES for kind in options.get(key, ())} <= OUTSIDE_BLOCKS - reads
