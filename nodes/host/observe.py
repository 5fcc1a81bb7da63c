"""A MODEL whose layers can be watched with hooks."""

from __future__ import annotations

from typing import Any

from comfy.patcher_extension import WrappersMP
from comfy_api.torch_helpers.torch_compile import COMPILE_KEY

from ...parallel.sizes import Sizes
from .parallel.feature import set_parallel
from .plan import change_plan, plan_of

_STOCK_CACHES = ("easycache", "lazycache")


def observable(model: Any) -> Any:
    """A clone that calls every layer on every step, in this process and uncompiled."""
    out = set_parallel(model, Sizes())
    out.remove_wrappers_with_key(WrappersMP.APPLY_MODEL, COMPILE_KEY)
    for kind in list(out.wrappers):
        for key in _STOCK_CACHES:
            out.remove_wrappers_with_key(kind, key)
    out.remove_additional_models("multigpu")  # its threads would call the hooks in no fixed order
    kept = {key: feature for key, feature in plan_of(out).features.items() if key != "step_cache"}
    change_plan(out, compiler=None, features=kept)
    return out
