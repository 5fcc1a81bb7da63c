"""Find the layers of an SDNQ checkpoint, and check them against its config."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any, NoReturn

import torch

from ....errors import QuenchError
from ....kernels.encodings import FP8_NAMES
from ...storage.tensorfile import AGAIN, Stored, dtype_name
from ..entry import Contents, Entry, Hint, Item, model_dtype, plain_items
from ..floats import refuse_codes
from ..locate import Located
from ..native import MAX_HADAMARD
from .layer import DECODERS, SdnqLayer
from .layout import Evidence, SdnqLayout, known_layer
from .settings import LATEST, NARROW_CONVS, SEED_OF_FOUR, SUBNORMALS, LayerSettings, Settings

_EXTRAS = ("zero_point", "svd_up", "svd_down", *DECODERS["scale"], *DECODERS["zero_point"])
_FLATTENED = "it may be a convolution whose kernel sdnq flattened"
_HIDDEN = "its packed bits hide its shape"
_WRONG_CONFIG = "The config may belong to another version of the model: download both again."

Match = tuple[Evidence, SdnqLayout]


def read_sdnq(found: Located, config: dict[str, Any], settings: Settings, hints: Mapping[str, Hint]) -> Contents:
    rest, grouped = dict(found.tensors), {}
    for key in found.tensors:
        stem = key.removesuffix("weight")
        if key.rpartition(".")[2] == "weight" and _is_quantized(key, found.tensors, settings):
            names = [name for name in ("weight", "scale", *_EXTRAS) if stem + name in rest]
            grouped[key] = {name: rest.pop(stem + name) for name in names}
    refuse_codes(rest)
    for name, tensor in rest.items():
        stem, dot, suffix = name.rpartition(".")
        weightless = (
            suffix == "scale" and 1 in tensor.shape[:3] and tensor.shape[1:] and f"{stem}{dot}weight" not in rest
        )
        if suffix in _EXTRAS or weightless:
            cause = f"without a quantized {stem}{dot}weight and its scale"
            raise QuenchError(f"{tensor.path} holds the leftover tensor {name}, {cause}. {AGAIN}")
    dtype, items, layers = model_dtype(rest.values()), plain_items(rest), []
    for key, parts in grouped.items():
        size = sum(part.nbytes for part in parts.values())
        if bias := rest.get(key.removesuffix("weight") + "bias"):
            parts["bias"] = bias
        what, mine = f"{parts['weight'].path}: {key}", settings.layer(key)
        entry = Entry((), dtype, (), not mine.never_matmul, size, mine.type.name)
        layer, doubt = _Search(key, what, parts, mine, settings, config).run(hints.get(key))
        if isinstance(layer, SdnqLayer):
            layers.append(layer)
            entry = dataclasses.replace(entry, shape=layer.layout.shape, stored_type=layer.settings.type.name)
            specs, read = (layer.spec,) if layer.spec else (), layer.read
        else:
            entry, specs, read = dataclasses.replace(entry, shape=layer), (), functools.partial(_refuse, what, doubt)
        items[key] = Item(
            dataclasses.replace(entry, specs=specs, dtype=dtype if specs else torch.float32, doubt=doubt), read
        )
    warnings = _version_warnings(settings, layers) + _doubt_warnings(found, items)
    config = {name: value for name, value in config.items() if name != "quantization_config"}
    return Contents("sdnq" if grouped else "float", items, config, found.metadata, settings.fields, warnings)


def _is_quantized(key: str, tensors: Mapping[str, Stored], settings: Settings) -> bool:
    weight, scale = tensors[key], tensors.get(key.removesuffix("weight") + "scale")
    wide = weight.dtype.is_floating_point and weight.dtype.itemsize > 1
    if scale is None and dtype_name(weight.dtype) in FP8_NAMES and settings.layer(key).type.storage == weight.dtype:
        raise QuenchError(f"{weight.path}: {key} holds {dtype_name(weight.dtype)} codes but no scale. {AGAIN}")
    # A norm may have a `weight` and a `scale` of its own.
    return scale is not None and not (wide and (len(weight.shape) < 2 or (len(scale.shape) < 2 and scale.numel < 2)))


def _refuse(what: str, doubt: str | None) -> NoReturn:
    raise QuenchError(
        f"{what} cannot be read without the model's architecture: {doubt}. "
        "Load it in ComfyUI, or pass `hints` to open_checkpoint."
    )


@dataclasses.dataclass
class _Search:
    """For the one layout that explains a layer's tensors."""

    key: str
    what: str
    parts: dict[str, Stored]
    mine: LayerSettings
    settings: Settings
    config: Mapping[str, object]

    def run(self, hint: Hint | None) -> tuple[SdnqLayer | tuple[int, ...], str | None]:
        """The layer, or if the file cannot tell only a shape of the right size; and what is in doubt."""
        kinds = ["linear", *["embedding"] * self.settings.embeddings, *["conv", "conv_transpose"] * self.settings.convs]
        views = self._consistent([Evidence(self.parts, self.mine, kind) for kind in ([hint.kind] if hint else kinds)])
        if hint:
            matches = [(views[0], layout) for layout in views[0].layouts(tuple(hint.shape))]
            if not matches:
                self._contradiction(f"cannot be the {hint.kind} weight of shape {tuple(hint.shape)} that the model has")
            return self._layer(
                *next((match for match in matches if match[0].fits_settings(match[1])), matches[0])
            ), None
        matches = [(view, way) for view in views for shape in sorted(view.shapes()) for way in view.layouts(shape)]
        matches = [match for match in matches if match[0].fits_bias(match[1])] or matches
        plausible = [match for match in matches if match[0].fits_settings(match[1])]
        first = views[0]
        if first.code_shape is None and (first.scale_shape is None or self.mine.group_size == -2):
            # A convolution could give the same tensors as a linear layer that was found.
            may_be_conv = self.settings.convs and not (first.scale_shape and len(first.scale_shape) == 2)
            rows = self.parts["bias"].numel if "bias" in self.parts else 0
            if may_be_conv and rows and (known := known_layer(self.config, self.key, (rows, first.count // rows))):
                return self.run(known)
            if may_be_conv or not plausible:
                return (first.count,), _HIDDEN
        # Only the group size shows a wrong width of packed codes. Other codes show their shape, whatever the config.
        matches = plausible or (matches if first.code_shape else [])
        if not matches:
            self._contradiction(f"is no {self.mine.type.name} layer with the group_size {self.mine.group_size}")
        return self._choose(matches)

    def _choose(self, matches: list[Match]) -> tuple[SdnqLayer | tuple[int, ...], str | None]:
        flat = next((layout for _, layout in matches if layout.flattened), None)
        if flat and (known := known_layer(self.config, self.key, flat.shape)):
            return self.run(known)
        outcomes = {(way.shape, way.codes, way.axis, way.kind == "conv_transpose"): way for _, way in matches}
        if len(outcomes) > 1:
            choices = " or ".join(f"a {way.kind} weight of shape {way.shape}" for way in outcomes.values())
            return matches[0][1].shape, f"it may be {choices}"
        return self._layer(*matches[0]), _FLATTENED if flat else None

    def _layer(self, view: Evidence, layout: SdnqLayout) -> SdnqLayer:
        orders = view.factor_orders(layout.shape)
        by_settings = layout.transposed or view.settings.matmul_active(layout.kind, layout.shape)
        layer = SdnqLayer(self.what, self.parts, view.settings, layout, orders[0] if len(orders) == 1 else by_settings)
        if abs(layer.hadamard) > MAX_HADAMARD:
            raise QuenchError(f"{self.what} has Hadamard blocks of {layer.hadamard}, over the limit of {MAX_HADAMARD}.")
        return layer

    def _consistent(self, views: list[Evidence]) -> list[Evidence]:
        """The views whose type agrees with the tensors. It differs between views only for the oldest convolutions."""
        faults = [self._fault(view) for view in views]
        if all(faults):
            self._contradiction(str(faults[0]))
        return [view for view, fault in zip(views, faults, strict=True) if not fault]

    def _fault(self, view: Evidence) -> str | None:
        parts, settings, kind = self.parts, view.settings, view.settings.type
        if not view.count:
            return f"cannot hold {kind.name} codes"
        if settings.codebook and (kind.signed or not kind.integer or kind.bits > 16):
            return f"cannot have a codebook of {kind.name}"
        floats: dict[str, int | None] = {}  # the float tensors that the layer must have, and their sizes if known
        planes = {"scale": settings.scale_type}
        if not (kind.signed or settings.codebook):
            planes["zero_point"] = settings.zero_type
        for name, coded in planes.items():
            if coded is None:
                floats[name] = None
            elif not settings.codebook_scale:
                floats |= dict.fromkeys(DECODERS[name][: 1 if coded.signed else 2], 1)
            elif coded.integer and not coded.signed and coded.encoding:
                floats[DECODERS[name][0]] = 2**coded.bits
            else:
                return f"cannot have a codebook of {coded.name} for its {name}"
        if factors := [part for name, part in parts.items() if name.startswith("svd")]:
            floats |= {"svd_up": None, "svd_down": None}
        if missing := [name for name in (*planes, *floats) if name not in parts]:
            return f"lacks the {missing[0]} that its {kind.name} codes need"
        if extra := [name for name in parts if name not in (*planes, *floats, "weight", "bias")]:
            return f"has a leftover {extra[0]}, which {kind.name} codes with these settings do not use"
        for name, size in floats.items():
            part = parts[name]
            if not part.dtype.is_floating_point or part.dtype.itemsize < 2 or part.numel != (size or part.numel or 1):
                return f"has an unusable {name}, {dtype_name(part.dtype)} {part.shape}"
        if any(len(factor.shape) != 2 for factor in factors):
            return "has low-rank factors that are not matrices"
        for name, coded in planes.items():
            part = parts[name]
            count = coded.count(part.shape, part.dtype) if coded else part.numel
            other_shape = view.scale_shape not in (None, part.shape) and not (coded and coded.flat)
            if not count or count != view.scales * view.levels or other_shape:
                return f"has an unusable {name}, {dtype_name(part.dtype)} {part.shape}"
        return None

    def _contradiction(self, cause: str) -> NoReturn:
        weight, scale = self.parts["weight"], self.parts["scale"]
        raise QuenchError(
            f"{self.what}, stored as {dtype_name(weight.dtype)} {weight.shape} with scales {scale.shape}, {cause}. "
            f"It contradicts {self.settings.source}. {_WRONG_CONFIG}"
        )


def _version_warnings(settings: Settings, layers: list[SdnqLayer]) -> list[str]:
    """sdnq raised its version number before each release, so a file can be older than it says."""
    version, source, warnings = settings.version, settings.source, []
    if any(layer.settings.type.name in {f"uint{bits}" for bits in range(9, 16)} for layer in layers):
        warnings.append(f"{source}: sdnq overflows when it writes uint9 to uint15, so those layers may be inaccurate.")
    if settings.overridden:
        return warnings
    says = f"is marked sdnq {'.'.join(map(str, version))}" if settings.marked else "has no sdnq_version"
    changes = [
        (SEED_OF_FOUR, "0.1.9", "Hadamard rotation", any(layer.hadamard.bit_length() % 2 for layer in layers)),
        (SUBNORMALS, "0.2.1", "packed floats", any(layer.settings.type.minifloat for layer in layers)),
    ]
    for since, before, feature, used in changes:
        if used and (version == since or not settings.marked):
            warnings.append(
                f"{source} {says}, which leaves the meaning of its {feature} open. The newer one is used. "
                f"If pictures look wrong, set sdnq_version to {before}."
            )
    narrow = any(len(layer.layout.shape) > 2 and layer.settings.type.bits < 4 for layer in layers)
    if narrow and (version == NARROW_CONVS or not settings.marked):
        warnings.append(f"{source} {says}, which may have widened its convolutions. If so, set sdnq_version to 0.1.2.")
    if version > LATEST:
        warnings.append(f"{source} {says}, newer than Quench knows. If pictures look wrong, update Quench.")
    return warnings


def _doubt_warnings(found: Located, items: Mapping[str, Item]) -> list[str]:
    doubts = {key: item.entry.doubt for key, item in items.items() if item.entry.doubt}
    flat = [key for key, doubt in doubts.items() if doubt == _FLATTENED]
    unknown = [key for key, doubt in doubts.items() if doubt != _FLATTENED]
    warnings = []
    if flat:
        warnings.append(
            f"{found.path}: {len(flat)} layers, such as {flat[0]}, are given as matrices [outputs, the rest]. "
            "The file does not say whether any of them is a convolution."
        )
    if unknown:
        warnings.append(
            f"{found.path}: {len(unknown)} layers cannot be read without the model's architecture. "
            f"One is {unknown[0]}: {doubts[unknown[0]]}."
        )
    return warnings
