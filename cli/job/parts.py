"""The model of a job, with the text encoders and the VAE that go with it."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import Any

from ...errors import QuenchError
from . import models
from .config import Config
from .models import Family, Part
from .sources import CHECKPOINTS, ENCODERS, MODELS, VAES, Source, Sources, local_facts

_FP8 = "float8_e4m3fn"


@dataclass(frozen=True)
class Loaded:
    """What one loader node reads."""

    names: tuple[str, ...]
    stock: bool  # whether it is one of ComfyUI's own loaders
    checkpoint: bool = False  # a file with a text encoder and a VAE in it


@dataclass(frozen=True)
class Parts:
    family: Family
    model: Loaded
    encoders: Loaded | None  # None where it is skipped
    vae: Loaded | None
    quant_algo: str | None  # what remains to be applied
    packed: bool  # whether the model is quantized, with scales, in its file


def find_parts(sources: Sources, encodes: bool) -> Parts:
    config, source = sources.config, sources.model()
    family, facts = _ask(sources, source) if sources.server else _guess(sources, source)
    whole = source.shelf == CHECKPOINTS or facts.get("checkpoint", False)
    model = Loaded((source.name,), facts["stock"], whole)

    def part(component: str, field: str, written: tuple[str, ...], shelf: str, usual: tuple[Part, ...]) -> Loaded:
        if not written and component in facts["components"]:
            return model if whole else Loaded((source.name,), stock=False)
        found = [sources.find(field, name, (shelf,)) for name in written]
        found = found or [_usual(sources, component, field, shelf, wanted) for wanted in usual]
        stock = all(sources.describe(entry)["stock"] if sources.server else _seems_stock(entry) for entry in found)
        return Loaded(tuple(entry.name for entry in found), stock)

    samples, encoders, vae = not config.skips("transformer"), None, None
    packed = facts.get("packed", bool(facts.get("stored")))
    stored = facts.get("stored") if config.quant_dynamic else facts.get("present", facts.get("stored"))
    algorithm = _algorithm(sources, stored, packed) if samples else None
    if encodes:
        encoders = part("text_encoder", "text_encoder_path", config.text_encoder_path, ENCODERS, family.encoders)
        if encoders.stock and not encoders.checkpoint and len(encoders.names) != len(family.encoders):
            usual = " and ".join(wanted.usual for wanted in family.encoders)
            raise QuenchError(f"text_encoder_path: {family.name} takes {len(family.encoders)}, such as {usual}.")
    if samples and not config.skips("vae"):
        vae = part("vae", "vae_path", (config.vae_path,) if config.vae_path else (), VAES, (family.vae,))
    return Parts(family, model, encoders, vae, algorithm, packed)


def _ask(sources: Sources, source: Source) -> tuple[Family, dict[str, Any]]:
    config, facts = sources.config, sources.describe(source)
    family = models.named(config.model_family) if config.model_family else _recognised(config, source, facts)
    if family.name == "flux2" and not facts["guidance_embed"]:
        family = models.klein(large=facts.get("text_width") == models.KLEIN_9B_TEXT)
    return family, facts


def _recognised(config: Config, source: Source, facts: dict[str, Any]) -> Family:
    if facts["needs_picture"]:
        raise QuenchError(
            f"model_path: {config.model_path} starts from a picture, and a job gives only text. Choose a T2V model."
        )
    if "transformer_2" in facts["components"] or re.search(r"(high|low).?noise", source.name, re.IGNORECASE):
        raise QuenchError(
            f"model_path: {config.model_path} shares its steps between two transformers, and a job runs only one. Use "
            "the nodes with two samplers, or set model_family to run this one alone."
        )
    return models.of_class(facts["class"], config.model_path)


def _guess(sources: Sources, source: Source) -> tuple[Family, dict[str, Any]]:
    config, (folders, classes) = sources.config, local_facts(source)
    family = models.named(config.model_family) if config.model_family else models.guessed(*classes, config.model_path)
    if family is None:
        family = models.FAMILIES["wan"]
        sources.note(f"Taking {config.model_path} for a Wan model. Set model_family, or let a --server tell.")
    if family.name == "flux" and "schnell" in config.model_path.lower():  # its class is Flux's
        family = family if config.model_family else models.FAMILIES["flux_schnell"]
    if family.name == "flux2" and (klein := re.search("klein(.*9b)?", config.model_path.lower())):
        family = models.klein(large=bool(klein[1]))
    whole = _seems_stock(source) and (source.shelf == CHECKPOINTS or family.latent == models.UNET_LATENT)
    bundled = whole or not (source.is_file or source.path)
    return family, {"stock": whole, "checkpoint": whole, "components": ["text_encoder", "vae"] if bundled else folders}


def _seems_stock(source: Source) -> bool:
    return source.is_file and not source.is_gguf


def _usual(sources: Sources, component: str, field: str, shelf: str, wanted: Part) -> Source:
    """Among the server's files, by name. Parts of other pipelines are not borrowed."""
    if sources.server is None:
        return Source(shelf, wanted.usual)
    pipelines = [name for name in sources.names(shelf) if name in sources.names(MODELS)]
    names = {name: re.split(r"[\\/]", name)[-1].lower() for name in sources.names(shelf) if name not in pipelines}
    found = [name for name, last in names.items() if last == wanted.usual]
    found = found or [name for name, last in names.items() if re.search(wanted.pattern, last)]
    found = [name for name in found if not Source(shelf, name).is_gguf] or found
    if len(found) != 1:
        have = f"several that may fit: {', '.join(found)}" if found else f"none named like {wanted.usual}"
        raise QuenchError(
            f"{sources.config.model_path} comes with no {component}, and the server's models/{shelf} has {have}. "
            f"Name one in {field}, or add {component} to skip_components.{sources.incomplete()}"
        )
    sources.note(f"Using {found[0]} as the {component}. {field} chooses another.")
    return Source(shelf, found[0])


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
