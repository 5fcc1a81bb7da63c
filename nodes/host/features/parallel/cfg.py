"""`cfg_size`: give the positive and the negative pass a replica each, so that their workers run at the same time."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from typing import Protocol, cast

import comfy.model_management as management
import comfy.samplers
import torch
from comfy.patcher_extension import WrappersMP

from .....parallel.interleave import Interleaver
from .....parallel.sizes import Sizes
from ...call.plan import plan_of
from ...patcher.record import KEY
from ...protocols import Conds, Executor, Options, SamplingModel

_AROUND_A_PASS = (WrappersMP.CALC_COND_BATCH, WrappersMP.APPLY_MODEL, WrappersMP.DIFFUSION_MODEL)


class _Sized(Protocol):
    """The Parallel feature; feature.py imports this file."""

    sizes: Sizes


def side_by_side(
    executor: Executor, model: SamplingModel, conds: Conds, x: torch.Tensor, sigma: torch.Tensor, options: Options
) -> list[torch.Tensor]:
    """The host joins the passes in one batch only if their prompts are equally long and its own card has the room."""
    features = plan_of(model.current_patcher).features
    feature = cast("_Sized | None", features.get("parallel"))
    given = [index for index, cond in enumerate(conds) if cond]
    if feature is None or feature.sizes.cfg_size == 1 or len(given) < 2 or _may_keep_state(options):
        return executor(model, conds, x, sigma, options)
    inference, grad = torch.is_inference_mode_enabled(), torch.is_grad_enabled()

    @contextlib.contextmanager
    def surroundings() -> Iterator[None]:
        with torch.inference_mode(inference), torch.set_grad_enabled(grad), management.cuda_device_context(x.device):
            yield

    replicas = [given[0::2], given[1::2]]
    if "step_cache" in features and _hosts_first(conds, x, sigma) in replicas[1]:  # the first pass decides for the step
        replicas.reverse()
    groups = [[cond if index in replica else None for index, cond in enumerate(conds)] for replica in replicas]
    passes = [functools.partial(executor, model, group, x, sigma, options) for group in groups]
    results = Interleaver(model.diffusion_model, surroundings).run(passes)
    return [results[index in replicas[1]][index] for index in range(len(conds))]


def _hosts_first(conds: Conds, x: torch.Tensor, sigma: torch.Tensor) -> int | None:
    """The pass with which the host would start: the last of those that can share a batch with the first."""
    entries = ((index, entry) for index, cond in enumerate(conds) for entry in cond or () if "default" not in entry)
    ready = [(index, own) for index, entry in entries if (own := comfy.samplers.get_area_and_mult(entry, x, sigma))]
    return max((index for index, own in ready if comfy.samplers.can_concat_cond(own, ready[0][1])), default=None)


def _may_keep_state(options: Options) -> bool:
    """Whether another node's code runs in a pass, and might be confused by a second one."""
    inner = options.get("transformer_options", {})
    keyed = (each for kind in _AROUND_A_PASS for each in inner.get("wrappers", {}).get(kind, {}).items())
    foreign = any(wrappers and not str(key).startswith(KEY) for key, wrappers in keyed)
    return foreign or is_patched(inner) or bool({"model_function_wrapper", "registered_hooks"} & options.keys())


def is_patched(options: Options) -> bool:
    return any(patches for kind in ("patches", "patches_replace") for patches in options.get(kind, {}).values())
