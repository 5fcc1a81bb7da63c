"""Run a MODEL through the stock sampler once for each size."""

from __future__ import annotations

import itertools
import math
import re

import comfy.sample
import comfy.utils
import torch

from ....errors import QuenchError
from ....families import AUDIO
from ....quant.options import whole_number
from ....quant.patterns import split_patterns
from ..protocols import Conditioning, Latent, Patcher
from .latents import joined, latent_form, noise_for, starting_point

MAX_STEPS = 10_000  # the stock sampler's. The host does not check a number that comes through a link
MAX_SHAPES = 1024
MAX_VALUES = 2**26  # of a latent
MAX_PIXELS = 8192**2  # of a frame

_LARGEST = 16384  # of the host's own size and length inputs
_TOKENS = 77
_WIDTH_SETTINGS = ("context_dim", "context_in_dim", "joint_attention_dim", "cap_feat_dim", "text_dim")
_TEXT_LAYERS = ("txt_in", "text_embedding.0", "context_embedder", "cap_embedder.1", "condition_proj")


def warm_up(
    model: Patcher,
    steps: int = 1,
    sizes: str = "1024x1024",
    frames: str = "1",
    cfg: float = 1.0,
    conditioning: Conditioning | None = None,
    latent: Latent | None = None,
) -> None:
    whole_number("steps", steps, 0, f"0 (none) or a number of steps up to {MAX_STEPS:,}", MAX_STEPS)
    if not math.isfinite(cfg):
        raise QuenchError(f"cfg: {cfg} is not allowed. Use that of your sampler, such as 1 or 5.")
    shapes = [] if latent else _latent_shapes(model, sizes, frames)
    if not steps:
        return
    if conditioning is None:
        conditioning = [
            [torch.zeros(1, _TOKENS, _text_width(model)), {"pooled_output": torch.zeros(1, _pooled_width(model))}]
        ]
    progress = comfy.utils.ProgressBar(steps * (len(shapes) or 1))
    for each in [latent] if latent else (_empty_latent(model, shape) for shape in shapes):
        start = starting_point(model, each)
        comfy.sample.sample(
            *(model, noise_for(start, 0), steps, cfg, "euler", "simple", conditioning, conditioning, start),
            noise_mask=each.get("noise_mask"),
            callback=lambda *_: progress.update(1),
            disable_pbar=not comfy.utils.PROGRESS_BAR_ENABLED,
            seed=0,
        )


def _empty_latent(model: Patcher, shape: tuple[int, ...]) -> Latent:
    network, video = model.get_model_object("diffusion_model"), torch.zeros(shape)
    if (audio := AUDIO.get(type(network).__name__)) is None:
        return {"samples": video}
    frames = (shape[2] - 1) * latent_form(model).temporal_downscale_ratio + 1
    return {"samples": joined([video, torch.zeros(1, *audio(network, frames))])}


def _latent_shapes(model: Patcher, sizes: str, frames: str) -> list[tuple[int, ...]]:
    form = latent_form(model)
    if form.latent_dimensions not in (2, 3):
        raise QuenchError("latent: sizes and frames describe only images and videos. Connect the latent to sample.")
    areas = _numbers("sizes", sizes, r"(\d+)\s*[x\u00d7*]\s*(\d+)", form.spacial_downscale_ratio, "1024x1024, 832x480")
    counts = _numbers("frames", str(frames).strip() or "1", r"(\d+)", 1, "1, 81")
    if form.latent_dimensions == 2 and counts != [(1,)]:
        raise QuenchError("frames: this is an image model. Set frames to 1.")
    if len(areas) * len(counts) > MAX_SHAPES:
        raise QuenchError(
            f"sizes and frames: {len(areas):,} sizes at {len(counts):,} lengths are beyond the limit of "
            f"{MAX_SHAPES:,} runs. Give only those that you will ask for."
        )
    shapes = []
    for (width, height), (count,) in itertools.product(areas, counts):
        time = [(count - 1) // form.temporal_downscale_ratio + 1] * (form.latent_dimensions - 2)
        area = height // form.spacial_downscale_ratio, width // form.spacial_downscale_ratio
        shapes.append((1, form.latent_channels, *time, *area))
        if width * height > MAX_PIXELS or math.prod(shapes[-1]) > MAX_VALUES:
            raise QuenchError(
                f"sizes and frames: {width}x{height} with {count} frames is beyond the limits of {MAX_PIXELS:,} pixels "
                f"in a frame and {MAX_VALUES:,} values in the latent. Use a smaller size or fewer frames."
            )
    return list(dict.fromkeys(shapes))


def _numbers(field: str, text: str, pattern: str, lowest: int, example: str) -> list[tuple[int, ...]]:
    found = []
    for entry in split_patterns(text, field) or ("",):
        match = re.fullmatch(pattern, entry, re.IGNORECASE)
        if match is None or not all(lowest <= int(number) <= _LARGEST for number in match.groups()):
            raise QuenchError(
                f"{field}: cannot use {entry!r}. Write numbers from {lowest} to {_LARGEST}, as in: {example}"
            )
        found.append(tuple(map(int, match.groups())))
    return list(dict.fromkeys(found))


def _text_width(model: Patcher) -> int:
    config, layers = model.model.model_config.unet_config, dict(model.model.diffusion_model.named_modules())
    widths = [getattr(layers.get(name), "in_features", None) for name in _TEXT_LAYERS] + [
        *map(config.get, _WIDTH_SETTINGS)
    ]
    if width := next((width for width in widths if isinstance(width, int)), None):
        return width
    raise QuenchError("conditioning: no blank prompt is known for this model. Connect a real one to Quench Warmup.")


def _pooled_width(model: Patcher) -> int:
    config = model.model.model_config.unet_config
    return config.get("vec_in_dim") or (2048 if config.get("adm_in_channels") == 2048 else 1280)
