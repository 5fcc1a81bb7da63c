"""The `torch.ops.quench` ops. To the compiler they are opaque, so the choice of kernel never needs a new graph.

Each takes a weight as `planes` and `specs` (see spec.py), a side `branch` (branch.py) and a `label` (trace.py).
`activations` is `float`, `int8`, `fp8`, or `auto` to let the device and the weight's algorithm decide. A weight of
FP8_BLOCK_SCALES also takes `fp8_block`, and one of NVFP4 `nvfp4`: any device can compute those, if slowly.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import torch

from .algorithms import BY_BLOCKS
from .branch import Factors, pack_branch, placed, unpack_branch, with_branch
from .dispatch import activations_of, backend_for, conv_activations
from .hadamard import rotate
from .reference import Backend, Geometry, LowRank, Ran, Rows
from .spec import Segment, Spec, dump_specs, load_specs, logical_shape, segments_of
from .trace import marked_block, named_range, record

# Below this, time goes into reading the weights: rounding activations would add error and save nothing.
FEW_ROWS = 32
FEW_ROWS_REASON = f"fewer than {FEW_ROWS} rows run faster with float activations"

Tensor = torch.Tensor


def dense(
    backend: Backend, segments: Sequence[Segment], dtype: torch.dtype, branch: Factors | None = None
) -> torch.Tensor:
    """The float weight in its own shape, with the low-rank term, the rotation, the smoothing and the side branch."""
    parts = []
    for segment in segments:
        spec, planes = segment
        plain = not (spec.rank or spec.hadamard or spec.smooth or branch)
        part = spec.from_matrix(backend.decode(segment.matrix, dtype if plain else torch.float32))
        if spec.rank:
            part = torch.addmm(part, planes["up"].float(), planes["down"].float())
        parts.append(_unfolded(part, segment))
    weight = with_branch(parts[0] if len(parts) == 1 else torch.cat(parts), branch)
    return weight.to(dtype).contiguous().view(logical_shape([segment.spec for segment in segments]))


def _unfolded(rows: Tensor, segment: Segment) -> Tensor:
    """Rows of [any, the rest] that meet a smoothed and rotated input, as they would meet the plain one."""
    spec, planes = segment
    rows = rotate(rows, spec.hadamard)
    return (rows.unflatten(1, (spec.shape[1], -1)) * planes["smooth"][:, None]).flatten(1) if spec.smooth else rows


def smoothed(x: Tensor, segment: Segment) -> Tensor:
    """An input with its channels in dim 1, times the segment's smoothing, in one pass and in its own dtype."""
    if not segment.spec.smooth:
        return x
    return torch.mul(x, segment.planes["smooth"].view(-1, *[1] * (x.ndim - 2)), out=torch.empty_like(x))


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


def _code_dtype(backend: Backend, activations: str) -> torch.dtype:
    return torch.int8 if activations == "int8" else backend.fp8_dtype


def _flat(x: Tensor) -> Tensor:
    flat = x.reshape(-1, x.shape[-1])
    return flat if flat.stride(1) == 1 else flat.contiguous()


def _factors(segment: Segment, branch: Factors | None, start: int, dtype: torch.dtype) -> Factors | None:
    """The segment's low-rank term and its rows of the side branch, stacked, for an input as it arrives."""
    spec, planes = segment
    found = [(planes["up"], _unfolded(planes["down"], segment))] if spec.rank else []
    if branch is not None:
        found.append((branch[0][start : start + spec.shape[0]], branch[1]))
    if len(found) < 2:
        return (found[0][0].to(dtype), found[0][1].to(dtype)) if found else None
    return torch.cat([up.to(dtype) for up, _ in found], 1), torch.cat([down.to(dtype) for _, down in found])


def _resolve(x: Tensor, spec: Spec, activations: str) -> tuple[str, str | None]:
    activations, reason = activations_of(x.device, activations, spec)
    if activations != "float" and x.numel() < FEW_ROWS * x.shape[-1]:
        return "float", FEW_ROWS_REASON
    return activations, reason


