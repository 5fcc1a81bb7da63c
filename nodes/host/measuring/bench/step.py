"""Time a step of one Flux through the stock sampler: in float, in ComfyUI's int8, and with Quench's nodes."""

from __future__ import annotations

import gc
import math
import statistics
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass, field

import comfy.memory_management
import comfy.model_management as management
import comfy.model_prefetch
import comfy.sample
import comfy.sd
import torch
from comfy.model_patcher import ModelPatcher
from comfyui_version import __version__ as host_version

from .....errors import QuenchError
from .....kernels.attention.library import installed
from .....kernels.gpu.probe import brief, lost_context
from .....quant.options import QuantOptions
from ...contract import require
from ...features.optimize import optimize_model, report_choices
from ...features.quantize import quantize_model
from ..calibrate import calibrate
from ..report import build_report
from . import flux

FLOAT, HOST_INT8, QUENCH, W4A4 = "stock float", "ComfyUI int8", "Quench Optimize", "Quench W4A4_SVD"
_SECONDS = 90  # for the rounds after the first


@dataclass
class TimedModel:
    name: str
    make: Callable[[], ModelPatcher]
    model: ModelPatcher | None = None
    seconds: list[float] = field(default_factory=list)  # for a step, in each round
    peak_bytes: int | None = None
    change: torch.Tensor | None = None  # what sampling added to the noise
    failure: str = ""


def report(device: str, rounds: int, quick: bool, w4a4: bool = False) -> dict[str, object]:
    """Plain data. `skipped` alone says why nothing could be measured."""
    try:
        require("bench", "optimize", "sampling")
    except QuenchError as error:
        return {"skipped": str(error).removesuffix(".")}
    if (asked := torch.device(device)).type == "cuda":
        torch.cuda.set_device(asked)
    if (found := management.get_torch_device()).type != asked.type:
        return {"skipped": f"ComfyUI runs on {found} here, not on {asked}"}
    if quick:
        size, note = flux.QUICK, ""
    elif found.type == "cpu":
        size, note = flux.on_cpu()
    else:
        size, note = flux.fitting(management.get_free_memory(found), management.get_free_memory(torch.device("cpu")))
    with torch.inference_mode():
        results = measure(size, found, rounds, w4a4)
    return {
        "title": f"A step of Flux, {size}",
        "size": size._asdict(),
        "note": note,
        "versions": f"ComfyUI {host_version}, comfy-kitchen {installed('comfy-kitchen')}",
        "dynamic_vram": comfy.memory_management.aimdo_enabled,
        "results": results,
    }


def measure(size: flux.Size, device: torch.device, rounds: int, w4a4: bool = False) -> list[dict[str, object]]:
    """They are interleaved, so that a change in the card's clock touches all alike. One is on the device at a time."""
    tensors, load = flux.checkpoint(size, device), comfy.sd.load_diffusion_model_state_dict
    source = load(dict(tensors))
    entries = [
        TimedModel(FLOAT, lambda: source),
        TimedModel(HOST_INT8, lambda: load(flux.as_host_int8(tensors, device))),
        TimedModel(QUENCH, lambda: optimize_model(source, "balanced")),
        *[TimedModel(W4A4, lambda: _in_four_bits(source, size))] * w4a4,
    ]
    deadline = math.inf
    for _ in range(rounds):
        for entry in (entry for entry in entries if not entry.failure):
            try:
                _take_turn(entry, size, device)
            except Exception as error:  # one that cannot run here must not cost the others their figures
                if lost_context(error):
                    raise
                entry.failure = f"failed: {brief(error)}"
        deadline = min(deadline, time.monotonic() + _SECONDS)
        needed = sum(_steps(device)) * sum(entry.seconds[-1] for entry in entries if entry.seconds)
        if time.monotonic() + needed > deadline:
            break
    rows = [_row(entry, *entries[:2]) for entry in entries]
    _unload()
    return rows


def _inputs(size: flux.Size, seed: int) -> tuple[torch.Tensor, list[object]]:
    """Noise and a prompt."""
    generator, side = torch.Generator().manual_seed(seed), size.side // 8
    shapes = (flux.CHANNELS, side, side), (size.text_tokens, flux.TEXT_WIDTH), (flux.POOLED_WIDTH,)
    noise, text, pooled = (torch.randn(1, *shape, generator=generator) for shape in shapes)
    return noise, [[text, {"pooled_output": pooled}]]


