"""Run a MODEL's attention on a chosen backend, through the host's override, and watch its results for NaN."""

from __future__ import annotations

import logging
import math
from collections.abc import Callable
from typing import Any

import comfy.ldm.modules.attention as host
import torch

from ...errors import QuenchError
from ...kernels.attention.choice import Choice, choose
from ...kernels.attention.kernel import Inputs
from ...kernels.attention.ops import Watch, attention, watching
from .blocks import OVERRIDE
from .features import Call, Feature
from .plan import set_feature

_UNDERSTOOD = frozenset(
    {"scale", "enable_gqa", "low_precision_attention", "transformer_options", "_inside_attn_wrapper"}
)

Tensor = torch.Tensor


def set_attention(source: Any, backend: str) -> Any:
    out = source.clone()
    set_feature(out, "attention", Attention(backend, source.load_device))
    return out


class Override:
    """The host calls it with its own attention function, and then that function's arguments."""

    quench_stateless = True

    def __init__(self, backend: str) -> None:
        self.backend = backend
        flag = "_upcast" if host.FORCE_UPCAST_ATTENTION_DTYPE else ""
        flag = "_no_upcast" if host.args.dont_upcast_attention else flag
        self.__qualname__ = f"quench_attention_{backend}{flag}"  # its name in the key of a package or a CUDA graph

    def __call__(self, _: Any, /, *args: Any, **kwargs: Any) -> Tensor:
        return self.attend(*args, **kwargs)

    def attend(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        heads: int,
        mask: Tensor | None = None,
        attn_precision: torch.dtype | None = None,
        skip_reshape: bool = False,
        skip_output_reshape: bool = False,
        **kwargs: Any,
    ) -> Tensor:
        learns = torch.is_grad_enabled() and (q.requires_grad or k.requires_grad or v.requires_grad)
        if learns or any(name not in _UNDERSTOOD for name in kwargs):
            kwargs["_inside_attn_wrapper"] = True
            return host.attention_pytorch(
                q, k, v, heads, mask, attn_precision, skip_reshape, skip_output_reshape, **kwargs
            )
        if not skip_reshape:
            width = q.shape[-1] // heads
            q, k, v = (x.reshape(q.shape[0], -1, x.shape[-1] // width, width).transpose(1, 2) for x in (q, k, v))
        if mask is not None and mask.ndim < 4:
            mask = mask[:, None] if mask.ndim == 3 else mask.reshape(1, 1, -1, mask.shape[-1])
        if torch.is_autocast_enabled(q.device.type):
            q = q.to(torch.get_autocast_dtype(q.device.type))  # the others follow it
        upcast = host.get_attn_precision(attn_precision, q.dtype) == torch.float32
        precise = upcast or kwargs.get("low_precision_attention") is False
        out = attention(q, k, v, mask, kwargs.get("scale"), self.backend, precise)
        return out.transpose(1, 2) if skip_output_reshape else out.flatten(2)


class Chained:
    """Another node's override, with our attention in the place of the host's. It may call that, or do without."""

    def __init__(self, theirs: Callable[..., Tensor], ours: Override) -> None:
        self.theirs, self.ours = theirs, ours

    def __call__(self, _: Any, /, *args: Any, **kwargs: Any) -> Tensor:
        return self.theirs(self.ours.attend, *args, **kwargs)


def host_sdpa(x: Inputs) -> Tensor:
    """With the host's order of torch's kernels, and its ways round their limits."""
    batches, heads, queries, _ = x.q.shape
    grouped = {"enable_gqa": True} if x.k.shape[1] != heads else {}
    out = host.attention_pytorch(
        *x[:3], heads, x.mask, skip_reshape=True, skip_output_reshape=True, scale=x.scale, **grouped
    )
    return out.transpose(1, 2) if out.ndim == 4 else out.view(batches, queries, heads, -1)  # joined for a huge batch


class Attention(Feature):
    """Apart from the choice for each device, its state is about the last sampling run."""

    def __init__(self, backend: str, device: torch.device) -> None:
        self.backend, self._device = backend, device
        self.begin(None)

    def begin(self, patcher: Any) -> None:
        self._choices = {self._device: self._choose(self._device)}
        self._watch = Watch({}, host_sdpa)
        self._reached = False
        self._bypassed: str | None = None  # why no attention has reached the backend

    def _choose(self, device: torch.device) -> Choice:
        choice = choose(device, self.backend)
        if self.backend != "auto" or choice.backend != "sdpa":
            return choice
        # On a GPU, the host or its user may have had a reason against PyTorch's attention, such as its memory.
        keeps = device.type != "cpu" and host.optimized_attention is not host.attention_pytorch
        return choice._replace(backend="host") if keeps else choice

    def run(self, call: Call, proceed: Callable[[], Tensor]) -> Tensor:
        device = call.x.device
        if device not in self._choices:
            self._choices[device] = self._choose(device)
        backend, theirs, rewind = self._choices[device].backend, call.options.get(OVERRIDE), _rewinder(call)
        out, fault = self._attempt(call, proceed, backend, theirs)
        if fault is None:
            return out
        where = f"{fault} gave NaN or infinity at {_step(call)}, with attention backend {backend}"
        suspect = backend != "sdpa" and (self._reached or backend == "host")
        if suspect and self.backend == "auto" and "calibration" not in call.plan.features:
            del out
            rewind()
            out, fault = self._attempt(call, proceed, "sdpa", theirs)
            if fault is None:
                logging.warning("Quench: %s. The rest of this run uses sdpa.", where)
                self._choices[device] = Choice("sdpa", where)
                return out
            where, suspect = f"{where} and again with sdpa", False
        remedy = "Set backend to auto or sdpa."
        if not suspect:
            other = "" if theirs is None else "remove the other node that overrides attention, "
            remedy = f"The cause lies elsewhere: {other}run the model in bfloat16 or float32, or weaken its LoRAs."
        raise QuenchError(f"{where[0].upper()}{where[1:]}, so the image would be black. {remedy}")

    def _attempt(
        self, call: Call, proceed: Callable[[], Tensor], backend: str, theirs: Any
    ) -> tuple[Tensor, str | None]:
        """The result, and what was not finite. Some models turn a NaN into zero, so attention is watched too."""
        if backend != "host":
            call.options[OVERRIDE] = Override(backend) if theirs is None else Chained(theirs, Override(backend))
        with watching(call.x.device, self._watch) as checksum:
            out = proceed()
        attended, result = torch.stack([checksum, out.sum(dtype=torch.float32)]).tolist()  # the only wait
        self._reached |= bool(self._watch.ran) or attended != 0  # a replayed graph leaves only the checksum
        if not self._reached and backend != "host" and "parallel" not in call.plan.features:
            self._note_bypass(theirs)
        return out, "attention" if not math.isfinite(attended) else None if math.isfinite(result) else "the model"

    def _note_bypass(self, theirs: Any) -> None:
        why = "this model takes no attention override" if theirs is None else "another node's override replaces it"
        if self.backend != "auto" and (theirs is not None or self.backend != "sdpa"):
            remedy = "Remove Quench Attention" if theirs is None else "Remove one of the two nodes"
            raise QuenchError(f"Attention backend {self.backend} does not run, as {why}. {remedy}, or choose auto.")
        if self._bypassed is None:
            logging.warning("Quench Attention has no effect, as %s.", why)
        self._bypassed = why

    def report(self) -> dict[str, Any]:
        bypassed = None if self._reached else self._bypassed
        devices = {str(device): choice._asdict() for device, choice in self._choices.items()}
        lines = [f"Attention on {device}: {each['backend']}, as {each['reason']}" for device, each in devices.items()]
        lines += [f"  ran {kernel}" + (f" ({reason})" if reason else "") for kernel, reason in self._watch.ran]
        lines += [f"  not used, as {bypassed}"] if bypassed else []
        return {
            "requested": self.backend,
            "backend": self._choices[self._device].backend,
            "devices": devices,
            "kernels": [{"kernel": kernel, "reason": reason} for kernel, reason in self._watch.ran],
            "bypassed": bypassed,
            "summary": "\n".join(lines),
        }


def _rewinder(call: Call) -> Callable[[], None]:
    """What readies the call to be made again."""
    options, refill = dict(call.options), call.save_controls()

    def rewind() -> None:
        call.options.clear()
        call.options.update(options)
        refill()
        if (easy := options.get("easycache")) is not None:  # it keeps a NaN
            easy.reset()

    return rewind


def _step(call: Call) -> str:
    sigma, schedule = float(call.sigma.flatten()[0]), call.options.get("sample_sigmas")
    if schedule is None:
        return f"sigma {sigma:.4g}"
    steps = len(schedule) - 1
    return f"step {min(steps, max(1, int((schedule >= sigma * (1 - 1e-5)).sum())))} of {steps}"
