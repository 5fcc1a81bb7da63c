"""Round an input once for the projections that share it."""

from __future__ import annotations

import torch

from ..kernels import ops


class SharedInput:
    """Holds one rounded input, from the first projection of a group that reads it until the group's last."""

    def __init__(self) -> None:
        self.held: tuple[torch.Tensor, list[torch.Tensor]] | None = None

    def rounded(self, x: torch.Tensor, specs: str, activations: str, last: bool) -> list[torch.Tensor]:
        held = self.held
        if held is not None and held[0] is x:
            rounded = held[1]
        else:
            rounded = [] if last else ops.quantize_rows(x, specs, activations)
        self.held = None if last else (x, rounded)
        return rounded
