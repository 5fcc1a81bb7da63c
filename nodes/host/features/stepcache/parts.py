"""Tell a call's conditionings apart, as each keeps its own residuals."""

from __future__ import annotations

from collections.abc import Hashable

import numpy as np

from ...call.feature import Call
from ...protocols import Conds

Ranges = dict[Hashable, list[list[float]]]  # for each conditioning, the sigmas at which its ControlNets start and end


def note_controls(conds: Conds, ranges: Ranges) -> None:
    """The model gets only the sum of a chain of ControlNets, which does not show that one has started or ended."""
    for cond in (cond for group in conds for cond in group or ()):
        if cond.get("uuid") not in ranges:
            control, found = cond.get("control"), []
            while control is not None:
                if ends := getattr(control, "timestep_range", None):
                    found.append([float(np.float32(float(end))) for end in ends])  # as the host compares them
                control = getattr(control, "previous_controlnet", None)
            ranges[cond.get("uuid")] = found


def parts_of(call: Call, sigma: float, ranges: Ranges) -> list[Hashable]:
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
        frozenset((kind, *(add is None for add in adds)) for kind, adds in call.controls.items()),
        tuple(hook.strength for hook in hooks),
    )
    return [(cond, setting, *(start >= sigma >= end for start, end in ranges.get(cond, ()))) for cond in conds]
