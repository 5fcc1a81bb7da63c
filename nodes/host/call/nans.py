"""Learn of a NaN in a call of the model, without waiting for the card."""

from __future__ import annotations

import collections
import math
import threading
from typing import NamedTuple

import torch

from ....errors import QuenchError
from ..protocols import Executor
from .feature import Call

Tensor = torch.Tensor

NOT_FINITE = "gave NaN or infinity"


class SamplerStep(NamedTuple):
    """Its tensors may be on the card, so it is put into words only after a fault."""

    device: torch.device
    sigma: Tensor
    schedule: Tensor | None

    @classmethod
    def of(cls, call: Call) -> SamplerStep:
        return cls(call.x.device, call.sigma, call.options.get("sample_sigmas"))

    def __str__(self) -> str:
        sigma = float(self.sigma.flatten()[0])
        if self.schedule is None:
            return f"sigma {sigma:.4g}"
        steps = len(self.schedule) - 1
        return f"step {min(steps, max(1, int((self.schedule >= sigma * (1 - 1e-5)).sum())))} of {steps}"


class Fault(Exception):
    def __init__(self, what: str, step: SamplerStep) -> None:
        super().__init__(f"{what} {NOT_FINITE} at {step}")
        self.device = step.device

    @classmethod
    def among(cls, attended: float, result: float, step: SamplerStep) -> Fault | None:
        """From the sums of a call's attention and of its result."""
        if math.isfinite(attended) and math.isfinite(result):
            return None
        return cls("the model" if math.isfinite(attended) else "attention", step)


def reads_later(device: torch.device) -> bool:
    return device.type == "cuda"


class Unread:
    """The sums of earlier calls, on their way from the card. With several cards, each has its own thread."""

    def __init__(self) -> None:
        self._sums: collections.deque[tuple[torch.cuda.Event, Tensor, SamplerStep]] = collections.deque()
        self._lock = threading.Lock()

    def add(self, sums: Tensor, call: Call) -> None:
        copy = sums.to("cpu", non_blocking=True)  # into pinned memory
        self._sums.append((torch.cuda.current_stream(sums.device).record_event(), copy, SamplerStep.of(call)))

    def check(self, wait: bool = False) -> None:
        """Raises the first Fault among those that have arrived, or among all."""
        with self._lock:
            while self._sums and (wait or self._sums[0][0].query()):
                arrival, sums, step = self._sums.popleft()
                if wait:
                    arrival.synchronize()
                attended, result = sums.tolist()
                if (fault := Fault.among(attended, result, step)) is not None:
                    raise fault


def refusing_nans(executor: Executor, *args: object, **kwargs: object) -> Tensor:
    """Around a sampling run, whose end waits for the card anyway. Quench Attention watches each call instead."""
    out = executor(*args, **kwargs)
    if math.isfinite(out.sum(dtype=torch.float32)):
        return out
    remedy = "Check the latent and the conditioning that it was given, and weaken its LoRAs or the CFG."
    if executor.class_obj.model_patcher.get_model_object("get_dtype_inference")() == torch.float16:
        remedy = (
            "It computes in float16, which overflows at 65,504. Start ComfyUI with --bf16-unet, or put a "
            "ModelComputeDtype node set to bf16 or fp32 ahead of the Quench nodes."
        )
    raise QuenchError(f"The model {NOT_FINITE}, so the image would be black. {remedy}")
