"""The diffusers models whose keys or sizes ComfyUI's own detection does not cover."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from ....errors import QuenchError
from ....quant.checkpoint import Checkpoint
from . import keymaps

Config = Mapping[str, Any]


@dataclass(frozen=True)
class DiffusersFamily:
    marker: str  # how a key begins that only this layout has
    rules: keymaps.Rules = ()
    # The host's detection fixes these at the published sizes. Each comes from config.json, where that has it.
    settings: Mapping[str, str | Callable[[Config], object]] = field(default_factory=dict)
    fixed: Config = field(default_factory=dict)  # entries of config.json for which the host has no setting
    host_class: str | None = None  # where the host would take an unpublished size for another family

    def host_settings(self, checkpoint: Checkpoint) -> dict[str, object]:
        config, found = checkpoint.config, {}
        for name, value in self.fixed.items():
            if config.get(name, value) != value:
                raise unsupported(checkpoint, name)
        for name, rule in self.settings.items():
            try:
                found[name] = config[rule] if isinstance(rule, str) else rule(config)
            except KeyError:
                continue
        return found


def unsupported(checkpoint: Checkpoint, name: str) -> QuenchError:
    return QuenchError(
        f"The config.json of {checkpoint.path} has {name} = {checkpoint.config.get(name)!r:.80}, which ComfyUI's "
        "version of this model cannot follow. Use another version of the model."
    )


def _width(config: Config) -> int:
    return config["num_attention_heads"] * config["attention_head_dim"]


def _outputs(config: Config) -> int:
    return config.get("out_channels") or config["in_channels"]


def _reference_method(config: Config) -> str:
    if config.get("use_additional_t_cond"):
        return "negative_index"
    return "index_timestep_zero" if config["zero_cond_t"] else "index"


_FLUX = {"num_heads": "num_attention_heads", "axes_dim": "axes_dims_rope"}

# By the class name in config.json. Without one, the first whose marker the file has.
FAMILIES = {
    "ChromaTransformer2DModel": DiffusersFamily(
        "distilled_guidance_layer.layers.0.linear_1.",
        keymaps.FLUX,
        {**_FLUX, "out_dim": _width, "hidden_dim": "approximator_hidden_dim", "n_layers": "approximator_layers"},
        # The host numbers the modulations as for the published depths.
        {"patch_size": 1, "num_layers": 19, "num_single_layers": 38, "approximator_num_channels": 64},
    ),
    "Flux2Transformer2DModel": DiffusersFamily(
        "double_stream_modulation_img.linear.",
        keymaps.FLUX,
        {**_FLUX, "out_channels": _outputs, "mlp_ratio": "mlp_ratio", "theta": "rope_theta"},
        {"patch_size": 1, "eps": 1e-6},
    ),
    "FluxTransformer2DModel": DiffusersFamily(
        "single_transformer_blocks.0.proj_mlp.",
        keymaps.FLUX,
        {**_FLUX, "out_channels": lambda config: _outputs(config) // 4},
        {"patch_size": 1},
    ),
    "QwenImageTransformer2DModel": DiffusersFamily(
        "transformer_blocks.0.img_mod.1.",
        settings={
            **{name: name for name in ("num_attention_heads", "attention_head_dim", "joint_attention_dim")},
            **{name: name for name in ("axes_dims_rope", "out_channels", "patch_size")},
            "default_ref_method": _reference_method,
        },
    ),
    "WanTransformer3DModel": DiffusersFamily(
        "condition_embedder.time_proj.",
        keymaps.WAN,
        {
            **{name: name for name in ("text_dim", "freq_dim", "ffn_dim", "eps", "cross_attn_norm")},
            "num_heads": "num_attention_heads",
            "in_dim": "in_channels",
        },
        {"patch_size": [1, 2, 2], "qk_norm": "rms_norm_across_heads"},
    ),
    "ZImageTransformer2DModel": DiffusersFamily(
        "all_x_embedder.2-1.",
        keymaps.Z_IMAGE,
        {
            **{name: name for name in ("in_channels", "n_heads", "n_kv_heads", "n_refiner_layers", "norm_eps")},
            **{name: name for name in ("axes_dims", "rope_theta")},
            "time_scale": "t_scale",
            "ffn_dim_multiplier": lambda _: 8 / 3,
            "multiple_of": lambda _: 1,
            "z_image_modulation": lambda _: True,
            "pad_tokens_multiple": lambda _: 32,
        },
        host_class="ZImage",
    ),
}


def family_of(checkpoint: Checkpoint, keys: list[str]) -> DiffusersFamily | None:
    """The keys have the last word: a file with ComfyUI's keys may lie beside any config.json."""
    named = checkpoint.config.get("_class_name")
    families = [family for name, family in FAMILIES.items() if named in (None, name)]
    return next((family for family in families if any(key.startswith(family.marker) for key in keys)), None)
