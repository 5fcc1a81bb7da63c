"""Run a MODEL's attention on a chosen backend, through the host's override, and watch its results for NaN."""

from __future__ import annotations

import functools
import logging
from collections.abc import Callable
from typing import Any

import comfy.ldm.modules.attention as host
import torch
from comfy.patcher_extension import WrappersMP

from ....errors import QuenchError
from ....kernels.attention.choice import BackendChoice, Stock, choose
from ....kernels.attention.kernel import AttentionKernel, Inputs
from ....kernels.attention.library import installed
from ....kernels.attention.ops import AttentionWatch, attention, watching
from ..call.blocks import OVERRIDE
from ..call.feature import Call, Feature
from ..call.nans import NOT_FINITE, Fault, SamplerStep, Unread, reads_later
from ..call.overrides import UNDERSTOOD
from ..call.plan import plan_of, set_feature
from ..protocols import Executor, HostGuider, Options, Patcher

_ARGUMENTS = frozenset({"q", "k", "v", "heads", "mask", "attn_precision", "skip_reshape", "skip_output_reshape"})
_EXACT = ("pytorch", "basic", "sub_quad", "split", "xformers", "flash")  # the host's functions that do not round
_LIBRARIES = {"sage": "sageattention", "kitchen": "comfy-kitchen", "flash": "flash-attn", "xformers": "xformers"}
_WRAPPER = "quench_attention"

Tensor = torch.Tensor


def set_attention(source: Patcher, backend: str) -> Patcher:
    out = source.clone()
    set_feature(out, "attention", Attention(backend, source.load_device))
    out.remove_wrappers_with_key(WrappersMP.OUTER_SAMPLE, _WRAPPER)
    out.add_wrapper_with_key(WrappersMP.OUTER_SAMPLE, _WRAPPER, _sample)
    return out