def _in_four_bits(source: ModelPatcher, size: flux.Size) -> ModelPatcher:
    noise, prompt = _inputs(size, 1)
    calibration, _ = calibrate(source, conditioning=prompt, latent={"samples": torch.zeros_like(noise)}, steps=2)
    _unload()
    options = QuantOptions.parse(algorithm="W4A4_SVD", calibration=calibration)
    return optimize_model(quantize_model(source, options), "balanced")


def _steps(device: torch.device) -> tuple[int, int]:
    """Those that load, compile, tune and capture, and those that are timed."""
    return (1, 1) if device.type == "cpu" else (4, 4)


def _take_turn(entry: TimedModel, size: flux.Size, device: torch.device) -> None:
    _unload()
    first, before = entry.model is None, _used(device)
    if entry.model is None:
        print(f"  preparing {entry.name}", file=sys.stderr, flush=True)
        entry.model = entry.make()
    model, marks = entry.model, []
    warm, timed = _steps(device)
    start = warm + (first and device.type == "cuda")  # one more step refills the allocator after it was emptied

    def after_step(step: int, *_: object) -> None:
        if step + 1 == warm and first and device.type == "cuda":
            management.soft_empty_cache()
            torch.cuda.reset_peak_memory_stats(device)
        if step + 1 in (start, start + timed):  # in between, the host may run ahead as it does in use
            if device.type != "cpu":
                torch.accelerator.synchronize(device)
            marks.append(time.perf_counter())
        if len(marks) == 2 and first and device.type == "cuda":
            paged = model.loaded_size() - model.model.model_loaded_weight_memory  # which torch does not count
            driver, allocated = _used(device)[0] - before[0], torch.cuda.max_memory_allocated(device) - before[1]
            entry.peak_bytes = max(driver, allocated + paged)

    noise, prompt = _inputs(size, 0)
    out = comfy.sample.sample(
        *(model, noise, start + timed, 1.0, "euler", "simple", prompt, prompt, torch.zeros_like(noise)),
        callback=after_step,
        disable_pbar=True,
        seed=0,
    )
    entry.seconds.append((marks[1] - marks[0]) / timed)
    if first:
        entry.change = model.model.process_latent_in(out.cpu()).double() - noise


def _used(device: torch.device) -> tuple[int, int]:
    """Bytes of a card, by the driver and by torch. Only the driver sees CUDA graphs and the allocator's spare pool."""
    if device.type != "cuda":
        return 0, 0
    free, total = torch.cuda.mem_get_info(device)
    return total - free, torch.cuda.memory_allocated(device)


def _unload() -> None:
    if comfy.memory_management.aimdo_enabled:  # as the server does after each node
        management.reset_cast_buffers()
        comfy.model_prefetch.cleanup_prefetch_queues()
    management.unload_all_models()
    gc.collect()
    management.soft_empty_cache()


def _row(entry: TimedModel, in_float: TimedModel, host_int8: TimedModel) -> dict[str, object]:
    ours, *theirs = (statistics.median(each.seconds) if each.seconds else None for each in (entry, in_float, host_int8))
    speedups = [other / ours if other and ours else None for other in theirs]
    error, failure = None, entry.failure
    if entry.change is not None and not entry.change.isfinite().all():
        failure = failure or "its result is not finite"
    elif entry.change is not None and in_float.change is not None:
        error = float((entry.change - in_float.change).norm() / in_float.change.norm())
    row: dict[str, object] = {
        "name": entry.name,
        "ms": ours and 1000 * ours,
        "speedup": speedups[0],
        "speedup_over_host_int8": speedups[1],
        "weight_bytes": entry.model and entry.model.model_size(),
        "peak_bytes": entry.peak_bytes,
        "error": error if error is None or math.isfinite(error) else None,
        "rounds": len(entry.seconds),
        "kernels": [],
        "note": failure,
        "failed": bool(failure),
    }
    if entry.name in (QUENCH, W4A4) and entry.model is not None:
        row |= {"kernels": sorted(build_report(entry.model)["kernels"]), "choices": report_choices(entry.model)}
    return row
