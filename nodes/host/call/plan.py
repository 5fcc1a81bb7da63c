"""The one APPLY_MODEL wrapper. Each of our nodes changes a setting in its plan, so their order does not matter."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import weakref
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import comfy.model_management
import torch
from comfy.patcher_extension import CallbacksMP, WrappersMP
from comfy_api.torch_helpers.torch_compile import COMPILE_KEY
from torch import nn

from ....compile.blocks import find_blocks, find_units, holder_of
from ....compile.marks import mark_layers
from ....compile.runner import Compiler, Runner
from ....compile.swap import swapped
from ....kernels.trace import Trace, recording
from ....quant.routing import Route, route
from ..contract import preferred_attention, without_comfy_compiler
from ..patcher.branches import holding_branches
from ..patcher.detours import close_detours, open_detours
from ..patcher.record import KEY, Record, record_of
from ..protocols import Executor, HostModel, Patcher
from .blocks import ComfyHost
from .faults import naming_a_lost_card
from .feature import ORDER, Call, Feature
from .nans import refusing_nans

STOCK_COMPILES = "a later TorchCompileModel node replaced this setting"
_ARGUMENTS = ("x", "t", "c_concat", "c_crossattn", "control", "transformer_options")  # of apply_model


@dataclass(eq=False)
class Plan:
    record: Record | None = None
    compiler: Compiler | None = None
    eager: str | None = None  # why the compiler's blocks run eagerly after all
    notes: tuple[str, ...] = ()
    features: Mapping[str, Feature] = field(default_factory=dict)
    _layouts: weakref.WeakKeyDictionary[HostModel, Layout] = field(
        default_factory=weakref.WeakKeyDictionary, init=False
    )

    def __call__(self, executor: Executor, x: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
        if comfy.model_management.in_training:  # checkpointing recomputes outside this call, and must get the same
            return executor(x, *args, **kwargs)
        model: HostModel = executor.class_obj
        layout = self._layout(model)
        given = dict(zip(_ARGUMENTS[1:], args, strict=False)) | kwargs
        layout.host.begin_call(model, x, given.get("transformer_options") or {})
        if self.compiler is not None and layout.eager:
            for name in layout.units:
                self.compiler.history.ran(name, "eager", layout.eager)
        if self.compiler is not None and self.compiler.settings.replays:
            torch.compiler.cudagraph_mark_step_begin()
        with swapped(layout.kernels, layout.runners), recording(layout.trace), contextlib.ExitStack() as hooks:
            hooks.enter_context(without_comfy_compiler())  # also outside a sampler
            hooks.enter_context(holding_branches(model))
            if self.compiler is not None and self.compiler.settings.nvtx and layout.eager != STOCK_COMPILES:
                for handle in mark_layers(model.diffusion_model, () if layout.eager else layout.units):
                    hooks.callback(handle.remove)
            return self._through_features(executor, layout, (x, *args), kwargs)

    def _through_features(
        self, executor: Executor, layout: Layout, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> torch.Tensor:
        if not self.features:
            return executor(*args, **kwargs)
        given = dict(zip(_ARGUMENTS, args, strict=False)) | kwargs
        options = given["transformer_options"] = dict(given.get("transformer_options") or {})
        leading = [given.pop(name, None) for name in _ARGUMENTS]
        proceed = functools.partial(executor, *leading, *args[len(_ARGUMENTS) :], **given)
        arguments = dict(zip(_ARGUMENTS[2:5], leading[2:5], strict=True)) | given
        call = Call(executor.class_obj, layout.network, self, layout, leading[0], leading[1], options, arguments)
        for key in sorted(self.features, key=ORDER.index, reverse=True):
            proceed = functools.partial(self.features[key].run, call, proceed)
        return proceed()

    def _layout(self, model: HostModel) -> Layout:
        """Object patches differ between the patchers of one tree, so a layout holds for one patcher."""
        patcher, layout = model.current_patcher, self._layouts.get(model)
        if patcher is None:  # outside a sampler, nothing would tell us to let go of the weights
            return Layout(self, model.diffusion_model, None)
        if layout is None or layout.patcher() is not patcher:
            layout = self._layouts[model] = Layout(self, model.diffusion_model, patcher)
        return layout

    def release(self, patcher: Patcher) -> None:
        """Free what was kept on the device from one call to the next."""
        if self.compiler is not None:
            self.compiler.replayer.release(patcher.load_device)
        if layout := self._layouts.get(patcher.model):
            layout.host.release()


class Layout:
    """A plan applied to one module tree. It holds the network's parts, but not the host's model around them."""

    def __init__(self, plan: Plan, network: nn.Module, patcher: Patcher | None) -> None:
        network = self.network = getattr(network, "_orig_mod", network)  # inside the stock compile node's wrapper
        self.patcher = weakref.ref(patcher) if patcher is not None else lambda: None
        self.trace: Trace = plan.record.trace if plan.record else {}
        self.units = find_units(network, plan.compiler.settings) if plan.compiler else {}
        stock = patcher is not None and patcher.get_wrappers(WrappersMP.APPLY_MODEL, COMPILE_KEY)
        self.eager = STOCK_COMPILES if stock else plan.eager
        fetched = {} if self.eager else fetched_whole(network, self.units)
        # Then a wrapper around a block would be traced too.
        self.traces_across_blocks = bool(stock) or (not self.eager and len(fetched) < len(self.units))
        self.preferred_attention = preferred_attention(network)
        self.host = ComfyHost(fetched, self.trace, overrides=self.preferred_attention is None)
        self.runners = [
            (unit, Runner(name, plan.compiler, self.host))
            for name, unit in self.units.items()
            if plan.compiler and not self.eager
        ]
        self.routes: dict[str, Route] = {}
        if plan.record:
            label = lambda name: name.removeprefix(holder_of(name, fetched) or "")  # noqa: E731
            self.routes = route(network, plan.record.options.matmul, label, plan.record.exact)
        self.kernels = [(layer, kernel) for layer, kernel, _ in self.routes.values()]


def fetched_whole(network: nn.Module, units: dict[str, nn.Module]) -> dict[str, nn.Module]:
    """The units no larger than a block. The weights of a larger one may not all fit on the device at once."""
    large = {""} | {holder for block in find_blocks(network) if (holder := holder_of(block, units)) != block}
    return {name: unit for name, unit in units.items() if name not in large}


def plan_of(patcher: Patcher) -> Plan:
    return next(iter(patcher.get_wrappers(WrappersMP.APPLY_MODEL, KEY)), None) or Plan()


def change_plan(patcher: Patcher, **changes: Any) -> None:
    plan = dataclasses.replace(plan_of(patcher), record=record_of(patcher), **changes)
    for kind, wrapper in ((WrappersMP.APPLY_MODEL, plan), (WrappersMP.OUTER_SAMPLE, naming_a_lost_card)):
        patcher.remove_wrappers_with_key(kind, KEY)
        patcher.add_wrapper_with_key(kind, KEY, wrapper)
    patcher.add_wrapper_with_key(WrappersMP.OUTER_SAMPLE, KEY, _sample)
    if "attention" not in plan.features:
        patcher.add_wrapper_with_key(WrappersMP.OUTER_SAMPLE, KEY, refusing_nans)
    for event, callback in (
        (CallbacksMP.ON_PRE_RUN, _before_sampling),
        (CallbacksMP.ON_CLEANUP, _after_sampling),
        (CallbacksMP.ON_DETACH, _after_unloading),
    ):
        patcher.remove_callbacks_with_key(event, KEY)
        patcher.add_callback_with_key(event, KEY, callback)


def letting_nans_through(patcher: Patcher) -> Patcher:
    """A clone for a caller that reports them itself."""
    out = patcher.clone()
    for keyed in out.wrappers.values():
        if refusing_nans in keyed.get(KEY, ()):
            keyed[KEY] = [wrapper for wrapper in keyed[KEY] if wrapper is not refusing_nans]
    return out


def set_feature(patcher: Patcher, key: str, feature: Feature | None) -> None:
    """Replace an earlier setting of this kind, or remove it."""
    features = {name: other for name, other in plan_of(patcher).features.items() if name != key}
    change_plan(patcher, features=features | ({key: feature} if feature else {}))


def _sample(executor: Executor, *args: object, **kwargs: object) -> torch.Tensor:
    with without_comfy_compiler():
        return executor(*args, **kwargs)


def _before_sampling(patcher: Patcher) -> None:
    plan = plan_of(patcher)
    open_detours(patcher)
    if plan.compiler:
        plan.compiler.begin_run()
    for feature in plan.features.values():
        feature.begin(patcher)


def _after_sampling(patcher: Patcher) -> None:
    plan = plan_of(patcher)
    close_detours(patcher)
    for feature in plan.features.values():
        feature.end(patcher)
    plan.release(patcher)


def _after_unloading(patcher: Patcher, unpatched: bool) -> None:
    if unpatched:  # else a clone takes the weights over, or this one is being collected
        plan_of(patcher).release(patcher)