class Override:
    """The host calls it with its own attention function, and then that function's arguments."""

    quench_stateless = True

    def __init__(self, backend: str) -> None:
        self.backend = backend
        flag = "_upcast" if host.FORCE_UPCAST_ATTENTION_DTYPE else ""
        flag = "_no_upcast" if host.args.dont_upcast_attention else flag
        self.__qualname__ = f"quench_attention_{backend}{flag}"  # its name in the key of a package or a CUDA graph

    def __call__(self, function: Callable[..., Tensor], /, *args: Any, **kwargs: Any) -> Tensor:
        """An argument that is new to us may be what makes the host's function fast, or right."""
        understood = all(name in UNDERSTOOD or name in _ARGUMENTS for name in kwargs)
        return (self.attend if understood else function)(*args, **kwargs)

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
        odd = skip_reshape and not q.ndim == k.ndim == v.ndim == 4
        if learns or odd or any(name not in UNDERSTOOD for name in kwargs):
            kwargs["_inside_attn_wrapper"] = True
            return host.attention_pytorch(
                q, k, v, heads, mask, attn_precision, skip_reshape, skip_output_reshape, **kwargs
            )
        if not skip_reshape:  # keys and values may come with their heads split already, as in SD3
            width = q.shape[-1] // heads
            counts = [x.shape[-1] // width if kwargs.get("enable_gqa") else heads for x in (q, k, v)]
            q, k, v = (x.reshape(len(q), -1, n, width).transpose(1, 2) for x, n in zip((q, k, v), counts, strict=True))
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

    def __call__(self, _: object, /, *args: object, **kwargs: object) -> Tensor:
        return self.theirs(self.ours.attend, *args, **kwargs)


class HostKernel(AttentionKernel):
    """One of the host's attention functions as a row, with its order of torch's kernels and its ways round limits."""

    bound = 0.25  # the user's own choice is overruled only where it is broken

    def __init__(self, function: Callable[..., Tensor]) -> None:
        self.function, title = function, getattr(function, "__name__", type(function).__name__)
        self.name = "sdpa" if function is host.attention_pytorch else f"ComfyUI's {title.removeprefix('attention_')}"
        self.quantizes = not any(function is getattr(host, f"attention_{name}", None) for name in _EXACT)
        self.version = " ".join(installed(package) for word, package in _LIBRARIES.items() if word in title)

    def __call__(self, x: Inputs) -> Tensor:
        batches, heads, queries, _ = x.q.shape
        grouped = {"enable_gqa": True} if x.k.shape[1] != heads else {}
        out = self.function(
            *x[:3], heads, x.mask, skip_reshape=True, skip_output_reshape=True, scale=x.scale, **grouped
        )
        return (
            out.transpose(1, 2) if out.ndim == 4 else out.view(batches, queries, heads, -1)
        )  # joined for a huge batch


_host_kernel = functools.cache(HostKernel)


def host_stock() -> Stock:
    return Stock(_host_kernel(host.attention_pytorch), _host_kernel(host.optimized_attention))


class Attention(Feature):
    """Apart from the choice for each device, its state is about the last sampling run."""

    def __init__(self, backend: str, device: torch.device) -> None:
        self.backend, self._device = backend, device
        self._overruled: dict[torch.device, BackendChoice] = {}  # while a run is made again
        self._unread: Unread | None = None  # while a run is in progress that can be made again
        self.begin(None)

    def begin(self, patcher: Patcher | None) -> None:
        self._watch = AttentionWatch({}, host_stock())
        self._choices = {self._device: choose(self._device, self.backend, self._watch.stock)} | self._overruled
        self._read: set[torch.device] = set()
        self._reached = self._calibrates = self._shared = False
        self._bypassed: str | None = None  # why no attention has reached the backend

    def sample(self, sample: Callable[[], Tensor]) -> Tensor:
        """A sampling run. A NaN that is found some steps later is in the sampler by then, so the run starts over."""
        outer = self._unread, self._overruled  # a node may sample inside a run
        self._overruled = {}
        try:
            while True:
                self._unread = Unread()
                try:
                    out = sample()
                    self._unread.check(wait=True)
                    return out
                except Fault as fault:
                    self._overrule(fault, "The run starts over with sdpa")
                    self._overruled[fault.device] = self._choices[fault.device]
        finally:
            self._unread, self._overruled = outer

    def run(self, call: Call, proceed: Callable[[], Tensor]) -> Tensor:
        device, theirs = call.x.device, call.options.get(OVERRIDE)
        if device not in self._choices:
            self._choices[device] = choose(device, self.backend, self._watch.stock)
        named = self.backend == "auto" and call.layout.preferred_attention
        if named and NOT_FINITE not in self._choices[device].reason:
            self._choices[device] = BackendChoice("host", f"the checkpoint names {named} for its blocks")
        self._calibrates = "calibration" in call.plan.features
        self._shared = theirs is not None
        if self._unread is not None and device in self._read and reads_later(device):
            self._unread.check()
            out, sums = self._attempt(call, proceed, theirs)
            self._unread.add(sums, call)
            return out
        self._read.add(device)
        rewind = _rewinder(call)
        while True:
            out, sums = self._attempt(call, proceed, theirs)
            attended, result = sums.tolist()
            self._reached |= attended != 0  # a replayed graph leaves only the checksum
            if not self._reached and self._choices[device].backend != "host" and "parallel" not in call.plan.features:
                self._note_bypass(theirs)
            if (fault := Fault.among(attended, result, SamplerStep.of(call))) is None:
                return out
            self._overrule(fault, "The rest of this run uses sdpa")
            del out
            rewind()

    def _attempt(
        self, call: Call, proceed: Callable[[], Tensor], theirs: Callable[..., Tensor] | None
    ) -> tuple[Tensor, Tensor]:
        """The result, and the sums of all attention and of the result. Some models turn a NaN into zero."""
        device = call.x.device
        if (choice := self._choices[device]).backend != "host":
            ours = Override("auto" if self.backend == "auto" and choice.backend != "sdpa" else choice.backend)
            call.options[OVERRIDE] = ours if theirs is None else Chained(theirs, ours)
        with watching(device, self._watch) as checksum:
            out = proceed()
        self._reached |= bool(self._watch.ran)
        return out, torch.stack([checksum, out.sum(dtype=torch.float32)])

    def _overrule(self, fault: Fault, then: str) -> None:
        """Turn to sdpa if that may help, and raise otherwise."""
        choice, stock = self._choices[fault.device], self._watch.stock
        where = f"{fault}, with attention backend {choice.backend}"
        suspect = (
            stock.own is not stock.sdpa if choice.backend == "host" else choice.backend != "sdpa" and self._reached
        )
        if suspect and self.backend == "auto" and not self._calibrates:
            logging.warning("Quench: %s. %s.", where, then)
            self._choices[fault.device] = BackendChoice("sdpa", where)
            return
        if NOT_FINITE in choice.reason:
            where = f"{choice.reason} and again with sdpa"
        remedy = "Set backend to auto or sdpa."
        if not suspect:
            other = "remove the other node that overrides attention, " if self._shared else ""
            remedy = f"The cause lies elsewhere: {other}run the model in bfloat16 or float32, or weaken its LoRAs."
        raise QuenchError(f"{where[0].upper()}{where[1:]}, so the image would be black. {remedy}") from None

    def _note_bypass(self, theirs: Callable[..., Tensor] | None) -> None:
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
        _empty_easycache(options)

    return rewind


def _empty_easycache(options: Options) -> None:
    """It keeps a NaN."""
    if (easy := options.get("easycache")) is not None:
        easy.reset()
        easy.relative_transformation_rate = None  # as when it was new: at the 0 that `reset` leaves, it skips all steps


def _sample(executor: Executor, *args: object, **kwargs: object) -> Tensor:
    """Around the host's whole sampling run."""
    guider: HostGuider = executor.class_obj
    feature = plan_of(guider.model_patcher).features.get("attention")
    if not isinstance(feature, Attention):
        return executor(*args, **kwargs)
    conds, options = guider.conds, guider.model_options

    def sample() -> Tensor:
        guider.conds = {name: [dict(cond) for cond in each] for name, each in conds.items()}  # a run fills them in
        _empty_easycache(options.get("transformer_options", {}))
        return executor(*args, **kwargs)

    return feature.sample(sample)
