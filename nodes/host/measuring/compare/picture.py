"""Show a comparison, as a picture and as text."""

from __future__ import annotations

import math

import numpy as np
import torch
from PIL import Image, ImageDraw, ImageFont

from .measure import Comparison, SampledRun

_PANEL, _GAP, _CHART = 400, 28, 230  # pixels
_WIDTH = 3 * _PANEL + 4 * _GAP
_PAPER, _INK, _FAINT, _RULE, _BAR, _WORST = "#ffffff", "#1b1f24", "#57606a", "#d8dee4", "#3572b0", "#c8431e"
_NAMED = 5  # of the worst layers


def headline(found: Comparison) -> str:
    if broken := [name for name, run in (("A", found.a), ("B", found.b)) if not run.finite]:
        return f"{' and '.join(broken)} gave NaN or infinite values"
    if all(psnr == math.inf for psnr in (found.psnr, *found.other_streams.values())):
        return "Identical results"
    if found.psnr == math.inf:
        return "Identical pictures"
    return f"PSNR {found.psnr:.1f} dB" + ("" if found.decoded else " (of latents)")


def as_text(found: Comparison) -> str:
    lines = [headline(found), *_other_streams(found)]
    lines += [f"{name}: {'; '.join(_figures(run, found))}" for name, run in (("A", found.a), ("B", found.b))]
    worst = [f"  {_percent(error)}  {name}" for name, error in _worst(found.errors)]
    return "\n".join(lines + (["Largest errors by layer:", *worst] if worst else []))


def as_picture(found: Comparison) -> torch.Tensor:
    """An IMAGE."""
    a, b = (run.image.nan_to_num(0, 0, 0).clamp(0, 1) for run in (found.a, found.b))
    difference = (a - b).abs()
    gain = next((gain for gain in (100, 50, 20, 10, 5, 2) if 0 < gain * difference.mean() < 0.15), 1)
    scale = _PANEL / max(a.shape[:2])
    size = max(1, round(a.shape[1] * scale)), max(1, round(a.shape[0] * scale))
    below = 64 + size[1] + 14
    chart = below + 3 * 30 + 24
    page = Image.new("RGB", (_WIDTH, chart + 44 + _CHART + 48 + 28 * _NAMED + _GAP), _PAPER)
    draw = ImageDraw.Draw(page)
    panels = (
        ("A", a, _figures(found.a, found)),
        ("B", b, _figures(found.b, found)),
        (headline(found), difference * gain, [f"Difference, amplified {gain}x", *_notes(found)]),
    )
    for index, (title, image, lines) in enumerate(panels):
        left = _GAP + index * (_PANEL + _GAP)
        _write(draw, left, 22, title, 30 if len(title) < 26 else 22)
        pixels = Image.fromarray((image.expand(-1, -1, 3).clamp(0, 1) * 255).round().byte().numpy())
        page.paste(pixels.resize(size, Image.Resampling.NEAREST if scale > 1 else Image.Resampling.LANCZOS), (left, 64))
        for row, line in enumerate(lines):
            _write(draw, left, below + 30 * row, line, 21)
    _write(draw, _GAP, chart, "Error of each layer of B against A, on the same input", 24)
    _chart(draw, found.errors, chart + 44)
    return torch.from_numpy(np.array(page)).float().div(255).unsqueeze(0)


def _chart(draw: ImageDraw.ImageDraw, errors: dict[str, float], top: int) -> None:
    worst, bottom = _worst(errors), top + _CHART
    if not worst:
        return _write(draw, _GAP, top, "No layer differs." if errors else "The two models share no layer.", 21, _FAINT)
    largest = max(filter(math.isfinite, errors.values()), default=0) or 1.0
    unit = 10 ** math.floor(math.log10(largest / 4))
    tick = next(unit * times for times in (1, 2, 5, 10) if 4 * unit * times >= largest)
    ticks, left, right = math.ceil(largest / tick), _GAP + 84, _WIDTH - _GAP
    for index in range(ticks + 1):
        height = bottom - index * _CHART / ticks
        draw.line((left, height, right, height), _RULE)
        _write(draw, left - 10, height, _percent(index * tick), 18, _FAINT, "rm")
    width = (right - left) / len(errors)
    for index, (name, error) in enumerate(errors.items()):
        if error:
            height = bottom - (error / (ticks * tick) if math.isfinite(error) else 1) * _CHART
            colour = _WORST if name in dict(worst) else _BAR
            draw.rectangle((left + index * width, height, left + (index + 0.75) * width, bottom), colour)
    for x, text, anchor in (
        (left, "first", "la"),
        ((left + right) / 2, f"{len(errors)} layers, in the order in which they run", "ma"),
        (right, "last", "ra"),
    ):
        _write(draw, x, bottom + 8, text, 18, _FAINT, anchor)
    for row, (name, error) in enumerate(worst):
        _write(draw, left - 10, bottom + 48 + 28 * row, _percent(error), 20, _WORST, "ra")
        _write(draw, left, bottom + 48 + 28 * row, name, 20)


def _write(
    draw: ImageDraw.ImageDraw, x: float, y: float, text: str, size: int, colour: str = _INK, anchor: str = "la"
) -> None:
    draw.text((x, y), text, colour, ImageFont.load_default(size), anchor)


def _figures(run: SampledRun, found: Comparison) -> list[str]:
    speed = f"{run.seconds_per_step:.3g} s a step" + (", with loading" if found.timed_first_step else "")
    size = f"Weights {_size(run.weight_bytes)}"
    if run is found.b:
        speed += f", {found.a.seconds_per_step / max(run.seconds_per_step, 1e-9):.2f}x as fast"
        size += f", {run.weight_bytes / found.a.weight_bytes:.0%} of A"
    working = "" if run.working_bytes is None else f" + {_size(run.working_bytes)} at work"
    return [speed, size, f"Loaded {_size(run.resident_bytes)}{working}"]


def _notes(found: Comparison) -> list[str]:
    return [*_other_streams(found)[:1], *([] if found.decoded else ["Rough colours: connect a VAE"])]


def _other_streams(found: Comparison) -> list[str]:
    return [
        f"{name}: identical" if psnr == math.inf else f"{name}: PSNR {psnr:.1f} dB (of latents)"
        for name, psnr in found.other_streams.items()
    ]


def _worst(errors: dict[str, float]) -> list[tuple[str, float]]:
    ranked = sorted(errors.items(), key=lambda entry: -math.inf if math.isnan(entry[1]) else -entry[1])
    return [entry for entry in ranked if entry[1]][:_NAMED]


def _percent(share: float) -> str:
    return f"{100 * share:.3g}%"


def _size(count: int) -> str:
    return f"{count / 1e9:.2f} GB" if count >= 1e9 else f"{count / 1e6:.1f} MB"
