"""A diffusers UNet, such as SDXL's, as ComfyUI describes it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TypedDict

import comfy.model_detection
import comfy.supported_models
import torch

from ....errors import QuenchError
from ....quant.checkpoint import Checkpoint
from ....quant.storage.tensorfile import read_json
from .architecture import Architecture, matching_class
from .diffusers import DiffusersFamily, unsupported

MARKER = "down_blocks.0.resnets.0.time_emb_proj.weight"

_UNET = DiffusersFamily(
    MARKER,
    fixed={
        "act_fn": "silu",
        "norm_num_groups": 32,
        "norm_eps": 1e-5,
        "resnet_time_scale_shift": "default",
        "flip_sin_to_cos": True,
        "freq_shift": 0,
        "center_input_sample": False,
        "downsample_padding": 1,
        "mid_block_scale_factor": 1,
        "resnet_out_scale_factor": 1,
        "only_cross_attention": False,
        "time_embedding_act_fn": None,
        "timestep_post_act": None,
    },
)
_MIDDLES = {None: -2, "UNetMidBlock2D": -1}


class _Predicting(TypedDict, total=False):
    model_type: str
    sampling: dict[str, bool]


def unet_architecture(checkpoint: Checkpoint, tensors: Mapping[str, torch.Tensor]) -> Architecture:
    _UNET.host_settings(checkpoint)
    # Pruned models give a depth for each layer of a level, and the host has tables of the published ones.
    if "block_out_channels" in checkpoint.config and not checkpoint.config.get("reverse_transformer_layers_per_block"):
        settings = _settings(checkpoint)
    else:
        settings = comfy.model_detection.unet_config_from_diffusers_unet(tensors)
        if settings is None:
            raise QuenchError(f"{checkpoint.path} holds a UNet that ComfyUI does not know. Is its config.json missing?")
    cls = matching_class(settings)
    if cls is None and checkpoint.config.get("addition_embed_type") == "text_time":
        cls = comfy.supported_models.SDXL
    if cls is None:
        raise QuenchError(f"{checkpoint.path} holds a UNet that ComfyUI does not know. Use an SD or SDXL model.")
    return Architecture(cls, settings, **_schedule(checkpoint))


def _settings(checkpoint: Checkpoint) -> dict[str, object]:
    config = checkpoint.config
    widths = config["block_out_channels"]

    def by_level(value: int | list[int]) -> list[int]:
        return value if isinstance(value, list) else [value] * len(widths)

    def depths(blocks: list[str], extra: int) -> list[int]:
        levels = zip(blocks, layers, counts, strict=True)
        return [depth * ("CrossAttn" in block) for block, depth, count in levels for _ in range(count + extra)]

    counts, layers = by_level(config["layers_per_block"]), by_level(config.get("transformer_layers_per_block", 1))
    if not all(type(count) is int and count <= len(checkpoint.entries) for count in (*counts, *layers)):
        raise unsupported(checkpoint, "transformer_layers_per_block")
    heads = by_level(config["attention_head_dim"])  # in a UNet's config, that is the number of heads
    sizes = {width // count for width, count in zip(widths, heads, strict=True)}
    if len(sizes) > 1 and len(set(heads)) > 1:
        raise unsupported(checkpoint, "attention_head_dim")
    vector = config.get("projection_class_embeddings_input_dim")
    return {
        "use_checkpoint": False,
        "image_size": 32,
        "use_spatial_transformer": True,
        "legacy": False,
        "use_temporal_attention": False,
        "use_temporal_resblock": False,
        **({"num_classes": "sequential"} if vector else {}),
        "adm_in_channels": vector,
        "in_channels": config["in_channels"],
        "out_channels": config["out_channels"],
        "model_channels": widths[0],
        "channel_mult": [width // widths[0] for width in widths],
        "num_res_blocks": counts,
        "transformer_depth": depths(config["down_block_types"], 0),
        "transformer_depth_output": depths(config["up_block_types"][::-1], 1),
        "transformer_depth_middle": _MIDDLES.get(config.get("mid_block_type", ""), layers[-1]),
        "use_linear_in_transformer": config.get("use_linear_projection", False),
        "context_dim": config["cross_attention_dim"],
        "num_heads": heads[0] if len(sizes) > 1 else -1,
        "num_head_channels": -1 if len(sizes) > 1 else min(sizes),
    }


def _schedule(checkpoint: Checkpoint) -> _Predicting:
    """What a UNet predicts is not in its weights, but in the scheduler of its pipeline."""
    path = checkpoint.files[0].parent.parent / "scheduler" / "scheduler_config.json"
    scheduler = read_json(path) if path.is_file() else {}
    if str(scheduler.get("_class_name")).startswith("EDM"):
        raise QuenchError(f"{path} asks for an EDM schedule. Use the single-file version of this model.")
    if scheduler.get("prediction_type") != "v_prediction":
        return {}
    return {"model_type": "V_PREDICTION", "sampling": {"zsnr": bool(scheduler.get("rescale_betas_zero_snr"))}}
