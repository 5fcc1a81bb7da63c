"""The `torch.ops.quench` ops. To the compiler they are opaque, so the choice of kernel never needs a new graph.

Each takes a weight as `planes` and `specs` (see spec.py), a side `branch` (branch.py) and a `label` (trace.py).
`activations` is `float`, `int8`, `fp8`, `int4`, or `auto` to let the device and the weight's format decide. A weight
also takes the activations that its format names (formats.py): any device can compute those, if slowly.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, TypeVar

import torch

from .branch import unpack_branch
from .decoding import dense
from .dispatch import backend_for
from .joined import group_plan, load_group
from .layer import FEW_ROWS, Geometry
from .operands import Outcome, Rows
from .plans import conv_plan, linear_plan
from .spec import Spec, load_specs, logical_shape, segments_of
from .trace import marked_block, named_range, record

if TYPE_CHECKING:
    from typing_extensions import Unpack

    _LinearArguments = tuple[
        Sequence[torch.Tensor], Sequence[torch.Tensor], torch.Tensor | None, torch.Tensor | None, str, str, str
    ]

Tensor = torch.Tensor
T = TypeVar("T")

_NOTHING = ("", None)  # in place of the kernel, for an empty input
_FLOATS = (torch.bfloat16, torch.float16, torch.float32)


def conv_refusal(specs: Sequence[Spec], groups: int) -> str | None:
    """Why a convolution keeps float activations; None if it can run in int8."""
    spec = specs[0]
    channels = spec.shape[1]
    if spec.kind == "conv_transpose":
        return "transposed convolutions keep float activations"
    if groups > 1 or len(specs) > 1:
        return "grouped convolutions keep float activations"
    if spec.hadamard:
        return "rotated convolutions keep float activations"
    if channels % 8 or (channels % spec.group and spec.group != spec.matrix_shape[1]):
        return "int8 convolution needs a multiple of 8 input channels"
    return None


def _quantize_rows(x: Tensor, specs: str, activations: str) -> list[Tensor]:
    """Round `x` once for several layers that are stored alike. Where they would not read it, it is left unwritten."""
    backend, columns = backend_for(x.device), x.shape[-1]
    few = x.numel() < FEW_ROWS * columns
    input_format = x.dtype in _FLOATS and linear_plan(backend, specs, activations, x.dtype, False, few).input_format
    if not input_format:
        return _fake_quantize_rows(x, specs, activations)
    rows = backend.quantizer(columns, x.dtype, *input_format, False, True)(x, None)
    return [rows.codes.view(torch.uint8), rows.scale, rows.total]  # as bytes: Inductor refuses fp8 on older cards


def _linear(
    x: Tensor,
    prequantized: Sequence[Tensor],
    planes: Sequence[Tensor],
    bias: Tensor | None,
    branch: Tensor | None,
    specs: str,
    activations: str,
    label: str,
) -> Tensor:
    """`prequantized` is empty, or what `quantize_rows` gave for `x`."""
    prequantized = prequantized or ()  # a saved package passes None for an empty list
    backend, tensors = backend_for(device := x.device), [x, *prequantized, *planes]
    shift, side = None, branch is not None and branch.numel()
    if bias is not None:
        shift = bias.dtype, bias.device, bias.stride()
        tensors.append(bias)
    layout = (
        specs,
        activations,
        x.shape,
        x.stride(),
        x.dtype,
        len(prequantized),
        planes[0].device == device,
        shift,
        side,
    )
    (out,), (kernel,) = backend.run(
        layout, tensors, _run_linear, x, prequantized, planes, bias, branch, specs, activations, label
    )
    if kernel is not _NOTHING:
        record(label, *kernel, x.numel() // x.shape[-1])
    return out


def _run_linear(
    x: Tensor,
    prequantized: Sequence[Tensor],
    planes: Sequence[Tensor],
    bias: Tensor | None,
    branch: Tensor | None,
    specs: str,
    activations: str,
    label: str,
) -> Outcome:
    *lead, columns = x.shape
    device, size = _checked_device(x, planes, bias, label), x.numel()
    plan = linear_plan(backend_for(device), specs, activations, x.dtype, bias is not None, size < FEW_ROWS * columns)
    if columns != plan.shape[1]:
        raise _wrong_width(x, plan.shape[1], label)
    if not size:
        return Outcome([x.new_empty((*lead, plan.shape[0]))], [_NOTHING])
    shared = (
        {plan.input_format: Rows(prequantized[0].view(plan.input_format[0]), *prequantized[1:])}
        if prequantized and plan.input_format
        else None
    )
    out, kernel, reason = plan(x, planes, bias, branch, shared)
    return Outcome([out if len(lead) == 1 else out.view(*lead, plan.shape[0])], [(kernel, reason)])


def _joined_linear(inputs: Sequence[Tensor], weights: Sequence[Tensor], group: str, label: str) -> list[Tensor]:
    """Layers of one input, and the steps that make it (joined.py). `label` joins the layers' with `+`.

    The results are each layer's, and then the values that the prologue keeps.
    """
    tensors = [*inputs, *weights]
    layout = group, *[(t.shape, t.stride(), t.dtype, t.get_device()) for t in tensors]
    results, kernels = backend_for(inputs[0].device).run(layout, tensors, _run_joined, inputs, weights, group, label)
    for name, kernel, out in zip(label.split("+"), kernels, results, strict=False):
        record(name, *kernel, out.numel() // out.shape[-1])
    return results


def _run_joined(inputs: Sequence[Tensor], weights: Sequence[Tensor], group: str, label: str) -> Outcome:
    prologue = load_group(group).prologue
    like = inputs[prologue.like if prologue else 0]
    lead = like.shape[: prologue.lead if prologue else -1]
    if not (count := math.prod(lead)):
        return Outcome(_fake_joined_linear(inputs, weights, group, label), [])
    plan = group_plan(backend_for(like.device), group, count < FEW_ROWS, *[x.dtype for x in inputs])
    every = plan.operands(weights)
    for planes, bias, _ in every:
        _checked_device(like, planes, bias, label)
    if (prologue.columns if prologue else like.shape[-1]) != plan.columns:
        raise _wrong_width(like, plan.columns, label)
    outputs, kept, kernels = plan(inputs, every)
    return Outcome((outputs if len(lead) == 1 else [out.view(*lead, -1) for out in outputs]) + kept, kernels)


def _conv(
    x: Tensor,
    planes: Sequence[Tensor],
    bias: Tensor | None,
    branch: Tensor | None,
    specs: str,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    groups: int,
    activations: str,
    label: str,
) -> Tensor:
    """A zero-padded convolution of a batch. `activations` is `float`, unless `conv_refusal` allows int8."""
    backend, window = backend_for(_checked_device(x, planes, bias, label)), map(tuple, (stride, padding, dilation))
    plan = conv_plan(backend, specs, activations, x.dtype, bias is not None, *window, groups)
    if x.shape[1] != plan.shape[1] * groups:
        raise _wrong_width(x, plan.shape[1] * groups, label)
    out, kernel, reason = plan(x, planes, bias, branch)
    record(label, kernel, reason, out.numel() // out.shape[1])
    return out


def _decode(planes: Sequence[Tensor], branch: Tensor | None, specs: str, dtype: torch.dtype, label: str) -> Tensor:
    parsed, backend = load_specs(specs), backend_for(planes[0].device)
    if label:
        record(label, f"weight_only_{backend.name}", backend.reason)
    return dense(backend, segments_of(parsed, planes), dtype, unpack_branch(branch, logical_shape(parsed)))


def _checked_device(x: Tensor, planes: Sequence[Tensor], bias: Tensor | None, label: str) -> torch.device:
    """Kernels take raw pointers, so what torch would catch for a float layer is caught here."""
    device = x.device
    if (other := planes[0].device) != device or (bias is not None and (other := bias.device) != device):
        raise RuntimeError(f"Layer {label!r} is on {other} but its input is on {device}. Move one.")
    if x.dtype not in _FLOATS:
        raise RuntimeError(f"Layer {label!r} takes float32, bfloat16 or float16 input, but got {x.dtype}.")
    return device


def _wrong_width(x: Tensor, expected: int, label: str) -> RuntimeError:
    return RuntimeError(f"Layer {label!r} takes {expected} input channels, but got shape {tuple(x.shape)}.")


def _fake_quantize_rows(x: Tensor, specs: str, activations: str) -> list[Tensor]:
    count = x.numel() // x.shape[-1]
    stats = [x.new_empty(count, dtype=torch.float32) for _ in range(2)]
    return [x.new_empty((count, x.shape[-1]), dtype=torch.uint8), *stats]


def _fake_linear(
    x: Tensor, prequantized: object, planes: object, bias: object, branch: object, specs: str, *_: str
) -> Tensor:
    return x.new_empty((*x.shape[:-1], logical_shape(load_specs(specs))[0]))


def _fake_joined_linear(inputs: Sequence[Tensor], weights: object, group: str, label: str) -> list[Tensor]:
    found = load_group(group)
    like = inputs[found.prologue.like if found.prologue else 0]
    dtype = getattr(torch, found.prologue.dtype) if found.prologue else like.dtype
    results = [(shape[0], dtype) for shape in found.shapes()]
    if prologue := found.prologue:
        results += [(prologue.columns, getattr(torch, name)) for _, name in prologue.kept]
    lead = like.shape[: prologue.lead if prologue else -1]
    return [like.new_empty((*lead, width), dtype=dtype) for width, dtype in results]


def _fake_conv(
    x: Tensor,
    planes: object,
    bias: object,
    branch: object,
    specs: str,
    stride: tuple[int, ...],
    padding: tuple[int, ...],
    dilation: tuple[int, ...],
    groups: int,
    *_: str,
) -> Tensor:
    shape = logical_shape(load_specs(specs))
    size = Geometry(shape[2:], stride, padding, dilation, groups).output_size(x.shape[2:])
    return x.new_empty((x.shape[0], shape[0], *size))


def _fake_decode(planes: Sequence[Tensor], branch: object, specs: str, dtype: torch.dtype, label: str) -> Tensor:
    return planes[0].new_empty(logical_shape(load_specs(specs)), dtype=dtype)


_library = torch.library.Library("quench", "DEF")


def _define(schema: str, real: Callable[..., T], fake: Callable[..., object]) -> Callable[..., T]:
    def exact(*args: object) -> object:
        """Under autocast torch would narrow the fp32 steps inside a kernel, and the result would not match its fake."""
        if not torch._C._is_any_autocast_enabled():
            return real(*args)
        with torch._C._DisableAutocast():
            return real(*args)

    def marked(*args: object) -> object:
        if (block := marked_block.get()) is None:
            return exact(*args) if torch._C._is_any_autocast_enabled() else real(*args)
        with named_range(f"{block}.{str(args[-1]).lstrip('.')}".strip(".")):
            return exact(*args)

    name = _library.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
    _library.impl(name, marked if "str label" in schema else exact, "CompositeExplicitAutograd")
    torch.library.register_fake(f"quench::{name}", fake, lib=_library)
    return getattr(torch.ops.quench, name).default


_WEIGHT = "Tensor[] planes, Tensor? bias, Tensor? branch, str specs"

quantize_rows = _define(
    "quantize_rows(Tensor x, str specs, str activations) -> Tensor[]", _quantize_rows, _fake_quantize_rows
)
linear = _define(
    f"linear(Tensor x, Tensor[] prequantized, {_WEIGHT}, str activations, str label) -> Tensor", _linear, _fake_linear
)
joined_linear = _define(
    "joined_linear(Tensor[] inputs, Tensor[] weights, str group, str label) -> Tensor[]",
    _joined_linear,
    _fake_joined_linear,
)
conv = _define(
    f"conv(Tensor x, {_WEIGHT}, int[] stride, int[] padding, int[] dilation, int groups, str activations, str label)"
    " -> Tensor",
    _conv,
    _fake_conv,
)
decode = _define(
    "decode(Tensor[] planes, Tensor? branch, str specs, ScalarType dtype, str label) -> Tensor", _decode, _fake_decode
)


def call_linear(x: Tensor, *arguments: Unpack[_LinearArguments]) -> Tensor:
    """`linear`. Where nothing traces, watches or casts the call, the dispatcher would only add a third to its time."""
    if torch.compiler.is_compiling() or type(x) is not Tensor or not x.is_cuda or torch.is_grad_enabled():
        return linear(x, *arguments)
    watched = (
        torch._C._len_torch_dispatch_stack() or torch.autograd._profiler_enabled() or marked_block.get() is not None
    )
    return (linear if watched or torch._C._is_any_autocast_enabled() else _linear)(x, *arguments)
