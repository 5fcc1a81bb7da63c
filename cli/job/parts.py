"""The model of a job, with the text encoders and the VAE that go with it."""

from __future__ import annotations

import dataclasses
import re
from dataclasses import dataclass
from typing import TypedDict

from ...errors import QuenchError
from . import models
from .answers import ModelFacts
from .config import Config
from .models import Component, Preset
from .sources import CHECKPOINTS, ENCODERS, MODELS, VAES, ModelSource, Sources, local_facts

_FP8 = "float8_e4m3fn"
_OTHER_LEVEL = {"high": "low", "High": "Low", "HIGH": "LOW", "low": "high", "Low": "High", "LOW": "HIGH"}


@dataclass(frozen=True)
class Loaded:
    """What one loader node reads."""

    names: tuple[str, ...]
    stock: bool  # whether it is one of ComfyUI's own loaders
    checkpoint: bool = False  # a file with a text encoder and a VAE in it


@dataclass(frozen=True)
class Parts:
    family: Preset
    model: Loaded
    encoders: Loaded | None  # None where it is skipped
    vae: Loaded | None
    quant_algo: str | None  # what remains to be applied
    packed: bool  # whether the model is quantized, with scales, in its file
    audio_vae: Loaded | None = None
    low_noise: Parts | None = None  # the same job with the model that takes the later steps


class _Quantizing(TypedDict):
    quant_algo: str | None
    packed: bool


def find_parts(sources: Sources, encodes: bool) -> Parts:
    config, source = sources.config, sources.model()
    family, facts = _ask(sources, source) if sources.server else _guess(sources, source)
    source, second = _pair(sources, source, facts) if family.name == models.WAN_PAIR else (source, None)
    whole = source.shelf == CHECKPOINTS or facts.get("checkpoint", False)
    model = Loaded((source.name,), facts["stock"], whole)
    family = models.ltx2_checkpoint() if whole and family.name == models.LTX2 else family

    def part(component: str, field: str, written: tuple[str, ...], shelf: str, usual: tuple[Component, ...]) -> Loaded:
        if not written and component in facts["components"] and (whole or component != "audio_vae"):
            return model if whole else Loaded((source.name,), stock=False)
        found = [sources.find(field, name, (shelf,)) for name in written]
        found = found or [_usual(sources, component, field, shelf, wanted) for wanted in usual]
        stock = all(sources.describe(entry)["stock"] if sources.server else _seems_stock(entry) for entry in found)
        return Loaded(tuple(entry.name for entry in found), stock)

    def stored(facts: ModelFacts) -> _Quantizing:
        packed = facts.get("packed", bool(facts.get("stored")))
        types = facts.get("stored") if config.quant_dynamic else facts.get("present", facts.get("stored"))
        return {"quant_algo": _algorithm(sources, types, packed) if samples else None, "packed": packed}

    samples, encoders, vae, audio = not config.skips("transformer"), None, None, None
    quantizing = stored(facts)
    if encodes:
        encoders = part("text_encoder", "text_encoder_path", config.text_encoder_path, ENCODERS, family.encoders)
        counts = (1, 2) if family.name == models.LTX2 else (len(family.encoders),)  # its projection may be a file
        if encoders.stock and not encoders.checkpoint and len(encoders.names) not in counts:
            usual = " and ".join(wanted.usual for wanted in family.encoders)
            raise QuenchError(f"text_encoder_path: {family.name} takes {len(family.encoders)}, such as {usual}.")
    if samples and family.audio_vae and config.skips("vae"):
        raise QuenchError("skip_components: a latent file holds no sound beside its video. Do not skip vae.")
    if samples and not config.skips("vae"):
        vae = part("vae", "vae_path", _given(config.vae_path), VAES, (family.vae,))
    if samples and family.audio_vae:
        audio = part("audio_vae", "audio_vae_path", _given(config.audio_vae_path), VAES, (family.audio_vae,))
    parts = Parts(family, model, encoders, vae, **quantizing, audio_vae=audio)
    if second is None or not samples:
        return parts
    theirs = sources.describe(second) if sources.server else facts
    later = dataclasses.replace(parts, model=Loaded((second.name,), theirs["stock"]), **stored(theirs))
    return dataclasses.replace(parts, low_noise=later)


def _given(path: str | None) -> tuple[str, ...]:
    return (path,) if path else ()


def _pair(sources: Sources, source: ModelSource, facts: ModelFacts) -> tuple[ModelSource, ModelSource]:
    """Wan 2.2's models for high noise and for low noise, whichever of them was named."""
    config = sources.config
    if config.calibration_name and config.takes_calibration:
        raise QuenchError("calibration_name: one file cannot serve two models. Use calibration_prompt.")
    if config.low_noise_model_path:
        return source, sources.find("low_noise_model_path", config.low_noise_model_path, (MODELS,))
    if "transformer_2" in facts["components"] or not (source.is_file or sources.server):
        return source, ModelSource(source.shelf, f"{source.name}/transformer_2")
    levels = models.NOISE_LEVEL.findall(config.model_path)
    name = models.NOISE_LEVEL.sub(lambda level: _OTHER_LEVEL.get(level[0], level[0]), config.model_path)
    if name == config.model_path:
        raise QuenchError(f"Nothing tells which model goes with {name}. Name it in low_noise_model_path.")
    try:
        other = sources.find("model_path", name, (MODELS,))
    except QuenchError as error:
        raise QuenchError(
            f"{error}\n{config.model_path} shares its steps with that model. Add it, or name the high-noise one in "
            "model_path and the other in low_noise_model_path, or set model_family to wan to run this one alone."
        ) from None
    return (source, other) if levels[-1].lower() == "high" else (other, source)


