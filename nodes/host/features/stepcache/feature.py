"""The step cache's place in the plan."""

from __future__ import annotations

import contextlib
import logging
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from comfy.model_management import is_oom
from comfy.patcher_extension import WrappersMP

from .....compile.blocks import denoiser_lists
from .....compile.swap import wrapped
from .....errors import QuenchError
from .....stepcache.coefficients import COEFFICIENTS
from .....stepcache.options import StepCacheOptions
from .....stepcache.passes import BlockStack, Indicator
from .....stepcache.run import CacheRun
from .....stepcache.schedule import Schedule
from ...call.feature import Call, Feature
from ...call.plan import plan_of, set_feature
from ...protocols import Conds, Executor, HostModel, Patcher, SamplingModel
from .choice import caveat_of, check_company, choose, for_latent, model_refusal
from .parts import Ranges, note_controls, parts_of
from .room import with_room

_WRAPPER = "quench_step_cache"


def cache_steps(source: Patcher, settings: StepCacheOptions) -> Patcher:
    out, feature = source.clone(), None
    if settings.threshold:
        network = source.get_model_object("diffusion_model")
        network = getattr(network, "_orig_mod", network)
        feature = StepCache(settings, *choose(source.model.model_config, network, settings))
        if refusal := model_refusal(network):
            feature.refuse(refusal)
            feature.refusal = refusal
    set_feature(out, "step_cache", feature)
    for kind, wrapper in ((WrappersMP.CALC_COND_BATCH, _note_controls), (WrappersMP.PREPARE_SAMPLING, _leave_room)):
        out.remove_wrappers_with_key(kind, _WRAPPER)
        if feature:  # outermost, as the wrapper of context windows hides the length of the video
            out.wrappers[kind] = {_WRAPPER: [wrapper], **out.wrappers.get(kind, {})}
    return out


@dataclass
class _Sampling:
    run: CacheRun | None = None
    coefficients: str | None = None
    latest: threading.local = field(default_factory=threading.local)  # has each thread's last `call`
    sigmas: torch.Tensor | None = None  # the host gives all calls of a step the same tensor
    sigma: float = 0.0
    caveat: str | None = None


class StepCache(Feature):
    def __init__(self, settings: StepCacheOptions, coefficients: str | None, reason: str | None) -> None:
        self.settings, self.coefficients, self.reason = settings, coefficients, reason
        self.refusal: str | None = None
        self._samplings: weakref.WeakKeyDictionary[HostModel, _Sampling] = (
            weakref.WeakKeyDictionary()
        )  # one for each GPU
        self._last: dict[str, object] = {}
        self.ranges: Ranges = {}

    def refuse(self, why: str) -> None:
        if self.settings.method != "auto":
            raise QuenchError(f"Quench Step Cache cannot skip steps, as {why}. Remove the node.")
        logging.warning("Quench: no step is skipped, as %s.", why)

    def begin(self, patcher: Patcher) -> None:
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
        refill = call.save_controls()

        def repeatable() -> torch.Tensor:
            try:
                return proceed()
            finally:
                refill()

        with self._indicator(call.network) as indicator:
            parts = parts_of(call, sampling.sigma, self.ranges)
            out = run.call(repeatable, call.x, sampling.sigma, parts, indicator, repeated)
        if run.refusal:
            self.refuse(run.refusal)
        return out

    def _start(self, call: Call, sampling: _Sampling) -> CacheRun:
        check_company(call)
        name = sampling.coefficients = for_latent(self.coefficients, call.x)
        sigmas = call.options.get("sample_sigmas", ())
        polynomial = COEFFICIENTS[name][self.settings.use_ret_steps] if name else None
        schedule = Schedule(self.settings, polynomial, float(sigmas[-2]) if len(sigmas) > 1 else 0.0)
        sampling.caveat = caveat_of(call)
        streams = len(call.arguments.get("latent_shapes") or [call.x.shape])
        return CacheRun(BlockStack(denoiser_lists(call.network), streams), schedule, is_oom)

    @contextlib.contextmanager
    def _indicator(self, network: Any) -> Iterator[Indicator | None]:
        if self.coefficients in (None, "flux"):
            yield _modulated_input if self.coefficients else None
            return
        seen: list[torch.Tensor] = []

        def keep(forward: Callable[..., torch.Tensor], *args: object, **kwargs: object) -> torch.Tensor:
            seen.append(forward(*args, **kwargs))
            return seen[-1]

        with wrapped(network.time_projection if self.settings.use_ret_steps else network.time_embedding, keep):
            yield lambda *_: seen[0]

    def end(self, patcher: Patcher) -> None:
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
        if run.calls and not run.stack.outlines:
            sampling.caveat = "the model never called its blocks' forward; it or another node has a way round them"
        if sampling.caveat:
            logging.warning("Quench Step Cache: %s.", sampling.caveat)
        if reason := run.refusal or sampling.caveat:
            self._last["reason"] = reason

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


def _modulated_input(block: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> torch.Tensor:
    given = dict(zip(("img", "txt", "vec"), args, strict=False)) | kwargs
    modulation = block.img_mod(given["vec"])[0]
    return torch.addcmul(modulation.shift[:, :1], block.img_norm1(given["img"]), 1 + modulation.scale[:, :1])


def _note_controls(
    executor: Executor, model: SamplingModel, conds: Conds, *args: object, **kwargs: object
) -> list[torch.Tensor]:
    if isinstance(feature := plan_of(model.current_patcher).features.get("step_cache"), StepCache):
        note_controls(conds, feature.ranges)
    return executor(model, conds, *args, **kwargs)


def _leave_room(executor: Executor, patcher: Patcher, shape: Sequence[int], *args: object, **kwargs: Any) -> object:
    feature = plan_of(patcher).features.get("step_cache")
    if isinstance(feature, StepCache) and not feature.refusal:
        larger = with_room(patcher.model, shape, kwargs.get("model_options") or {}, feature.settings.extrapolate)
        return executor(patcher, larger, *args, **kwargs)
    return executor(patcher, shape, *args, **kwargs)
