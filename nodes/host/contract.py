"""All that Quench takes from ComfyUI beyond its public node API, and the differences between its versions.

What a host offers is found by looking, never by its number. This module must import on any version.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import pkgutil
import re
import threading
from collections.abc import Iterator
from types import ModuleType
from typing import Any

import torch

from ... import __version__
from ...errors import QuenchError

OLDEST_HOST = (0, 33, 0)
OLDEST_TORCH = (2, 11)
TESTED_HOST = "0.33.0"

_PATCHER = "comfy.model_patcher.ModelPatcherDynamic"

# By part of Quench and by owner. Every part needs the plan. tests/host/test_contract.py compares this with the source.
NEEDS = {
    "plan": {
        "comfy.memory_management": "TensorGeometry vram_aligned_size",
        "comfy.model_base": "BaseModel",
        "comfy.model_management": "in_training",
        "comfy.model_patcher": "ModelPatcher",
        _PATCHER: """
            add_callback_with_key add_wrapper_with_key clone get_attachment get_model_object get_wrappers load_device
            model model_size parent patches remove_callbacks_with_key remove_wrappers_with_key weight_wrapper_patches
            wrappers
        """,
        "comfy.patcher_extension.CallbacksMP": "ON_CLEANUP ON_DETACH ON_PRE_RUN",
        "comfy.patcher_extension.WrappersMP": "APPLY_MODEL OUTER_SAMPLE",
        "comfy.weight_adapter": "WeightAdapterBase",
        "comfy.weight_adapter.lora": "LoRAAdapter",
        "comfy_api.torch_helpers.torch_compile": "COMPILE_KEY TORCH_COMPILE_KWARGS set_torch_compile_wrapper",
        "comfy_kitchen.tensor": "BaseLayoutParams QuantizedLayout QuantizedTensor register_layout_class",
        "folder_paths": "get_folder_paths get_output_directory get_save_image_path",
    },
    "compile": {
        "comfy.ldm.modules.attention": "attention_pytorch attention_sub_quad optimized_attention",
        "comfy.model_management": """
            current_stream device_supports_non_blocking is_device_cpu sync_stream
            throw_exception_if_processing_interrupted
        """,
        _PATCHER: "hook_patches is_dynamic model_options",
        "comfy.model_prefetch": "cleanup_prefetched_modules",
        "comfy.ops": "cast_bias_weight cast_modules_with_vbar",
        "comfy.ops.fp8_ops": "Linear",
        "comfy_aimdo.model_vbar": "vbar_fault vbar_unpin",
        "folder_paths": "get_system_user_directory",
    },
    "optimize": {
        "comfy.model_management": "extra_reserved_memory get_total_memory minimum_inference_memory module_size",
        _PATCHER: "memory_required model_options offload_device patches_uuid set_attachments",
    },
    "measuring": {
        "comfy.model_management": """
            soft_empty_cache synchronize throw_exception_if_processing_interrupted unload_all_models
        """,
        _PATCHER: "backup detach load",
        "comfy.nested_tensor": "NestedTensor",
        "comfy.patcher_extension.WrappersMP": "CALC_COND_BATCH DIFFUSION_MODEL",
        "comfy.sample": "sample_custom",
        "comfy.samplers": "KSAMPLER calculate_sigmas",
        "comfy.utils": "ProgressBar",
    },
    "attention": {
        "comfy.ldm.modules.attention": """
            FORCE_UPCAST_ATTENTION_DTYPE args attention_pytorch get_attn_precision optimized_attention
        """,
        _PATCHER: "model_options",
    },
    "step cache": {
        "comfy.context_windows": "IndexListContextHandler",
        "comfy.model_management": "is_oom",
        _PATCHER: "memory_required",
        "comfy.patcher_extension.WrappersMP": "CALC_COND_BATCH PREPARE_SAMPLING",
    },
    "offload": {
        "comfy.memory_management": "interpret_gathered_like",
        "comfy.model_management": """
            MAX_PINNED_MEMORY NUM_STREAMS cast_to_gathered current_stream device_supports_non_blocking
            get_offload_stream get_total_memory soft_empty_cache sync_stream
        """,
        "comfy.model_patcher": "move_weight_functions wipe_lowvram_weight",
        _PATCHER: """
            _load_list detach force_cast_weights hook_patches is_dynamic load partially_load partially_unload
            patch_weight_to_device patches_uuid pin_weight_to_device pinned unpin_weight
        """,
        "comfy.model_prefetch": "make_prefetch_queue prefetch_queue_pop",
        "comfy.patcher_extension.CallbacksMP": "ON_LOAD",
    },
    "parallel": {
        "comfy.cli_args": "args",
        "comfy.float": "stochastic_rounding",
        "comfy.ldm.modules.attention": "optimized_attention optimized_attention_masked",
        "comfy.lora": "calculate_weight",
        "comfy.model_management": """
            cuda_device_context current_loaded_models free_memory get_free_memory is_device_cpu minimum_inference_memory
            module_size soft_empty_cache throw_exception_if_processing_interrupted
        """,
        _PATCHER: """
            _load_list backup detach force_cast_weights get_additional_models_with_key hook_patches injections
            is_dynamic load memory_required model_options object_patches offload_device partially_unload patches_uuid
            size
        """,
        "comfy.patcher_extension.WrappersMP": "CALC_COND_BATCH DIFFUSION_MODEL",
        "comfy.samplers": "can_concat_cond get_area_and_mult",
        "comfy.utils": "get_attr string_to_seed",
    },
    "sampling": {
        "comfy.model_management": "synchronize throw_exception_if_processing_interrupted",
        _PATCHER: "load loaded_size remove_additional_models",
        "comfy.nested_tensor": "NestedTensor",
        "comfy.patcher_extension.WrappersMP": "CALC_COND_BATCH DIFFUSION_MODEL",
        "comfy.sample": "fix_empty_latent_channels prepare_noise sample",
        "comfy.utils": "PROGRESS_BAR_ENABLED ProgressBar",
        "folder_paths": "folder_names_and_paths models_dir",
    },
    "files": {
        "comfy.latent_formats": "LatentFormat",
        "comfy.lora": "calculate_shape calculate_weight",
        "comfy.model_base": "ModelType model_sampling",
        "comfy.model_detection": "detect_unet_config unet_config_from_diffusers_unet unet_prefix_from_state_dict",
        "comfy.model_management": """
            free_memory get_torch_device is_device_cpu throw_exception_if_processing_interrupted unet_dtype
            unet_manual_cast unet_offload_device
        """,
        "comfy.model_patcher": "CoreModelPatcher",
        "comfy.model_patcher.ModelPatcher": "_load_list",
        _PATCHER: """
            add_patches additional_models callbacks detach forced_hooks hook_patches injections is_dynamic load
            model_options object_patches offload_device patch_weight_to_device size
        """,
        "comfy.ops": "mixed_precision_ops",
        "comfy.ops.manual_cast": "Linear",
        "comfy.sd": "CLIPType VAE detect_te_model load_text_encoder_state_dicts",
        "comfy.supported_models": "SDXL models",
        "comfy.utils": "ProgressBar calculate_parameters get_attr string_to_seed unet_to_diffusers weight_dtype",
        "comfy.weight_adapter": "adapters",
        "folder_paths": "get_filename_list get_input_directory",
    },
    "bench": {
        "comfy.ldm.flux.model": "Flux",
        "comfy.memory_management": "aimdo_enabled",
        "comfy.model_management": """
            get_free_memory get_torch_device reset_cast_buffers soft_empty_cache
            throw_exception_if_processing_interrupted unload_all_models
        """,
        _PATCHER: "loaded_size",
        "comfy.model_prefetch": "cleanup_prefetch_queues",
        "comfy.nested_tensor": "NestedTensor",
        "comfy.patcher_extension.WrappersMP": "CALC_COND_BATCH DIFFUSION_MODEL",
        "comfy.quant_ops": "get_layout_class",
        "comfy.sample": "sample",
        "comfy.sd": "load_diffusion_model_state_dict",
        "comfy_kitchen": "int8_linear",
    },
    "quantize": {
        "comfy.hooks.EnumHookMode": "MinVram",
        "comfy.lora": "calculate_shape calculate_weight",
        "comfy.model_management": """
            current_loaded_models ensure_pin_registerable free_memory is_device_cpu module_size pin_memory
            throw_exception_if_processing_interrupted unpin_memory
        """,
        "comfy.model_patcher": "CoreModelPatcher",
        _PATCHER: """
            backup cached_hook_patches cached_patcher_init clone_base_uuid current_hooks detach
            get_additional_models_with_key get_clone_model_override hook_backup injections is_dynamic is_injected load
            loaded_size model_options object_patches offload_device partially_load partially_unload partially_unload_ram
            patch_cached_hook_weights patch_hook_weight_to_device patch_weight_to_device patches_uuid
            pin_weight_to_device pinned set_attachments size unpatch_hooks unpatch_model unpin_weight
            unregister_inactive_pins use_ejected
        """,
        "comfy.ops": "cast_bias_weight run_every_op uncast_bias_weight",
        "comfy.patcher_extension.CallbacksMP": "ON_CLONE",
        "comfy.utils": "ATTR_UNSET ProgressBar get_attr resolve_attr set_attr_param",
        "comfy_aimdo.model_vbar": "ModelVBAR vbar_fault vbar_signature_compare vbar_unpin",
        "comfy_aimdo.torch": "aimdo_to_tensor",
        "nodes": "NODE_CLASS_MAPPINGS",
    },
}
# What dynamic VRAM keeps on a layer, by the module that puts it there.
_PAGING = {"comfy.ops": "_v _v_signature _v_weight _v_bias _prefetch", "comfy.pinned_memory": "_pins registered"}
_ALSO = {
    "compile": ("paging",),
    "quantize": ("paging",),
    "offload": ("paging",),
    "files": ("quantize",),
    "optimize": ("quantize", "compile", "attention", "offload"),
    "measuring": ("optimize", "sampling"),
}


def lookup(name: str, default: object = None) -> Any:
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError):
        return default


def host_version() -> str:
    return lookup("comfyui_version.__version__", "0")


def too_old() -> str | None:
    for name, found, oldest in (("ComfyUI", host_version(), OLDEST_HOST), ("torch", torch.__version__, OLDEST_TORCH)):
        if tuple(int(number) for number in re.findall(r"\d+", found)[:3]) < oldest:
            wanted = ".".join(map(str, oldest))
            return f"Quench needs {name} {wanted} or newer, and this is {found}. Update {name} and restart."
    return None


def require(*parts: str) -> None:
    """Before a node imports the part that does its work."""
    if problem := too_old():
        raise QuenchError(problem)
    if lacking := [name for part in ("plan", *parts) for name in missing(part)]:
        raise QuenchError(
            f"This node cannot run on ComfyUI {host_version()}, which no longer has {', '.join(lacking[:4])}. Quench "
            f"{__version__} was tested with ComfyUI {TESTED_HOST}. Update Quench, go back to that ComfyUI, or bypass "
            "the node. `quench doctor` lists what still works."
        )


@functools.cache
def missing(part: str) -> tuple[str, ...]:
    owners = _PAGING if part == "paging" else NEEDS[part]
    lacking = [
        f"{owner}.{name}"
        for owner, names in owners.items()
        for name in names.split()
        if not _has(lookup(owner), name, set_later=part == "paging" or owner == _PATCHER)
    ]
    if part == "plan" and lookup("comfy.model_prefetch.malloc_graph_begin") and lookup(_SWITCH) is None:
        lacking.append(_SWITCH)
    return tuple(dict.fromkeys([*lacking, *(name for other in _ALSO.get(part, ()) for name in missing(other))]))


def _has(owner: object, name: str, set_later: bool) -> bool:
    """What is `set_later`, on instances, shows only in the source."""
    return owner is not None and (hasattr(owner, name) or (set_later and name in _words(inspect.getmodule(owner))))


@functools.cache
def _words(module: ModuleType) -> frozenset[str]:
    return frozenset(re.findall(r"""[."'](\w+)""", inspect.getsource(module)))


