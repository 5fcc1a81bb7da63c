"""Sample a MODEL on the user's prompts, and keep statistics of what each layer is given."""

from __future__ import annotations

import math
from collections.abc import Callable
from pathlib import Path
from typing import Protocol

import comfy.model_management as management
import comfy.sample
import comfy.utils
import torch

from ....errors import QuenchError
from ....quant.calibration import MEMORY_GB, Calibration, Collector
from ....quant.options import whole_number
from ..call.feature import Call, Feature
from ..call.plan import set_feature
from ..files.paths import write_numbered
from ..protocols import Conditioning, Latent, Patcher
from .latents import starting_point
from .observe import observable

_PARTIAL = ("area", "mask", "start_percent", "end_percent", "clip_start_percent", "clip_end_percent")


class PromptEncoder(Protocol):
    """A CLIP."""

    def tokenize(self, text: str) -> object: ...
    def encode_from_tokens_scheduled(self, tokens: object) -> Conditioning: ...


class CalibrationFeature(Feature):
    def __init__(self, collector: Collector) -> None:
        self.collector = collector

    def run(self, call: Call, proceed: Callable[[], torch.Tensor]) -> torch.Tensor:
        with self.collector.watching(call.network):
            return proceed()

    def report(self) -> dict[str, object]:
        return {"summary": "Calibrating."}


def calibrate(
    model: Patcher,
    clip: PromptEncoder | None = None,
    prompts: str = "",
    conditioning: Conditioning | None = None,
    negative: Conditioning | None = None,
    latent: Latent | None = None,
    steps: int = 8,
    cfg: float = 1.0,
    sigmas: torch.Tensor | None = None,
    memory_gb: float = MEMORY_GB,
) -> tuple[Calibration, str]:
    """The calibration, and a few lines about it."""
    steps = whole_number("steps", steps, 1, "a number of steps") if sigmas is None else len(sigmas) - 1
    if steps < 1:
        raise QuenchError("sigmas: they hold no step. Connect a schedule of at least one step, or disconnect them.")
    collector = Collector(model.get_model_object("diffusion_model"), memory_gb)
    positives = _prompts(clip, prompts, conditioning)
    if negative is None and clip is not None and not math.isclose(cfg, 1.0):
        negative = _encode(clip, "")
    watched = _watched(model, collector)
    latent = latent or {"samples": torch.zeros(1, 4, 128, 128), "downscale_ratio_spacial": 8}
    start = starting_point(model, latent)
    progress = comfy.utils.ProgressBar(steps * len(positives))

    def stepped(*_: object) -> None:
        management.throw_exception_if_processing_interrupted()
        progress.update(1)

    for seed, positive in enumerate(positives):
        with torch.random.fork_rng():  # the host seeds torch to make noise
            comfy.sample.sample(
                *(watched, comfy.sample.prepare_noise(start, seed), steps, cfg, "euler", "simple"),
                *(positive, negative or _blank(positive), start),
                noise_mask=latent.get("noise_mask"),
                sigmas=sigmas,
                callback=stepped,
                disable_pbar=not comfy.utils.PROGRESS_BAR_ENABLED,
                seed=seed,
            )
    calibration = Calibration(collector.finish(), collector.shapes)
    return calibration, f"Sampled {len(positives)} prompts for {steps} steps.\n{describe(calibration)}"


def describe(calibration: Calibration) -> str:
    text = f"Statistics of {len(calibration)} layers, {calibration.nbytes / 1e6:.0f} MB."
    if idle := [name for name in calibration.shapes if name not in calibration]:
        text += f" {len(idle)} layers never ran, such as {idle[0]}; they will be fitted without statistics."
    return text


def save_calibration(calibration: Calibration, prefix: str) -> Path:
    return write_numbered(prefix, calibration.save)


def _watched(model: Patcher, collector: Collector) -> Patcher:
    out = observable(model)
    set_feature(out, "calibration", CalibrationFeature(collector))
    return out


def _prompts(clip: PromptEncoder | None, prompts: str, conditioning: Conditioning | None) -> list[Conditioning]:
    """One conditioning for each prompt. All are encoded first, so that the host swaps its models only once."""
    lines = [line.strip() for line in prompts.splitlines() if line.strip()]
    if lines and clip is None:
        raise QuenchError("clip: prompts need a text encoder. Connect clip, or clear prompts and connect conditioning.")
    if not lines and not conditioning:
        raise QuenchError(
            "Quench Calibrate has no prompt. Connect clip and write one prompt per line, or connect conditioning."
        )
    given = [[[text, {k: v for k, v in extra.items() if k not in _PARTIAL}]] for text, extra in conditioning or ()]
    return given if clip is None else given + [_encode(clip, line) for line in lines]


def _encode(clip: PromptEncoder, text: str) -> Conditioning:
    management.throw_exception_if_processing_interrupted()
    return clip.encode_from_tokens_scheduled(clip.tokenize(text))


def _blank(positive: Conditioning) -> Conditioning:
    """The prompt zeroed out. What else it carries, such as a start image, stays."""
    text, extra = positive[0]
    pooled = extra.get("pooled_output")
    return [[torch.zeros_like(text), extra if pooled is None else extra | {"pooled_output": torch.zeros_like(pooled)}]]