def _ask(sources: Sources, source: ModelSource) -> tuple[Preset, ModelFacts]:
    config, facts = sources.config, sources.describe(source)
    family = models.named(config.model_family) if config.model_family else _recognised(config, source, facts)
    if family.name == "flux2" and not facts["guidance_embed"]:
        family = models.klein(large=facts.get("text_width") == models.KLEIN_9B_TEXT)
    return family, facts


def _recognised(config: Config, source: ModelSource, facts: ModelFacts) -> Preset:
    if facts["needs_picture"]:
        raise QuenchError(
            f"model_path: {config.model_path} starts from a picture, and a job gives only text. Choose a T2V model."
        )
    family = models.of_class(facts["class"], config.model_path)
    paired = "transformer_2" in facts["components"] or models.NOISE_LEVEL.search(source.name)
    return (
        models.FAMILIES[models.WAN_PAIR] if family.name == "wan" and (paired or config.low_noise_model_path) else family
    )


def _guess(sources: Sources, source: ModelSource) -> tuple[Preset, ModelFacts]:
    config, (folders, classes) = sources.config, local_facts(source)
    family = models.named(config.model_family) if config.model_family else models.guessed(*classes, config.model_path)
    if family is None:
        family = models.FAMILIES["wan"]
        sources.note(f"Taking {config.model_path} for a Wan model. Set model_family, or let a --server tell.")
    if family.name == "flux" and "schnell" in config.model_path.lower():  # its class is Flux's
        family = family if config.model_family else models.FAMILIES["flux_schnell"]
    if family.name == "flux2" and (klein := re.search("klein(.*9b)?", config.model_path.lower())):
        family = models.klein(large=bool(klein[1]))
    if family.name == "wan" and not config.model_family and (config.low_noise_model_path or "transformer_2" in folders):
        family = models.FAMILIES[models.WAN_PAIR]
    is_ltx2 = family.name == models.LTX2
    in_one_file = family.latent == models.UNET_LATENT or (is_ltx2 and "transformer" not in source.name.lower())
    whole = _seems_stock(source) and (source.shelf == CHECKPOINTS or in_one_file)
    bundled = ["audio_vae" if is_ltx2 else "text_encoder", "vae"]
    components = bundled if whole or not (source.is_file or source.path) else folders
    return family, {"stock": whole, "checkpoint": whole, "components": components}


def _seems_stock(source: ModelSource) -> bool:
    return source.is_file and not source.is_gguf


def _usual(sources: Sources, component: str, field: str, shelf: str, wanted: Component) -> ModelSource:
    """Among the server's files, by name. Parts of other pipelines are not borrowed."""
    if sources.server is None:
        return ModelSource(shelf, wanted.usual)
    pipelines = [name for name in sources.names(shelf) if name in sources.names(MODELS)]
    names = {name: re.split(r"[\\/]", name)[-1].lower() for name in sources.names(shelf) if name not in pipelines}
    found = [name for name, last in names.items() if last == wanted.usual.lower()]
    found = found or [name for name, last in names.items() if re.search(wanted.pattern, last)]
    found = [name for name in found if not ModelSource(shelf, name).is_gguf] or found
    if len(found) != 1:
        have = f"several that may fit: {', '.join(found)}" if found else f"none named like {wanted.usual}"
        skip = "" if component == "audio_vae" else f", or add {component} to skip_components"
        raise QuenchError(
            f"{sources.config.model_path} comes with no {component}, and the server's models/{shelf} has {have}. "
            f"Name one in {field}{skip}.{sources.incomplete()}"
        )
    sources.note(f"Using {found[0]} as the {component}. {field} chooses another.")
    return ModelSource(shelf, found[0])


def _algorithm(sources: Sources, stored: list[str] | None, packed: bool) -> str | None:
    """`stored` is None where no server has read the file."""
    config, wanted = sources.config, sources.config.quant_algo
    if stored is None:
        return wanted if config.quant_dynamic else None
    has_it = wanted in stored or (wanted == "FP8" and _FP8 in stored and "FP8_BLOCK_SCALES" not in stored)
    if config.quant_dynamic:
        return None if has_it and packed else wanted
    if not stored:
        raise QuenchError(
            f"quant_dynamic is false, and {config.model_path} is not quantized. Set quant_dynamic to true, or name a "
            "file from `quench convert`, Quench Save Model or SDNQ."
        )
    if wanted and not has_it:
        raise QuenchError(
            f"quant_dynamic is false and quant_algo is {wanted}, but {config.model_path} holds {', '.join(stored)}. "
            "Set quant_dynamic to true, or remove quant_algo to use it as it is."
        )
    if wanted and not packed:
        sources.note(
            f"{config.model_path} has no scales, so it gets no fp8 matmul. Set quant_dynamic to true for that."
        )
    return None
