"""What a node adds to the plan, beside quantizing and compiling."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol

import torch
from torch import nn

from ..patcher.record import Shared
from ..protocols import HostModel, Options, Patcher

if TYPE_CHECKING:
    from ....compile.runner import Compiler
    from ....kernels.trace import Trace

# Features are entered in this order, whatever the order of their nodes. So the first is outermost around the model's
# call, and the last is outermost around a block: a block that the step cache skips is neither fetched nor sent.
ORDER = ("attention", "parallel", "offload", "calibration", "step_cache")


class PlanView(Protocol):
    """What a feature sees of the Plan; plan.py imports this file."""

    compiler: Compiler | None
    features: Mapping[str, Feature]


class LayoutView(Protocol):
    """What a feature sees of the Layout."""

    trace: Trace
    traces_across_blocks: bool
    preferred_attention: str | None


@dataclass(frozen=True)
class Call:
    """One call of `apply_model`. Kernels and runners are in place."""

    model: HostModel
    network: nn.Module
    plan: PlanView
    layout: LayoutView
    x: torch.Tensor
    sigma: torch.Tensor
    options: Options  # this call's own shallow copy of `transformer_options`
    arguments: Mapping[str, Any]  # the others, by name: c_concat, c_crossattn, control and the family's own

    @property
    def controls(self) -> dict[str, list[torch.Tensor | None]]:
        """What ControlNets add, by where they add it."""
        control = self.arguments.get("control")
        items = control.items() if isinstance(control, dict) else ()
        return {kind: adds for kind, adds in items if isinstance(adds, list)}

    def save_controls(self) -> Callable[[], None]:
        """A UNet empties those lists as it goes. The result fills them again, so that the call can be repeated."""
        saved = [(adds, list(adds)) for adds in self.controls.values()]

        def refill() -> None:
            for adds, full in saved:
                adds[:] = full

        return refill


class Feature(Shared):
    """It holds no module between runs, so that the MODEL can be freed."""

    def __deepcopy__(self, memo: dict[int, object]) -> Feature:
        return self

    def begin(self, patcher: Patcher) -> None:
        """Before a sampling run."""

    def run(self, call: Call, proceed: Callable[[], torch.Tensor]) -> torch.Tensor:
        return proceed()

    def end(self, patcher: Patcher) -> None:
        """After a sampling run, also one that failed or was cancelled. It may come without a `begin`."""

    def report(self) -> dict[str, Any]:
        """Its part of the report. `summary` is a line to read."""
        raise NotImplementedError
