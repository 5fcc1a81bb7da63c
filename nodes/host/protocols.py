"""ComfyUI's objects as far as Quench uses them, for the type checker: ComfyUI is no package, and has no stubs."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, Protocol
from uuid import UUID

import torch
from torch import nn

Options = dict[str, Any]  # `model_options` or `transformer_options`, to which any node may add anything
# One entry of `patches`: strength, the adapter (of any pack), the model's strength, offset and function.
Patch = tuple[float, Any, float, tuple[int, ...] | None, Callable[[torch.Tensor], torch.Tensor] | None]
Conditioning = list[Any]  # pairs of a tensor and its extras
Conds = Sequence[list[Options] | None]  # what a sampler makes of its conditionings: one list for each pass
Latent = dict[str, Any]
LoadEntry = tuple[Any, ...]  # of `_load_list`. Its length varies; it ends in a layer's name, the layer and its keys


class WeightBackup(Protocol):
    @property
    def weight(self) -> torch.Tensor: ...


# A patcher's backups of weights, buffers and objects, and what it has pinned.
Books = tuple[dict[str, WeightBackup], dict[str, torch.Tensor], dict[str, object], set[str]]


class Patcher(Protocol):
    """A MODEL, or the patcher of a CLIP or a VAE."""

    model: Any  # a BaseModel, a text encoder or a VAE's network
    parent: Patcher | None
    load_device: torch.device
    offload_device: torch.device
    size: int
    force_cast_weights: bool
    is_injected: bool
    clone_base_uuid: UUID
    patches_uuid: UUID
    model_options: Options
    patches: dict[str, list[Patch]]
    object_patches: dict[str, Any]
    weight_wrapper_patches: dict[str, list[Callable[..., torch.Tensor]]]
    backup: dict[str, WeightBackup]
    pinned: set[str]
    wrappers: dict[str, dict[str, list[Callable[..., object]]]]
    callbacks: dict[str, dict[str, list[Callable[..., object]]]]
    injections: dict[str, list[object]]
    additional_models: dict[str, list[Patcher]]
    hook_patches: dict[Hashable, dict[str, list[Patch]]]
    hook_backup: dict[str, tuple[torch.Tensor, torch.device]]
    cached_hook_patches: dict[Hashable, dict[str, tuple[torch.Tensor, torch.device]]]
    current_hooks: object
    forced_hooks: object
    cached_patcher_init: tuple[Callable[..., Patcher], tuple[object, ...]] | None

    def clone(self, disable_dynamic: bool = ..., model_override: tuple[nn.Module, Books] | None = ...) -> Patcher: ...
    def get_clone_model_override(self) -> tuple[nn.Module, Books]: ...
    def is_dynamic(self) -> bool: ...
    def get_model_object(self, name: str) -> Any: ...
    def get_attachment(self, key: str) -> Any: ...
    def set_attachments(self, key: str, attachment: object) -> None: ...
    def get_additional_models_with_key(self, key: str) -> list[Patcher]: ...
    def remove_additional_models(self, key: str) -> None: ...
    def get_wrappers(self, wrapper_type: str, key: str) -> list[Any]: ...
    def add_wrapper_with_key(self, wrapper_type: str, key: str, wrapper: Callable[..., object]) -> None: ...
    def remove_wrappers_with_key(self, wrapper_type: str, key: str) -> None: ...
    def add_callback_with_key(self, call_type: str, key: str, callback: Callable[..., object]) -> None: ...
    def remove_callbacks_with_key(self, call_type: str, key: str) -> None: ...
    def use_ejected(self, skip_and_inject_on_exit_only: bool = ...) -> AbstractContextManager[object]: ...

    def add_patches(
        self, patches: Mapping[Any, Any], strength_patch: float = ..., strength_model: float = ...
    ) -> list[Any]: ...
    def patch_weight_to_device(self, key: str, *args: Any, **kwargs: Any) -> Any: ...
    def unpatch_model(self, device_to: torch.device | None = ..., unpatch_weights: bool = ...) -> None: ...
    def patch_hook_weight_to_device(
        self, hooks: object, combined_patches: dict[str, list[Patch]], key: str, **kwargs: object
    ) -> None: ...
    def patch_cached_hook_weights(self, cached_weights: object, key: str, **kwargs: object) -> None: ...
    def unpatch_hooks(self, whitelist_keys_set: set[str] | None = ...) -> None: ...

    def model_size(self) -> int: ...
    def loaded_size(self) -> int: ...
    def memory_required(self, input_shape: Sequence[float]) -> float: ...
    def load(self, device_to: torch.device | None = ..., *args: Any, **kwargs: Any) -> None: ...
    def partially_load(self, device_to: torch.device | None, *args: Any, **kwargs: Any) -> int | None: ...
    def partially_unload(self, device_to: torch.device | None, *args: Any, **kwargs: Any) -> int: ...
    def partially_unload_ram(self, ram_to_unload: float, *args: object, **kwargs: object) -> int: ...
    def unregister_inactive_pins(self, ram_to_unload: float, *args: object, **kwargs: object) -> int: ...
    def detach(self, unpatch_all: bool = ...) -> nn.Module: ...
    def pin_weight_to_device(self, key: str) -> None: ...
    def unpin_weight(self, key: str) -> None: ...
    def _load_list(self, *args: object, **kwargs: object) -> list[LoadEntry]: ...


class Executor(Protocol):
    """What a wrapper is given: calling it goes on to the next wrapper, and at last to the wrapped method."""

    class_obj: Any  # whose method that is

    def __call__(self, *args: Any, **kwargs: Any) -> Any: ...


class HostConfig(Protocol):
    """A BaseModel's `model_config`."""

    unet_config: Mapping[str, object]


class HostModel(Protocol):
    """A BaseModel: the host's model around the network."""

    diffusion_model: nn.Module
    model_config: HostConfig

    @property
    def current_patcher(self) -> Patcher | None: ...  # None outside a sampler

    def get_dtype_inference(self) -> torch.dtype: ...
    def memory_required(self, input_shape: Sequence[float]) -> float: ...


class SamplingModel(HostModel, Protocol):
    """One that a sampler is calling."""

    @property
    def current_patcher(self) -> Patcher: ...


class HostGuider(Protocol):
    """Whose method OUTER_SAMPLE wraps."""

    model_patcher: Patcher
    model_options: Options
    conds: dict[str, list[Options]]


class HostClip(Protocol):
    patcher: Patcher
    cond_stage_model: nn.Module

    def clone(self) -> HostClip: ...


class HostVae(Protocol):
    patcher: Patcher
    first_stage_model: nn.Module
    device: torch.device
    vae_dtype: torch.dtype
    size: int | None

    def throw_exception_if_invalid(self) -> None: ...


if TYPE_CHECKING:  # a protocol cannot be a Module

    class HostLayer(nn.Module):
        """A layer of `comfy.ops`. Not for `isinstance`."""

        weight: torch.Tensor
        bias: torch.Tensor | None
        weight_function: list[Callable[..., torch.Tensor]]
        bias_function: list[Callable[..., torch.Tensor]]
        comfy_cast_weights: bool
        # Once the patcher has loaded it.
        prev_comfy_cast_weights: bool
        comfy_force_cast_weights: bool
        comfy_patched_weights: bool
        # Under dynamic VRAM.
        _v: tuple[object, int, int]  # a range of addresses, and the start and size in it
        _v_signature: bytes | None  # or a ctypes array
        _prefetch: dict[str, object]

else:
    HostLayer = object