def report() -> dict[str, Any]:
    """For `quench doctor`."""
    lacking = {part: list(dict.fromkeys([*missing("plan"), *missing(part)])) for part in NEEDS if part != "plan"}
    return {"version": host_version(), "tested": TESTED_HOST, "problem": too_old(), "missing": lacking}


# The differences between versions.

PIN_SUBSETS = ("weights", "weights-fast")
_SWITCH = "comfy.cli_args.args.disable_comfy_compiler"
_lock, _calls = threading.Lock(), list[bool]()  # for each call in progress, the switch as it found it


@contextlib.contextmanager
def without_comfy_compiler() -> Iterator[None]:
    """It replays the allocations of one step in the next. Ours differ between steps, and some outlive them.

    Pausing it is not enough: a model starts it inside our call, and a pack that paused around its own tensors crashed.
    """
    args = lookup("comfy.cli_args:args")
    if not hasattr(args, "disable_comfy_compiler"):
        yield
        return
    with _lock:
        _calls.append(args.disable_comfy_compiler)
        args.disable_comfy_compiler = True
    try:
        yield
    finally:
        with _lock:  # the last one out restores what the first one found
            args.disable_comfy_compiler = _calls.pop()


def preferred_attention(network: torch.nn.Module) -> str | None:
    """The back end that a checkpoint names for some of its blocks. Any override would displace it."""
    choices = (module for module in network.modules() if type(module).__name__ == "ComfyAttention")
    return next((str(getattr(each, "method", "its own")) for each in choices if getattr(each, "function", None)), None)


def pin_subset(layer: torch.nn.Module) -> str:
    """Among which of its pins the host looks first for this layer's."""
    return PIN_SUBSETS[bool(vars(layer).get("_pin_state", {}).get("fast_disk"))]


class OwnForward:
    """For a layer whose weight the host must not read in place of calling it."""

    comfy_force_forward = True
    comfy_gemv_optimized = False
