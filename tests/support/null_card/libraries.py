"""cuDNN and comfy-kitchen reach the driver by ways of their own, so each of their calls becomes one named launch."""

import contextlib
import warnings

import torch

from . import device

_overrides = torch.library.Library("aten", "IMPL")
_CUDNN = {
    "cudnn_convolution": "cudnn_conv",
    "cudnn_convolution_transpose": "cudnn_conv",
    "_scaled_dot_product_cudnn_attention": "cudnn_sdpa",
}


def replace():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that a kernel is overridden
        for op, kernel in _CUDNN.items():
            _overrides.impl(op, _stand_in(op, kernel), "CUDA", allow_override=True)
    with contextlib.suppress(ModuleNotFoundError):
        import comfy_kitchen.backends.cuda

        comfy_kitchen.backends.cuda._C = _Kitchen()


def _launch(kernel):
    device.launch(torch._C._cuda_getCurrentRawStream(0), kernel)


class _Kitchen:
    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)

        def call(*args, **kwargs):
            _launch(f"kitchen_{name}")
            return True

        setattr(self, name, call)
        return call


def _stand_in(op, kernel):
    results = {}  # remembered, as working out shapes takes far longer than cuDNN's own call

    def run(*args, **kwargs):
        key = (*map(_described, args), *kwargs.items())
        if key not in results:
            results[key] = _shapes(op, [_like(value, "meta") for value in args], kwargs)
        _launch(kernel)
        result = results[key]
        return tuple(_like(value, "cuda") for value in result) if isinstance(result, tuple) else _like(result, "cuda")

    return run


def _shapes(op, args, kwargs):
    if op == "cudnn_convolution":
        x, weight, padding, stride, dilation, groups = args[:6]
        return torch.convolution(x, weight, None, stride, padding, dilation, False, [0] * len(stride), groups)
    if op == "cudnn_convolution_transpose":
        x, weight, padding, output_padding, stride, dilation, groups = args[:7]
        return torch.convolution(x, weight, None, stride, padding, dilation, True, output_padding, groups)
    return getattr(torch.ops.aten, op)(*args, **kwargs)


def _described(value):
    if isinstance(value, torch.Tensor):
        return value.shape, value.stride(), value.dtype
    return tuple(value) if isinstance(value, list) else value


def _like(value, place):
    if not isinstance(value, torch.Tensor):
        return value
    return torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device=place)
