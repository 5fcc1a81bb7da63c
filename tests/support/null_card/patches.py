"""Every change to Quench's own code on the null card: whatever reads a value or a time back from the device."""

import sys
from unittest import mock

import torch

from comfyui_quench.kernels.attention import trials as attention_trials
from comfyui_quench.kernels.gpu import backend, probe, tuning
from comfyui_quench.quant.mixed_precision import Risk
from comfyui_quench.quant.packed import PackedWeight
from comfyui_quench.quant.recipe import Recipe

from . import device

_preferred = []


def prefer(*patterns):
    """From now on, tuning picks a candidate that launches a matching kernel, earlier patterns first.

    Otherwise the first candidate wins. What has been tuned stays as it is.
    """
    _preferred[:] = patterns


def patch_kernels():
    tuning._check = lambda kernel, sample: kernel(*sample.arguments)
    _replace(tuning.best_times, _best_times)
    backend.AUTO_GAIN = 0.0
    probe._run_kernel = lambda device: None
    _replace(attention_trials.error, lambda out, inputs: 0.0)
    _replace(attention_trials.written, lambda used, fresh: False)
    Recipe.fit = _fit
    Recipe._risk = _risk
    Recipe._guard = lambda self, name, spec: None
    Recipe.searches = lambda self, name: False
    Recipe._examine_convolutions = lambda self: None


def patch_nodes():
    from comfyui_quench.nodes.host.patcher.weights import wrap

    def wrap_in_untouched_ram(*args, **kwargs):
        with mock.patch.object(torch, "zeros", torch.empty):
            return wrap(*args, **kwargs)

    _replace(wrap, wrap_in_untouched_ram)


def _replace(function, stand_in):
    """In each of our modules that has imported it."""
    for name, module in list(sys.modules.items()):
        if name.startswith("comfyui_quench.") and vars(module).get(function.__name__) is function:
            setattr(module, function.__name__, stand_in)


def _best_times(_, calls):
    seconds = []
    for index, call in enumerate(calls):
        with device.recording() as log:
            call()
        place = next((place for place, pattern in enumerate(_preferred) if log.count(pattern)), len(_preferred))
        seconds.append(1e-3 * (1 + index + 2 * place * len(calls)))
    return seconds


def _risk(recipe, name, influence):
    shape = recipe.specs[name].shape
    return Risk(shape, 0.1, influence, shape[0] * shape[1])


def _fit(recipe, name, weight, label):
    spec = recipe.specs[name]
    planes = [torch.empty(shape, dtype=dtype, device=weight.device) for shape, dtype in spec.planes.values()]
    return PackedWeight.from_planes((spec,), planes)
