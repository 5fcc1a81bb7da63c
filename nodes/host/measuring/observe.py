"""A MODEL that computes every step, and one whose layers can also be watched with hooks."""

from __future__ import annotations

from comfy.patcher_extension import WrappersMP
from comfy_api.torch_helpers.torch_compile import COMPILE_KEY

from ....parallel.sizes import Sizes
from ..call.plan import change_plan, plan_of, set_feature
from ..features.parallel.feature import set_parallel
from ..protocols import Patcher

_STOCK_CACHES = ("easycache", "lazycache")


def uncached(model: Patcher) -> Patcher:
    """A clone that skips no step."""
    out = model.clone()
    for kind in list(out.wrappers):
        for key in _STOCK_CACHES:
            out.remove_wrappers_with_key(kind, key)
    if "step_cache" in plan_of(out).features:
        set_feature(out, "step_cache", None)
    return out


def observable(model: Patcher) -> Patcher:
    """A clone that calls every layer on every step, in this process and uncompiled."""
    out = set_parallel(uncached(model), Sizes())
    out.remove_wrappers_with_key(WrappersMP.APPLY_MODEL, COMPILE_KEY)
    out.remove_additional_models("multigpu")  # its threads would call the hooks in no fixed order
    change_plan(out, compiler=None)
    out.parent = model  # ComfyUI hands a loaded clone to its parent. After an error, one in between would die with it
    return out
