"""One request: what was asked for, with the config's defaults, within its limits and rounded for the model."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ...errors import QuenchError
from .config import FPS, FRAMES, GUIDANCE, SECONDS, STEPS, Config
from .models import Preset
from .values import Reader, nearest, number, place, text

DEFAULT_SEED = 42  # Dynamo's

_ANY_SIZE = number(16, 10**9, whole=True)  # so that the config's limit is the one that a refusal names
_READERS: dict[str, Reader[Any]] = {
    "negative_prompt": text,
    "size": text,
    "width": _ANY_SIZE,
    "height": _ANY_SIZE,
    "num_frames": FRAMES,
    "seconds": SECONDS,
    "fps": FPS,
    "num_inference_steps": STEPS,
    "guidance_scale": GUIDANCE,
    "seed": number(0, 2**64 - 1, whole=True),
    "conditioning": place,
}


@dataclass(frozen=True)
class Request:
    prompt: str | None
    negative_prompt: str
    width: int
    height: int
    num_frames: int
    fps: float
    num_inference_steps: int
    guidance_scale: float
    seed: int
    conditioning: str | None
    given: frozenset[str]

    @classmethod
    def parse(cls, config: Config, prompt: str | None, **options: object) -> Request:
        for name in options.keys() - _READERS.keys():
            raise QuenchError(f"Unknown option {name!r}.{nearest(name, _READERS)} Use {', '.join(_READERS)}.")
        given = {name: _READERS[name](name, value) for name, value in options.items() if value is not None}
        given |= _size(given)
        request = cls(
            prompt=None if prompt is None else text("prompt", prompt),
            negative_prompt=given.get("negative_prompt", ""),
            width=given.get("width", config.default_width),
            height=given.get("height", config.default_height),
            num_frames=_frames(config, given),
            fps=given.get("fps", config.default_fps),
            num_inference_steps=given.get("num_inference_steps", config.default_num_inference_steps),
            guidance_scale=given.get("guidance_scale", config.default_guidance_scale),
            seed=given.get("seed", DEFAULT_SEED),
            conditioning=given.get("conditioning", config.conditioning_path),
            given=frozenset(given),
        )
        request._check(config)
        return request

    def for_model(self, config: Config, family: Preset, note: Callable[[str], None]) -> Request:
        step = family.pixel_step
        width, height = self.width // step * step, self.height // step * step
        width, height = max(width, step), max(height, step)
        if (width, height) != (self.width, self.height):
            note(f"{self.width}x{self.height} becomes {width}x{height}, as this model takes multiples of {step}.")
        if not family.frame_step:
            if self.num_frames > 1 and self.given & {"num_frames", "seconds"}:
                raise QuenchError(f"{config.model_path} makes pictures, not videos. Ask for no frames or seconds.")
            return dataclasses.replace(self, width=width, height=height, num_frames=1)
        _within("frame count", self.num_frames, "max_num_frames", config.max_num_frames)
        if family.fps not in (None, self.fps):
            raise QuenchError(f"fps: this model's sound fits only {family.fps:g} frames a second. Ask for that rate.")
        step, fewest = family.frame_step, family.fewest_frames
        _within("frame count", fewest, "max_num_frames", config.max_num_frames)
        runs = min((self.num_frames + 1 - fewest) // step, (config.max_num_frames - fewest) // step)  # as in diffusers
        if (frames := max(runs, 0) * step + fewest) != self.num_frames:
            more = "one" if fewest == 1 else fewest
            note(
                f"{self.num_frames} frames become {frames}, as this model takes {more} more than a multiple of {step}."
            )
        return dataclasses.replace(self, width=width, height=height, num_frames=frames)

    def _check(self, config: Config) -> None:
        _within("width", self.width, "max_width", config.max_width)
        _within("height", self.height, "max_height", config.max_height)
        if config.skips("transformer") and self.conditioning:
            raise QuenchError(
                "With transformer skipped, a job writes conditioning and reads none. Give a prompt alone."
            )
        if config.skips("text_encoder") and not self.conditioning:
            raise QuenchError(
                "skip_components has text_encoder, so a prompt cannot be encoded. Give saved conditioning with "
                '--conditioning or conditioning_path. A job with skip_components = ["transformer"] writes it.'
            )
        if self.prompt is None and not self.conditioning:
            raise QuenchError("There is no prompt. Give one with --prompt, or saved conditioning with --conditioning.")


def _size(given: dict[str, Any]) -> dict[str, int]:
    if "size" not in given:
        return {}
    if given.keys() & {"width", "height"}:
        raise QuenchError("size, and width or height, say the same. Give only one of them.")
    if not (match := re.fullmatch(r"(\d+)\s*[xX\u00d7*]\s*(\d+)", given["size"])):
        raise QuenchError(f"size: cannot read {given['size']!r}. Write width x height, as in 832x480.")
    return {"width": _ANY_SIZE("width", match[1]), "height": _ANY_SIZE("height", match[2])}


def _frames(config: Config, given: dict[str, Any]) -> int:
    """The request wins over the config, and within each, frames win over seconds."""
    if "num_frames" in given:
        return given["num_frames"]
    timed = "default_num_frames" not in config.given and ("fps" in given or "default_seconds" in config.given)
    if "seconds" in given or timed:
        return max(1, round(given.get("seconds", config.default_seconds) * given.get("fps", config.default_fps)))
    return config.default_num_frames


def _within(what: str, value: int, field: str, limit: int) -> None:
    if value > limit:
        raise QuenchError(
            f"A {what} of {value} exceeds {field}, {limit}. Ask for less, or raise {field} in the config."
        )