def _quantize_rows(x: Tensor, specs: str, activations: str) -> list[Tensor]:
    """Round `x` once for several layers that are stored alike. Where they would not read it, it is left unwritten."""
    backend, spec = backend_for(x.device), load_specs(specs)[0]
    activations, _ = _resolve(x, spec, activations)
    if activations not in ("int8", "fp8"):
        return _fake_quantize_rows(x, specs, activations)
    rows = backend.quantize_rows(_flat(x), _code_dtype(backend, activations), spec.hadamard)
    return [rows.codes.view(torch.uint8), rows.scale, rows.total]  # as bytes: Inductor refuses fp8 on older cards


def _linear(
    x: Tensor,
    rounded: Sequence[Tensor],
    planes: Sequence[Tensor],
    bias: Tensor | None,
    branch: Tensor | None,
    specs: str,
    activations: str,
    label: str,
) -> Tensor:
    """`rounded` is empty, or what `quantize_rows` gave for `x`."""
    parsed = load_specs(specs)
    shape = logical_shape(parsed)
    _check_input(x, x.shape[-1], shape[1], planes, label)
    if not x.numel():
        return x.new_empty((*x.shape[:-1], shape[0]))
    backend, flat, side = backend_for(x.device), _flat(x), unpack_branch(branch, shape)
    asked, (activations, reason) = activations, _resolve(x, parsed[0], activations)
    code_dtype = _code_dtype(backend, activations)
    rows = {parsed[0].hadamard: Rows(rounded[0].view(code_dtype), *rounded[1:])} if rounded else {}
    outputs, start = [], 0
    for segment in segments_of(parsed, planes):
        rotation, stop = segment.spec.hadamard, start + segment.spec.shape[0]
        if start and (segment.spec.algorithm or parsed[0].algorithm):  # each part follows its own
            activations, rows = _resolve(x, segment.spec, asked)[0], {}
            code_dtype = _code_dtype(backend, activations)
        shift = None if bias is None else bias[start:stop].to(x.dtype).contiguous()
        low_rank = None
        if factors := _factors(segment, side, start, x.dtype):
            wide = backend.float_dtype(x.dtype)
            low_rank = LowRank((flat.to(wide) @ factors[1].to(wide).t()).to(x.dtype), factors[0].contiguous())
        if activations == "float":
            source = rotate(smoothed(flat, segment), rotation).to(x.dtype)
            ran = backend.float_matmul(source, segment.matrix, shift, low_rank)
        elif activations in BY_BLOCKS:
            ran = backend.block_matmul(rotate(smoothed(flat, segment), rotation), segment, shift, low_rank, x.dtype)
        elif segment.spec.smooth:
            own = backend.quantize_rows(flat, code_dtype, rotation, segment.planes["smooth"])
            ran = backend.matmul(own, segment.matrix, shift, low_rank, x.dtype)
        else:
            if rotation not in rows:
                rows[rotation] = backend.quantize_rows(flat, code_dtype, rotation)
            ran = backend.matmul(rows[rotation], segment.matrix, shift, low_rank, x.dtype)
        outputs.append(ran.out)
        start = stop
    record(label, ran.kernel, reason or ran.reason)
    return (outputs[0] if len(outputs) == 1 else torch.cat(outputs, 1)).view(*x.shape[:-1], shape[0])


