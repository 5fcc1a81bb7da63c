"""Skip a MODEL's blocks on steps where their result has barely changed."""

from __future__ import annotations

import contextlib
import logging
import math
import threading
import weakref
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from comfy.patcher_extension import WrappersMP
from comfy_api.torch_helpers.torch_compile import COMPILE_KEY
from torch import nn

from ...compile.swap import wrapped
from ...errors import QuenchError
from ...stepcache.coefficients import COEFFICIENTS
from ...stepcache.options import StepCacheOptions
from ...stepcache.passes import Indicator, Stack
from ...stepcache.run import Run
from ...stepcache.schedule import Schedule
from ...stepcache.stages import find_stages
from .features import Call, Feature
from .plan import plan_of, set_feature

_WRAPPER = "quench_step_cache"
_FLUX_CONFIGS = ("Flux", "FluxInpaint", "FluxSchnell")
_I2V_BY_SIZE = "wan_i2v"  # the 480P and 720P files differ only in their values
_LATENT_720P = 640 * 960 // 64  # between the two sizes

Ranges = dict[Hashable, list[list[float]]]  # for each conditioning, the sigmas at which its ControlNets start and end


def cache_steps(source: Any, settings: StepCacheOptions) -> Any:
    out, feature = source.clone(), None
    if settings.threshold:
        network = source.get_model_object("diffusion_model")
        network = getattr(network, "_orig_mod", network)
        feature = StepCache(settings, *_choose(source.model.model_config, network, settings))
        if refusal := _refusal(network):
            feature.refuse(refusal)
            feature.refusal = refusal
    set_feature(out, "step_cache", feature)
    for kind, wrapper in ((WrappersMP.CALC_COND_BATCH, _note_controls), (WrappersMP.PREPARE_SAMPLING, _leave_room)):
        out.remove_wrappers_with_key(kind, _WRAPPER)
        if feature:
            out.add_wrapper_with_key(kind, _WRAPPER, wrapper)
    return out


def _choose(config: Any, network: nn.Module, settings: StepCacheOptions) -> tuple[str | None, str | None]:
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


def _published(config: Any, network: Any) -> tuple[str | None, str | None, bool]:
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


def _refusal(network: nn.Module) -> str | None:
    if type(network).__name__ == "CausalWanModel":
        return "an autoregressive model's blocks must fill their key cache on every step"
    return None if find_stages(network) else "this model has no list of repeated blocks"


@dataclass
class _Sampling:
    run: Run | None = None
    coefficients: str | None = None
    latest: threading.local = field(default_factory=threading.local)  # has each thread's last `call`
    sigmas: torch.Tensor | None = None  # the host gives all calls of a step the same tensor
    sigma: float = 0.0


class StepCache(Feature):
    def __init__(self, settings: StepCacheOptions, coefficients: str | None, reason: str | None) -> None:
        self.settings, self.coefficients, self.reason = settings, coefficients, reason
        self.refusal: str | None = None
        self._samplings: weakref.WeakKeyDictionary[Any, _Sampling] = weakref.WeakKeyDictionary()  # one for each GPU
        self._last: dict[str, Any] = {}
        self.ranges: Ranges = {}

    def refuse(self, why: str) -> None:
        if self.settings.method != "auto":
            raise QuenchError(f"Quench Step Cache cannot skip steps, as {why}. Remove the node.")
        logging.warning("Quench: no step is skipped, as %s.", why)

    def begin(self, patcher: Any) -> None:
        self._last = {}
        if not self.refusal:
            self._samplings[patcher.model] = _Sampling()

    def run(self, call: Call, proceed: Callable[[], torch.Tensor]) -> torch.Tensor:
        sampling = self._samplings.get(call.model)
        if sampling is None:
            return proceed()
        run = sampling.run = sampling.run or self._start(call, sampling)
        if run.refusal:
            return proceed()
        sigmas = call.options.get("sigmas", call.sigma)
        if sigmas is not sampling.sigmas:
            sampling.sigmas, sampling.sigma = sigmas, float(sigmas.max())
        repeated = getattr(sampling.latest, "call", lambda: None)() is call
        sampling.latest.call = weakref.ref(call)
        with self._indicator(call.network) as indicator:
            parts = _parts(call, sampling.sigma, self.ranges)
            out = run.call(_repeatable(call, proceed), call.x, sampling.sigma, parts, indicator, repeated)
        if run.refusal:
            self.refuse(run.refusal)
        return out

    def _start(self, call: Call, sampling: _Sampling) -> Run:
        _check_company(call)
        name = self.coefficients
        if name == _I2V_BY_SIZE:
            name = "wan_i2v_720p" if call.x.shape[-2:].numel() > _LATENT_720P else "wan_i2v_480p"
        sampling.coefficients = name
        sigmas = call.options.get("sample_sigmas", ())
        polynomial = COEFFICIENTS[name][self.settings.use_ret_steps] if name else None
        schedule = Schedule(self.settings, polynomial, float(sigmas[-2]) if len(sigmas) > 1 else 0.0)
        return Run(Stack(find_stages(call.network)), schedule)

    @contextlib.contextmanager
    def _indicator(self, network: Any) -> Iterator[Indicator | None]:
        if self.coefficients in (None, "flux"):
            yield _modulated_input if self.coefficients else None
            return
        seen: list[torch.Tensor] = []

        def keep(forward: Any, *args: Any, **kwargs: Any) -> torch.Tensor:
            seen.append(forward(*args, **kwargs))
            return seen[-1]

        with wrapped(network.time_projection if self.settings.use_ret_steps else network.time_embedding, keep):
            yield lambda *_: seen[0]

    def end(self, patcher: Any) -> None:
        sampling, self.ranges = self._samplings.pop(patcher.model, None), {}
        if sampling is None or (run := sampling.run) is None:
            return
        self._last = {
            "coefficients": sampling.coefficients,
            "steps": run.schedule.steps,
            "steps_skipped": len(run.schedule.skipped),
            "skipped": run.schedule.skipped,
            "calls": run.calls,
            "calls_skipped": run.calls_skipped,
        }
        if run.refusal or (run.calls and not run.stack.outlines):
            self._last["reason"] = run.refusal or "the model never called its blocks; another node may have its forward"

    def report(self) -> dict[str, Any]:
        part = {
            "method": "teacache" if self.coefficients else "first_block",
            "threshold": self.settings.threshold,
            "coefficients": self.coefficients,
            "reason": self.refusal or self.reason,
            "steps": 0,
            "steps_skipped": 0,
            "skipped": [],
            "calls": 0,
            "calls_skipped": 0,
            **self._last,
        }
        how = ", ".join(str(part[key]) for key in ("method", "coefficients") if part[key])
        what = f"{part['steps_skipped']} of {part['steps']} steps skipped" if self._last else "no step skipped yet"
        return part | {"summary": f"Step cache ({how}): {what}" + (f" ({part['reason']})" if part["reason"] else "")}


