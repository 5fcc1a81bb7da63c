"""Load text encoders as a CLIP."""

from __future__ import annotations

from pathlib import Path
from typing import NamedTuple

import comfy.sd
import folder_paths
import torch

from ....errors import QuenchError
from ....quant.checkpoint import Checkpoint, list_components, open_checkpoint
from ....quant.options import QuantOptions, one_of
from ....quant.storage.tensorfile import read_json, reading
from ..features.clip_vae import route_for_good, token_tables, with_tables
from ..protocols import HostClip
from . import keymaps, llama_cpp
from .dry_run import DryRun
from .fill import LoadOptions, fill
from .operations import file_operations, needs_operations, without_padding
from .source import Source

_REMEDY = "Check that `type` is the model that these text encoders are for, and that all of its encoders are chosen."
_TABLE = "encoder.embed_tokens.weight"
_OPTIONAL = r"\.(logit_scale|text_projection\.weight)$"
# Heads, decoders and towers that the host's encoders do not run, tied copies, and tokenizers.
_UNUSED = (
    r"^(decoder\.|(model\.)?(lm_head|visual)\.|encoder\.embed_tokens\.|vision_|visual_projection|multi_modal_projector)"
    r"|(position_ids|logit_scale|spiece_model|tekken_model|tokenizer_json|rotary_emb\.inv_freq)$"
)


class Encoder(NamedTuple):
    names: tuple[str, ...] = ()  # under which the host takes changes to the config that it has built in
    sizes: tuple[str, ...] = ()  # the entries of config.json to pass on
    rules: keymaps.Rules = ()
    clip_type: str | None = None  # where only one model uses it


_T5 = ("d_model", "d_kv", "d_ff", "num_heads", "num_layers", "vocab_size", "dense_act_fn", "is_gated_act")
_QWEN = (
    *("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers"),
    *("num_attention_heads", "num_key_value_heads", "rms_norm_eps", "rope_theta"),
)
_GEMMA = _QWEN[:-1]  # the host's rotary embedding is not a setting

# By the model_type of config.json.
_ENCODERS = {
    "t5": Encoder(("t5xxl", "t5base"), _T5),
    "umt5": Encoder(("umt5xxl",), _T5, clip_type="wan"),
    "qwen2": Encoder(("qwen25_3b",), _QWEN, keymaps.QWEN_TEXT),
    "qwen2_5_vl": Encoder(("qwen25_3b", "qwen25_7b"), _QWEN, keymaps.QWEN_TEXT),
    "qwen3": Encoder(("qwen3_4b", "qwen3_8b"), _QWEN, keymaps.QWEN_TEXT),
    "llama": Encoder(("llama", "mistral3_24b", "ministral3_3b"), _QWEN),
    "mistral": Encoder(("mistral3_24b", "ministral3_3b"), _QWEN),
    "gemma2": Encoder(("gemma2_2b",), _GEMMA),
    "gemma3_text": Encoder(("gemma3_4b", "gemma3_12b"), _GEMMA),
    "clip_text_model": Encoder(rules=keymaps.CLIP_TEXT),
}

# How a pipeline's class name begins -> the host's type. The first match wins.
_PIPELINES = {
    "Flux2": "flux2",
    "Flux": "flux",
    "Chroma": "chroma",
    "QwenImage": "qwen_image",
    "Wan": "wan",
    "ZImage": "lumina2",
    "StableDiffusion3": "sd3",
    "StableDiffusion": "stable_diffusion",
}