def _joined_linear(
    x: Tensor,
    planes: Sequence[Tensor],
    biases: Sequence[Tensor],
    branches: Sequence[Tensor],
    specs: str,
    activations: str,
    label: str,
) -> Tensor:
    """Several layers of one input as one matmul. Each is one segment, and they differ only in rows.

    `biases` and `branches` have one entry for each layer, or none. `label` joins theirs with `+`. The joined planes
    last for this call only, as the host keeps and moves each layer's weight by itself.
    """
    parsed = load_specs(specs)
    shape, count = logical_shape(parsed), len(parsed[0].planes)
    joined = [torch.cat(list(planes[index::count])) for index in range(count)]
    factors, start = [], 0
    for spec, branch in zip(parsed, branches, strict=False):
        if pair := unpack_branch(branch, spec.shape):
            factors.append(placed(pair, 0, start, shape))
        start += spec.shape[0]
    side = pack_branch(factors, x.dtype, x.device) if factors else None
    whole = dump_specs((dataclasses.replace(parsed[0], shape=shape),))
    return _linear(x, [], joined, torch.cat(list(biases)) if biases else None, side, whole, activations, label)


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
    parsed = load_specs(specs)
    shape = logical_shape(parsed)
    _check_input(x, x.shape[1], shape[1] * groups, planes, label)
    backend, segments, side = backend_for(x.device), segments_of(parsed, planes), unpack_branch(branch, shape)
    geometry = Geometry(shape[2:], tuple(stride), tuple(padding), tuple(dilation), groups)
    bias = None if bias is None else bias.to(x.dtype).contiguous()
    activations, reason = conv_activations(x.device, activations, parsed[0].dtype)
    if activations == "float" or not x.numel() or min(geometry.output_size(x.shape[2:])) < 1:
        weight = dense(backend, segments, backend.float_dtype(x.dtype), side)
        ran = Ran(
            backend.float_conv(x, weight, bias, geometry), f"weight_only_{backend.name}", reason or backend.reason
        )
    else:
        ran = backend.int8_conv(smoothed(x, segments[0]).to(x.dtype), segments[0].matrix, bias, geometry)
        if factors := _factors(segments[0], side, 0, x.dtype):
            left = backend.float_conv(x, factors[1].view(-1, *shape[1:]), None, geometry)
            ran.out.flatten(2).baddbmm_(factors[0].expand(len(x), -1, -1), left.flatten(2))
    record(label, ran.kernel, ran.reason)
    return ran.out


def _decode(planes: Sequence[Tensor], branch: Tensor | None, specs: str, dtype: torch.dtype, label: str) -> Tensor:
    parsed, backend = load_specs(specs), backend_for(planes[0].device)
    if label:
        record(label, f"weight_only_{backend.name}", backend.reason)
    return dense(backend, segments_of(parsed, planes), dtype, unpack_branch(branch, logical_shape(parsed)))


def _check_input(x: Tensor, width: int, expected: int, planes: Sequence[Tensor], label: str) -> None:
    """Kernels take raw pointers, so what torch would catch for a float layer is caught here."""
    if width != expected:
        raise RuntimeError(f"Layer {label!r} takes {expected} input channels, but got shape {tuple(x.shape)}.")
    if x.device != planes[0].device:
        raise RuntimeError(f"Layer {label!r} is on {planes[0].device} but its input is on {x.device}. Move one.")
    if x.dtype not in (torch.float32, torch.bfloat16, torch.float16):
        raise RuntimeError(f"Layer {label!r} takes float32, bfloat16 or float16 input, but got {x.dtype}.")


def _fake_quantize_rows(x: Tensor, specs: str, activations: str) -> list[Tensor]:
    count = x.numel() // x.shape[-1]
    stats = [x.new_empty(count, dtype=torch.float32) for _ in range(2)]
    return [x.new_empty((count, x.shape[-1]), dtype=torch.uint8), *stats]


def _fake_linear(
    x: Tensor, rounded: object, planes: object, bias: object, branch: object, specs: str, *_: str
) -> Tensor:
    return x.new_empty((*x.shape[:-1], logical_shape(load_specs(specs))[0]))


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


def _define(schema: str, real: Callable[..., object], fake: Callable[..., object]) -> Callable[..., Any]:
    def exact(*args: object) -> object:
        """Under autocast torch would narrow the fp32 steps inside a kernel, and the result would not match its fake."""
        if not torch._C._is_any_autocast_enabled():
            return real(*args)
        with torch._C._DisableAutocast():
            return real(*args)

    def marked(*args: object) -> object:
        if (block := marked_block.get()) is None:
            return exact(*args)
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
    f"linear(Tensor x, Tensor[] rounded, {_WEIGHT}, str activations, str label) -> Tensor", _linear, _fake_linear
)
joined_linear = _define(
    "joined_linear(Tensor x, Tensor[] planes, Tensor[] biases, Tensor[] branches, str specs, str activations, "
    "str label) -> Tensor",
    _joined_linear,
    lambda x, planes, biases, branches, specs, *_: _fake_linear(x, [], planes, None, None, specs),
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
