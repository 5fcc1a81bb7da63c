"""Which method suits a MODEL, and what rules skipping out."""

from __future__ import annotations

from typing import Any

import torch
from comfy.patcher_extension import WrappersMP
from comfy_api.torch_helpers.torch_compile import COMPILE_KEY
from torch import nn

from .....compile.blocks import denoiser_lists
from .....errors import QuenchError
from .....stepcache.options import StepCacheOptions
from ...call.feature import Call
from ...protocols import HostConfig

_FLUX_CONFIGS = ("Flux", "FluxInpaint", "FluxSchnell")
_I2V_BY_SIZE = "wan_i2v"  # the 480P and 720P files differ only in their values
_LATENT_720P = 640 * 960 // 64  # between the two sizes


def choose(config: HostConfig, network: nn.Module, settings: StepCacheOptions) -> tuple[str | None, str | None]:
    """TeaCache's coefficients, or None for first_block; and why `auto` took that."""
    if settings.method == "first_block":
        return None, None
    family, nearest, certain = _published(config, network)
    if settings.coefficients != "auto":
        if family is None or not settings.coefficients.startswith(family):
            raise QuenchError(
                f"coefficients: {settings.coefficients} is for another kind of model than {type(config).__name__}. "
                "Set coefficients to auto."
            )
        return settings.coefficients, None
    if settings.method == "auto":
        return (nearest, None) if certain else (None, "no TeaCache coefficients are known to fit this model")
    if nearest is None:
        remedy = ", or name a set in coefficients" if family else ""
        raise QuenchError(
            f"method: TeaCache has no published coefficients for this model ({type(config).__name__}). "
            f"Set method to auto or first_block{remedy}."
        )
    return nearest, None


def _published(config: HostConfig, network: Any) -> tuple[str | None, str | None, bool]:
    """The kind of indicator, the nearest coefficients, and whether the model's shape is theirs alone."""
    kind, shape = type(config).__name__, config.unet_config
    if kind in _FLUX_CONFIGS and hasattr(next(iter(network.double_blocks), None), "img_mod"):
        depths = len(network.double_blocks), len(network.single_blocks)
        return "flux", "flux", kind == "Flux" and depths == (19, 38)
    if shape.get("image_model") != "wan2.1":
        return None, None, False
    if network.img_emb is not None:
        return "wan", _I2V_BY_SIZE if network.model_type == "i2v" else None, False
    if network.in_dim != network.out_dim or network.out_dim > 16:  # Wan 2.2's I2V and 5B
        return "wan", None, False
    if network.dim > 1536:  # Wan 2.2's two T2V models have this shape too
        return "wan", "wan_t2v_14b", False
    return "wan", "wan_t2v_1.3b", kind == "WAN21_T2V" and (network.dim, len(network.blocks)) == (1536, 30)


def for_latent(coefficients: str | None, x: torch.Tensor) -> str | None:
    if coefficients != _I2V_BY_SIZE:
        return coefficients
    return "wan_i2v_720p" if x.shape[-2:].numel() > _LATENT_720P else "wan_i2v_480p"


def model_refusal(network: nn.Module) -> str | None:
    if type(network).__name__ == "CausalWanModel":
        return "an autoregressive model's blocks must fill their key cache on every step"
    return None if denoiser_lists(network) else "this model has no list of repeated blocks"


def caveat_of(call: Call) -> str | None:
    if "multigpu_thread_device" not in call.options:
        return None
    return (
        "under the multi-GPU node each GPU decides alone, so guidance may mix an estimate with an exact result, which "
        "Quench Parallel's cfg_size avoids"
    )


def check_company(call: Call) -> None:
    """Checked when sampling starts, as these nodes may come later."""
    patcher = call.model.current_patcher
    if (other := call.options.get("easycache")) is not None:
        raise QuenchError(
            f"Quench Step Cache and {other.name} are both on this MODEL, and each would take the other's estimates "
            "for exact results. Remove one of the two nodes."
        )
    if patcher is not None and patcher.get_wrappers(WrappersMP.APPLY_MODEL, COMPILE_KEY):
        raise QuenchError(
            "Quench Step Cache cannot skip blocks inside TorchCompileModel's graph. Use Quench Compile in its place."
        )
    if call.layout.traces_across_blocks:
        raise QuenchError(
            "Quench Step Cache cannot skip blocks inside a larger compiled graph. In Quench Compile, set scope to "
            "blocks and name only blocks in keys."
        )
