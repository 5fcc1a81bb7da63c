"""What a file needs so that ComfyUI's own loader takes it for the model that was saved.

That loader knows a model by its keys, by the shapes as they are stored, by marker tensors and by the header's `config`.
"""

from __future__ import annotations

import contextlib
import json
from collections.abc import Mapping
from typing import Any, NamedTuple, TypeVar

import comfy.model_detection
import torch
from torch import nn

from ....errors import QuenchError
from .architecture import Architecture, BuiltModel, matching_class
from .dry_run import DryRun, slots_of

_T = TypeVar("_T")
Tensors = Mapping[str, torch.Tensor]

_PREFIX = "model.diffusion_model."
_PLAIN = (bool, int, float, str)


class Detection(NamedTuple):
    prefix: str
    markers: dict[str, torch.Tensor]
    metadata: dict[str, str]
    full_width: set[str]  # weights whose stored width the loader takes for a size of the model
    quantizable: set[str]  # weights whose layer reads a `comfy_quant`. Another would take codes for floats
    lost: list[str]  # what it sets otherwise, and a sampling node can set again


class Undetectable(QuenchError):
    """The text completes "ComfyUI's loader ..."."""


class _Watched(dict[str, _T]):
    """Notes the keys that are read."""

    def __init__(self, items: Mapping[str, _T]) -> None:
        super().__init__(items)
        self.read: set[str] = set()

    def __getitem__(self, key: str) -> _T:
        self.read.add(key)
        return super().__getitem__(key)

    def get(self, key: str, default: Any = None) -> Any:
        self.read.add(key)
        return super().get(key, default)


def prepare(saved: Architecture, tensors: Tensors, narrow: Mapping[str, tuple[int, ...]]) -> Detection:
    """`tensors` have the float shapes, and `narrow` is the stored shape of those that pack several codes in a byte."""
    stored = {key: torch.empty(shape, device="meta") for key, shape in narrow.items()}
    metadata = _config(saved, tensors, {**tensors, **stored})
    watched = _Watched(tensors)
    settings = _detect(watched, metadata)
    cls = settings and matching_class(settings, tensors)
    if settings is None or cls is not saved.cls:
        raise Undetectable(f"would take this {saved.cls.__name__} for {f'a {cls.__name__}' if cls else 'no model'}")
    read = watched.read & stored.keys()
    full_width = {key for key in read if _detect({**tensors, key: stored[key]}, metadata) != settings}
    found = Architecture(cls, cls(settings).unet_config)
    markers: dict[str, torch.Tensor] = {}
    model = _build(found, tensors)
    if model.model_type.name != saved.model_type:
        markers = _markers(saved)
        model = _build(found, {**tensors, **markers})
    if model.model_config.process_unet_state_dict(dict(tensors)).keys() != tensors.keys():
        raise Undetectable(f"expects other keys for a {cls.__name__} than the model has")
    if odd := _difference(_build(saved, tensors).diffusion_model, model.diffusion_model):
        raise Undetectable(f"would build this {cls.__name__} with another {odd}")
    stripped = comfy.model_detection.unet_prefix_from_state_dict(tensors)
    prefix = _PREFIX if stripped and any(key.startswith(stripped) for key in tensors) else ""
    mixed = type(cls.__name__, (cls,), {"quant_config": {"mixed_ops": True}})
    layers = _build(Architecture(mixed, found.settings), tensors).diffusion_model.named_modules()
    quantizable = {f"{path}.weight" for path, layer in layers if _is_mixed(layer)}
    return Detection(prefix, markers, metadata, full_width, quantizable, _lost(saved, Architecture.of(model)))


def _is_mixed(layer: nn.Module) -> bool:
    return any(cls.__qualname__.startswith("mixed_precision_ops.") for cls in type(layer).__mro__)


def _detect(tensors: Tensors, metadata: Mapping[str, str]) -> dict[str, object] | None:
    with contextlib.suppress(Exception):  # the host has no error type of its own for tensors that do not fit
        return comfy.model_detection.detect_unet_config(tensors, "", metadata=metadata)
    return None


def _config(saved: Architecture, *versions: Tensors) -> dict[str, str]:
    """The settings that the tensors do not show, for the families whose detection reads them from the header."""
    probe = _Watched({"config": "{}"})
    detected = [_detect(tensors, probe) or {} for tensors in versions]
    unseen = {
        name: value
        for name, value in saved.settings.items()
        if _plain(value) is not ... and any(_plain(each.get(name, ...)) != _plain(value) for each in detected)
    }
    return {"config": json.dumps({"transformer": unseen})} if unseen and "config" in probe.read else {}


def _markers(saved: Architecture) -> dict[str, torch.Tensor]:
    """By these the host tells SDXL's variants. It reads only the sigmas' values."""
    if saved.model_type == "V_PREDICTION_EDM":
        sigmas = {name: value for name, value in saved.sampling.items() if name in ("sigma_max", "sigma_min")}
        return {f"edm_vpred.{name}": torch.tensor(value, dtype=torch.float64) for name, value in sigmas.items()}
    names = {"EDM": ["edm_mean", "edm_std"], "V_PREDICTION": ["v_pred"]}.get(saved.model_type or "", [])
    return {name: torch.zeros(0) for name in names + ["ztsnr"] * bool(saved.sampling.get("zsnr"))}


def _build(architecture: Architecture, tensors: Tensors) -> BuiltModel:
    dry_run = DryRun("This MODEL", len(tensors))
    try:
        with dry_run.explaining(), dry_run:
            return architecture.build(tensors, None, 0)
    except QuenchError as error:
        raise Undetectable(f"would not find the sizes of this {architecture.cls.__name__}") from error


def _difference(ours: nn.Module, theirs: nn.Module) -> str | None:
    """The models are compared, and not their settings, of which either side may leave out those at their default."""

    def facts(root: nn.Module) -> dict[str, object]:
        found: dict[str, object] = {f"shape of {key}": slot.shape for key, slot in slots_of(root).items()}
        for path, module in root.named_modules():
            found |= {f"{path}.{name}".lstrip("."): _plain(value) for name, value in vars(module).items()}
        return found

    first, second = facts(ours), facts(theirs)
    return next((name for name in first | second if first.get(name) != second.get(name)), None)


def _plain(value: object) -> object:
    """As JSON would give it back, or `...` for what JSON cannot hold."""
    if isinstance(value, (list, tuple)):
        items = [_plain(item) for item in value]
        return ... if ... in items else items
    if type(value) is dict:
        return ... if _plain(list(value.values())) is ... else {name: _plain(item) for name, item in value.items()}
    return value if value is None or isinstance(value, _PLAIN) else ...


def _lost(saved: Architecture, found: Architecture) -> list[str]:
    lost = [f"the prediction type {saved.model_type}"] * (saved.model_type != found.model_type)
    lost += [f"the latent format {saved.latent_format}"] * (saved.latent_format != found.latent_format)
    return lost + [
        f"the sampling setting {name} = {value}"
        for name, value in saved.sampling.items()
        if found.sampling.get(name) != value
    ]
