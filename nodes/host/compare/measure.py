"""Sample two MODELs alike, and measure how they differ."""

from __future__ import annotations

import math
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import comfy.model_management as management
import comfy.sample
import comfy.utils
import torch

from ....errors import QuenchError
from ....quant.options import whole_number
from .layers import layer_errors


class Run(NamedTuple):
    image: torch.Tensor  # [height, width, 3]: the first result, or a video's middle frame
    finite: bool
    seconds_per_step: float
    weight_bytes: int
    resident_bytes: int
    working_bytes: int | None  # on a CUDA device, the peak beside the weights


class Comparison(NamedTuple):
    a: Run
    b: Run
    psnr: float
    decoded: bool  # whether the pictures and the PSNR are of pixels, or of latents
    timed_first_step: bool
    errors: dict[str, float]


def compare(
    model_a: Any,
    model_b: Any,
    positive: Any,
    negative: Any,
    latent_image: dict[str, Any],
    seed: int = 0,
    steps: int = 20,
    cfg: float = 1.0,
    sampler_name: str = "euler",
    scheduler: str = "simple",
    vae: Any = None,
) -> Comparison:
    whole_number("steps", steps, 1, "a number of steps")
    form, other = (model.get_model_object("latent_format") for model in (model_a, model_b))
    if type(form) is not type(other) or form.latent_dimensions < 2 or latent_image["samples"].is_nested:
        raise QuenchError(
            f"Quench Compare takes two image or video MODELs of one family, but got {type(form).__name__} and "
            f"{type(other).__name__} latents. Connect a MODEL and a changed copy of it."
        )
    ratios = (latent_image.get(f"downscale_ratio_{axis}") for axis in ("spacial", "temporal"))
    start = comfy.sample.fix_empty_latent_channels(model_a, latent_image["samples"], *ratios)
    noise = comfy.sample.prepare_noise(start, seed, latent_image.get("batch_index"))
    progress = comfy.utils.ProgressBar(2 * steps + 2)

    def sample(model: Any, latent: torch.Tensor, on_step: Callable[[], None] = lambda: None, **options: Any) -> Any:
        def callback(*_: Any) -> None:
            on_step()
            progress.update(1)

        return comfy.sample.sample(
            *(model, noise, steps, cfg, sampler_name, scheduler, positive, negative, latent),
            noise_mask=latent_image.get("noise_mask"),
            callback=callback,
            disable_pbar=not comfy.utils.PROGRESS_BAR_ENABLED,
            seed=seed,
            **options,
        )

    latents, runs, values = [], [], []
    for model in (model_a, model_b):
        clock = _Clock(model.load_device)
        latents.append(latent := sample(model, start, clock.step))
        figures = clock.seconds_per_step(), model.model_size(), model.loaded_size(), clock.working_bytes()
        values.append(latent.float() if vae is None else vae.decode(latent).float())
        image = _preview(form, latent) if vae is None else _middle(values[-1])
        runs.append(Run(image.cpu(), bool(latent.isfinite().all() and values[-1].isfinite().all()), *figures))
    halfway: dict[str, Any] = {"start_step": steps // 2, "last_step": steps // 2 + 1}
    errors = layer_errors(model_a, model_b, lambda model: sample(model, latents[0].nan_to_num(0, 0, 0), **halfway))
    peak = float(values[0].max() - values[0].min()) if vae is None else 1.0
    squared = float((values[0] - values[1]).square().mean())
    psnr = math.inf if squared == 0 else float(10 * torch.tensor(peak**2 / squared).log10())
    return Comparison(runs[0], runs[1], psnr, vae is not None, steps == 1, errors)


class _Clock:
    """It leaves out the first step, which loads, compiles and tunes."""

    def __init__(self, device: torch.device) -> None:
        self.device, self.times = device, [time.perf_counter()]

    def step(self) -> None:
        management.synchronize()
        self.times.append(time.perf_counter())
        if self.device.type == "cuda" and len(self.times) == 2:
            torch.cuda.reset_peak_memory_stats(self.device)

    def seconds_per_step(self) -> float:
        times = self.times[1:] if len(self.times) > 2 else self.times
        return (times[-1] - times[0]) / max(len(times) - 1, 1)

    def working_bytes(self) -> int | None:
        if self.device.type != "cuda" or len(self.times) <= 2:
            return None
        return torch.cuda.max_memory_allocated(self.device) - torch.cuda.memory_allocated(self.device)


def _middle(images: torch.Tensor) -> torch.Tensor:
    return (images[0] if images.ndim == 4 else images[0, images.shape[1] // 2])[..., :3]


def _preview(form: Any, latent: torch.Tensor) -> torch.Tensor:
    """The family's linear guess at the colours, as in the sampler's own preview."""
    latent = form.process_in(latent[:1].float().cpu())
    if form.latent_rgb_factors_reshape is not None:
        latent = form.latent_rgb_factors_reshape(latent)
    channels = _middle(latent.movedim(1, -1)) if form.latent_rgb_factors is None else None
    if channels is None:
        colours = latent.movedim(1, -1) @ torch.tensor(form.latent_rgb_factors)
        channels = _middle(colours + torch.tensor(form.latent_rgb_factors_bias or 0.0))
    return (channels + 1) / 2