def _check_company(call: Call) -> None:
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


def _modulated_input(block: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> torch.Tensor:
    given = dict(zip(("img", "txt", "vec"), args, strict=False)) | kwargs
    modulation = block.img_mod(given["vec"])[0]
    return torch.addcmul(modulation.shift[:, :1], block.img_norm1(given["img"]), 1 + modulation.scale[:, :1])


def _note_controls(executor: Any, model: Any, conds: list[Any], *args: Any, **kwargs: Any) -> Any:
    """The model gets only the sum of a chain of ControlNets, which does not show that one has started or ended."""
    feature = plan_of(model.current_patcher).features.get("step_cache")
    for cond in (cond for group in conds for cond in group or ()):
        if isinstance(feature, StepCache) and cond.get("uuid") not in feature.ranges:
            control, ranges = cond.get("control"), []
            while control is not None:
                if ends := getattr(control, "timestep_range", None):
                    ranges.append([float(np.float32(float(end))) for end in ends])  # as the host compares them
                control = getattr(control, "previous_controlnet", None)
            feature.ranges[cond.get("uuid")] = ranges
    return executor(model, conds, *args, **kwargs)


def _leave_room(executor: Any, patcher: Any, shape: Any, *args: Any, **kwargs: Any) -> Any:
    """The host fills the card with weights up to its estimate for a latent, so it is told of a larger batch."""
    network, feature = patcher.model.diffusion_model, plan_of(patcher).features.get("step_cache")
    width = next(filter(None, (getattr(network, name, None) for name in ("dim", "hidden_size", "inner_dim"))), None)
    known = isinstance(width, int) and len(shape) > 3  # a packed latent does not show its tokens
    if isinstance(feature, StepCache) and known and (needed := patcher.memory_required(shape)):
        tokens = shape[0] * math.prod(shape[2:]) / 4  # patches of 2 x 2
        copies = len(find_stages(network)) * (2 * (1 + feature.settings.extrapolate) + 1)  # two passes, and an anchor
        held = copies * tokens * width * patcher.model.get_dtype_inference().itemsize
        shape = (shape[0] * (1 + held / needed), *shape[1:])
    return executor(patcher, shape, *args, **kwargs)


def _parts(call: Call, sigma: float, ranges: Ranges) -> list[Hashable]:
    """A name for each conditioning in the batch. It changes with whatever makes an earlier residual wrong."""
    options, patcher = call.options, call.model.current_patcher
    conds: list[Hashable] = list(options.get("uuids") or [None])
    if len(call.x) % len(conds):  # another node has split the batch
        conds = [tuple(conds)]
    hooks = getattr(getattr(patcher, "current_hooks", None), "hooks", ())
    setting = (
        (len(call.x) // len(conds), *call.x.shape[1:]),
        tuple(getattr(options.get("context_window"), "index_list", ())),
        frozenset(options),
        frozenset((kind, len(patches)) for kind, patches in options.get("patches", {}).items()),
        frozenset((kind, key) for kind, patches in options.get("patches_replace", {}).items() for key in patches),
        frozenset((kind, *(add is None for add in adds)) for kind, adds in _control(call).items()),
        tuple(hook.strength for hook in hooks),
    )
    return [(cond, setting, *(start >= sigma >= end for start, end in ranges.get(cond, ()))) for cond in conds]


def _control(call: Call) -> dict[str, list[Any]]:
    control = call.arguments.get("control")
    return {kind: adds for kind, adds in control.items() if isinstance(adds, list)} if isinstance(control, dict) else {}


def _repeatable(call: Call, proceed: Callable[[], torch.Tensor]) -> Callable[[], torch.Tensor]:
    """A UNet empties the ControlNet's lists as it goes."""
    lists = [(adds, list(adds)) for adds in _control(call).values()]

    def again() -> torch.Tensor:
        try:
            return proceed()
        finally:
            for adds, full in lists:
                adds[:] = full

    return again