def load_clip(paths: list[Path], clip_type: str, options: LoadOptions) -> HostClip:
    files = [
        open_checkpoint(path, part, options.sdnq_version, strict=False) for path in paths for part in _components(path)
    ]
    kind = comfy.sd.CLIPType[_clip_type(clip_type, files).upper()]
    dry_run = DryRun(" with ".join(str(file.path) for file in files), sum(len(file.entries) for file in files))
    # The host loads a CLIP at once if it starts on its load device. With an index, the CPU never counts as that.
    settings: dict[str, object] = {"initial_device": torch.device("cpu", 1)}
    if any(map(needs_operations, files)):
        settings["custom_operations"] = file_operations()
    with dry_run.explaining(_REMEDY):
        tensors = [dry_run.offer(_source(file)) | _tokenizer(file) for file in files]
        for file, found in zip(files, tensors, strict=True):
            llama_cpp.check_complete(file)
            if comfy.sd.detect_te_model(found) is None and "transformer.resblocks.0.ln_1.weight" not in found:
                raise QuenchError(f"{file.path} is not a text encoder that ComfyUI recognises. Choose another file.")
            settings |= {f"{name}_model_config": _sizes(file) for name in _encoder(file).names}
        embeddings = folder_paths.get_folder_paths("embeddings")
        with dry_run:
            clip = comfy.sd.load_text_encoder_state_dicts(tensors, embeddings, kind, settings)
    llama_cpp.remove_absent_towers(clip.cond_stage_model, files)
    placed = without_padding(dry_run.placements(clip.cond_stage_model, _OPTIONAL, _UNUSED, _REMEDY))
    llama_cpp.keep_half_floats(placed.values())
    tables = token_tables(clip.cond_stage_model)
    chosen = with_tables(QuantOptions.parse(**options.given), tables)
    fill(clip.patcher, "", placed, chosen, options.quantize, torch.float32, tables, dry_run.notes)
    route_for_good(clip.patcher)
    return clip


def _components(path: Path) -> list[str | None]:
    found = list_components(path)
    return [name for name in found if name.startswith("text_encoder")] or ["text_encoder" if found else None]


def _encoder(file: Checkpoint) -> Encoder:
    return _ENCODERS.get(str(file.config.get("model_type")), Encoder())


def _source(file: Checkpoint) -> Source:
    rules = _encoder(file).rules
    # T5's table may be stored under either name. sdnq rounds each copy apart, and runs the encoder's.
    if _TABLE in file.entries and (file.format == "sdnq" or "shared.weight" not in file.entries):
        return Source(file, lambda key: {"shared.weight": None, _TABLE: "shared.weight"}.get(key, key))
    return Source(file, lambda key: keymaps.renamed(key, rules))


def _sizes(file: Checkpoint) -> dict[str, object]:
    config = file.config | (file.config.get("text_config") or {})
    config |= config.get("rope_parameters") or {}
    if "d_model" in config and "dense_act_fn" not in config:  # older T5 configs
        activation = config.get("feed_forward_proj", "relu")
        config |= {"dense_act_fn": activation.removeprefix("gated-"), "is_gated_act": activation.startswith("gated-")}
    if str(config.get("dense_act_fn")).startswith("gelu"):
        config["dense_act_fn"] = "gelu_pytorch_tanh"
    return {name: config[name] for name in _encoder(file).sizes if name in config}


def _tokenizer(file: Checkpoint) -> dict[str, torch.Tensor]:
    """ComfyUI has no UMT5 vocabulary of its own: it expects one among the tensors."""
    if "spiece_model" in file.entries or file.config.get("model_type") != "umt5":
        return {}
    folder = file.files[0].parent
    places = [folder / "spiece.model", folder.parent / "tokenizer" / "spiece.model"]
    if not (path := next((place for place in places if place.is_file()), None)):
        raise QuenchError(f"{file.path} needs its tokenizer. Put the model's spiece.model at {places[1]}.")
    with reading(path) as stream:
        return {"spiece_model": torch.frombuffer(bytearray(stream.read()), dtype=torch.uint8)}


def _clip_type(asked: str, files: list[Checkpoint]) -> str:
    if asked != "auto":
        return one_of("type", asked, [kind.name.lower() for kind in comfy.sd.CLIPType])
    index = files[0].files[0].parent.parent / "model_index.json"
    pipeline = str(read_json(index).get("_class_name")) if index.is_file() else ""
    found = next((kind for name, kind in _PIPELINES.items() if pipeline.startswith(name)), _encoder(files[0]).clip_type)
    if found is None:
        raise QuenchError(f"{files[0].path} does not say which model it serves. Set type, as in Load CLIP.")
    return found
