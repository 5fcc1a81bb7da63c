"""Which of ComfyUI's models a file holds, as data: enough to build it again without detection."""

from __future__ import annotations

import enum
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

import comfy.latent_formats
import comfy.model_base
import comfy.model_management as management
import comfy.supported_models
import torch

from ....errors import QuenchError
from ....quant.storage.tensorfile import dtype_name
from ..protocols import HostConfig, HostModel
from .settings import check_settings

_DTYPES = {dtype_name(dtype): dtype for dtype in (torch.float16, torch.bfloat16, torch.float32, torch.float64)}


class ModelConfig(HostConfig, Protocol):
    """An instance of one of comfy.supported_models.models."""

    latent_format: Any  # a class, which each instance replaces by an instance of it
    unet_config: dict[str, object]
    sampling_settings: dict[str, object]
    supported_inference_dtypes: list[torch.dtype]

    def __init__(self, unet_config: Mapping[str, object]) -> None: ...
    def set_inference_dtype(
        self, dtype: torch.dtype, manual_cast_dtype: torch.dtype | None, device: torch.device
    ) -> None: ...
    def get_model(self, state_dict: dict[str, torch.Tensor], prefix: str) -> BuiltModel: ...
    def process_unet_state_dict(self, state_dict: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]: ...


class _ModelSampling(Protocol):
    sigmas: torch.Tensor


class BuiltModel(HostModel, Protocol):
    """A BaseModel, with what a file must say of it."""

    model_config: ModelConfig
    model_type: enum.Enum
    model_sampling: _ModelSampling
    latent_format: object


@dataclass(frozen=True)
class Architecture:
    cls: type[ModelConfig]
    settings: Mapping[str, Any]  # its unet_config
    model_type: str | None = None  # this and the rest: None or empty for the host's own choice
    latent_format: str | None = None
    sampling: Mapping[str, object] = field(default_factory=dict)

    @classmethod
    def of(cls, model: BuiltModel) -> Architecture:
        config = model.model_config
        if type(config) not in comfy.supported_models.models:
            raise QuenchError(
                f"This MODEL is a {type(config).__name__}, which is not in ComfyUI's list of models, so it could not "
                "be loaded again. Save it with the pack that loaded it."
            )
        settings = {name: value for name, value in config.unet_config.items() if name != "dtype"}
        latent_format = type(model.latent_format).__name__
        return cls(type(config), settings, model.model_type.name, latent_format, config.sampling_settings)

    def to_json(self) -> dict[str, object]:
        return {
            "class": self.cls.__name__,
            "unet_config": _encoded(dict(self.settings)),
            "model_type": self.model_type,
            "latent_format": self.latent_format,
            "sampling_settings": _encoded(dict(self.sampling)),
        }

    @classmethod
    def from_json(cls, saved: Mapping[str, Any], what: object) -> Architecture:
        """Names are only looked up in the host's own lists."""
        lists = {
            "class": {model.__name__: model for model in comfy.supported_models.models},
            "model_type": comfy.model_base.ModelType.__members__,
            "latent_format": _latent_formats(),
        }
        for name, known in lists.items():
            if saved[name] not in known:
                raise QuenchError(f"{what} needs the {name} {saved[name]!r:.80}, which ComfyUI lacks. Update ComfyUI.")
        settings, sampling = _decoded(saved["unet_config"]), _decoded(saved["sampling_settings"])
        return cls(lists["class"][saved["class"]], settings, saved["model_type"], saved["latent_format"], sampling)

    def build(
        self,
        tensors: Mapping[str, torch.Tensor],
        weight_dtype: torch.dtype | None,
        parameters: int,
        asked: str = "auto",
    ) -> BuiltModel:
        """The host's model, in the dtype that was asked for, or as its own loader chooses. Call it in a `DryRun`."""
        check_settings(self.settings)
        check_settings(self.sampling)
        config, device = self.cls(dict(self.settings)), management.get_torch_device()
        config.unet_config.update(self.settings)  # the class has put in the head counts of its published size
        config.sampling_settings.update(self.sampling)
        if self.latent_format:
            config.latent_format = _latent_formats()[self.latent_format]()
        supported = list(config.supported_inference_dtypes)
        dtype = management.unet_dtype(model_params=parameters, supported_dtypes=supported, weight_dtype=weight_dtype)
        cast = management.unet_manual_cast(dtype, device, supported)
        if asked != "auto":
            if _DTYPES[asked] not in (*supported, torch.float32):
                names = ", ".join(map(dtype_name, supported))
                raise QuenchError(f"dtype: {self.cls.__name__} is not made for {asked}. Choose one of {names}.")
            stays = dtype.itemsize == 1  # the host has chosen to hold the file's fp8
            dtype, cast = (dtype, _DTYPES[asked]) if stays else (_DTYPES[asked], None)
        config.set_inference_dtype(dtype, cast, device=device)
        model = config.get_model(dict(tensors), "")
        if self.model_type not in (None, model.model_type.name):
            model.model_type = comfy.model_base.ModelType[self.model_type]
            model.model_sampling = comfy.model_base.model_sampling(config, model.model_type)
        if not model.model_sampling.sigmas.isfinite().all():
            raise ValueError(f"the sampling settings {config.sampling_settings} give noise levels that are not finite")
        return model


def matching_class(
    settings: Mapping[str, object], tensors: Mapping[str, torch.Tensor] | None = None
) -> type[ModelConfig] | None:
    return next((cls for cls in comfy.supported_models.models if cls.matches(settings, tensors)), None)


def _latent_formats() -> dict[str, type]:
    found = vars(comfy.latent_formats).items()
    return {
        name: cls for name, cls in found if isinstance(cls, type) and issubclass(cls, comfy.latent_formats.LatentFormat)
    }


def _encoded(value: object) -> object:
    """JSON has no tuples and no dtypes, and models tell tuples from lists."""
    if isinstance(value, dict):
        return {name: _encoded(item) for name, item in value.items()}
    if isinstance(value, (list, tuple)):
        items = [_encoded(item) for item in value]
        return {"$tuple": items} if isinstance(value, tuple) else items
    return {"$dtype": dtype_name(value)} if isinstance(value, torch.dtype) and value in _DTYPES.values() else value


def _decoded(value: Any) -> Any:
    if isinstance(value, list):
        return [_decoded(item) for item in value]
    if not isinstance(value, dict):
        return value
    if "$tuple" in value:
        return tuple(_decoded(value["$tuple"]))
    return _DTYPES[value["$dtype"]] if "$dtype" in value else {name: _decoded(item) for name, item in value.items()}
