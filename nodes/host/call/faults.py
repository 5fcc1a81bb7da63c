"""Say that ComfyUI needs a restart. After one of CUDA's sticky errors, every call on the card fails with it again."""

from __future__ import annotations

import logging
from typing import ClassVar

import torch

from ....errors import QuenchError
from ..protocols import Executor


class RefusesALostCard:
    """For a node with a `model` input. Later prompts fail in the host's own code, so they are stopped at the queue."""

    remedy: ClassVar[str | None] = None

    @classmethod
    def validate_inputs(cls, model: object = None) -> bool | str:
        return RefusesALostCard.remedy or True


def naming_a_lost_card(executor: Executor, *args: object, **kwargs: object) -> torch.Tensor:
    """A wrapper around loading and sampling, as CUDA reports a fault at whatever call comes next."""
    from ....kernels.gpu.probe import lost_context

    try:
        return executor(*args, **kwargs)
    except RuntimeError as error:
        if not lost_context(error) or _card_answers():
            raise
        remedy = RefusesALostCard.remedy = (
            "Restart ComfyUI: after this CUDA error the card takes no more work from it. If the error comes back, "
            f"run quench doctor. CUDA said: {str(error).strip().splitlines()[0]}"
        )
        logging.error("Quench: %s", remedy)  # the host's own clean-up fails too, and its error may replace ours
        raise QuenchError(remedy) from error


def _card_answers() -> bool:
    """The same words may come from a worker's card, or from a compiler."""
    try:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
    except RuntimeError:
        return False
    return True
