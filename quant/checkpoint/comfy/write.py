"""A packed weight as the tensors of one of ComfyUI's formats. The inverse of layer.py.

It keeps to what comfy-kitchen's CUDA kernels take in 0.2.31, which is less than its eager back end does.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

import torch

from ....errors import QuenchError
from ....kernels.encodings import W4A4, encoding, value_table
from ....kernels.floats import E2M1
from ....kernels.formats import CODED_SCALES, FORMATS, ROW, Format
from ....kernels.gpu.library import swizzled
from ....kernels.reference import Backend
from ....kernels.spec import Segment, Spec, format_of
from .read import NOTE, note_tensor

Tensor = torch.Tensor

CONVOLUTIONS = "quantized convolutions"
ROW_SCALES = "float codes with a scale for each row"
FLOAT_INPUTS = "float activations beside integer codes"  # 0.33 heeds full_precision_matrix_mult only for float codes

_INT8 = FORMATS["int8"]
_FP8 = {form.dtype: form for form in FORMATS.values() if form.comfy == form.dtype}


def stored_spec(specs: Sequence[Spec], full_width: bool = False, adapt: bool = False) -> Spec | str:
    """The spec that holds the same values in ComfyUI's formats, or what those formats lack.

    Codes that no narrow format takes are whole numbers on a row's scale, so int8 holds them. `full_width` asks for a
    byte to each weight. With `adapt`, int4 becomes a grid: only the CUDA back end heeds that `convrot_w4a4` is to get
    int8 activations. Float codes must also pass `has_one_scale`.
    """
    spec, kind = specs[0], encoding(specs[0].dtype)
    if spec.kind != "linear":
        return CONVOLUTIONS
    if len(specs) > 1:
        return "layers of several types"
    if spec.rank:
        return "low-rank terms"
    if kind.has_zero_point:
        return "zero points"
    if spec.smooth and spec.dtype != E2M1:
        return "smoothing outside NVFP4"
    if kind.kind == "grid" or (kind.kind == "int" and kind.bits <= 8):
        return _stored_integers(spec, full_width, adapt)
    if spec.hadamard:
        return "rotated float codes"
    by_row = spec.group == spec.shape[1] and spec.block == 1 and spec.scale_dtype not in CODED_SCALES
    form = _FP8.get(spec.dtype) if by_row else format_of(spec)
    if form is None or not form.comfy:
        return f"{spec.algorithm or spec.dtype} in groups of {spec.group}"
    if spec.shape[0] % form.multiple:
        return f"{form.name} of {spec.shape[0]} rows"
    if full_width and kind.bits < 8:
        return f"{form.name} in a layer by whose width ComfyUI knows the model"
    return Spec.of(form, spec.shape, smooth=spec.smooth)


def _stored_integers(spec: Spec, full_width: bool, adapt: bool) -> Spec | str:
    columns, size, form = spec.shape[1], spec.hadamard, FORMATS.get(spec.dtype)
    grid = encoding(spec.dtype).kind == "grid"
    if not grid and (spec.group != columns or spec.scale_dtype in CODED_SCALES):
        return "integer codes in groups"
    if size < 0 or (size and size.bit_length() % 2 == 0):
        return f"Sylvester rotation of {abs(size)} columns"
    if spec.shape[0] % 4 or columns % 4:
        return "int8 matmul for sizes that are no multiple of 4"
    if form is not None and not full_width:
        if grid and size == 256 and (spec.group % 16 == 0 or spec.dtype == "w4a8"):
            return Spec.of(form, spec.shape, hadamard=size, group=spec.group, scale_dtype=spec.scale_dtype)
        if spec.dtype == "int4" and adapt and size == 256:
            return Spec.of(FORMATS["w4a8"], spec.shape, hadamard=size, group=size)
        as_convrot = spec.dtype == W4A4 or (spec.dtype == "int4" and not adapt)
        if as_convrot and size in (16, 64, 256) and columns % 64 == 0:
            return Spec.of(form, spec.shape, hadamard=size)
    return Spec.of(_INT8, spec.shape, hadamard=size)


def needs_one_scale(spec: Spec) -> bool:
    """Whether ComfyUI has one scale for the tensor, where this stored spec has one for each row."""
    return bool(spec.algorithm) and CODED_SCALES.get(spec.scale_dtype, True) is not None


def has_one_scale(segment: Segment) -> bool:
    scale = segment.planes["outer" if "outer" in segment.planes else "scale"]
    return bool((scale == scale[0]).all())


def layer_tensors(segment: Segment, spec: Spec, matmul: bool, what: str) -> dict[str, Tensor]:
    """By their last names. `spec` is the `stored_spec` of `segment`, whose planes may be on the meta device."""
    form = format_of(spec)
    assert form is not None
    note: dict[str, object] = {"format": form.comfy} | ({} if matmul else {"full_precision_matrix_mult": True})
    if needs_one_scale(spec) and not segment.planes["codes"].is_meta and not has_one_scale(segment):
        raise QuenchError(f"{what} cannot be written, as ComfyUI's formats have no {ROW_SCALES}. Choose format=quench.")
    if spec.algorithm:
        tensors = _floats(segment, form)
    elif encoding(spec.dtype).kind == "grid":
        tensors = _grid(segment if segment.spec.dtype == spec.dtype else _as_grid(segment, spec))
        note |= {"group_size": spec.group, "convrot_groupsize": spec.hadamard}
    elif spec.dtype in ("int4", W4A4):
        codes, scale = segment.planes["codes"], segment.planes["scale"]
        codes = codes if spec.four_bits else codes ^ 0x88  # two's complement
        tensors = {"weight": codes.view(torch.int8), "weight_scale": scale.float().flatten()}
        note |= {"convrot_groupsize": spec.hadamard, "linear_dtype": spec.four_bits or "int8"}
    else:
        tensors = _int8(segment)
        note |= {"convrot": True, "convrot_groupsize": spec.hadamard} if spec.hadamard else {}
    return tensors | {NOTE: note_tensor(note)}


def layer_shapes(spec: Spec, matmul: bool) -> dict[str, tuple[tuple[int, ...], torch.dtype]]:
    planes = {name: torch.empty(shape, dtype=dtype, device="meta") for name, (shape, dtype) in spec.planes.items()}
    tensors = layer_tensors(Segment(spec, planes), spec, matmul, "")
    return {name: (tuple(tensor.shape), tensor.dtype) for name, tensor in tensors.items()}


def _int8(segment: Segment) -> dict[str, Tensor]:
    spec, planes = segment
    name = "outer" if "outer" in planes else "scale"
    if spec.dtype == _INT8.dtype:
        codes = planes["codes"].view(torch.int8)
    else:
        whole = Segment(spec, {**planes, name: torch.ones_like(planes[name])})
        codes = Backend(planes[name].device).decode(whole.matrix, torch.int8)
    return {"weight": codes, "weight_scale": planes[name].float()}


def _as_grid(segment: Segment, spec: Spec) -> Segment:
    """Codes with a scale for each row, as a grid whose levels are their values."""
    codes, outer = segment.planes["codes"], segment.planes["scale"].float()
    ones = torch.ones(spec.planes["scale"][0]).to(getattr(torch, spec.scale_dtype)).view(torch.uint8)
    return Segment(
        spec, {"codes": codes, "scale": ones, "outer": outer, "levels": value_table(spec.dtype, ones.device)}
    )


def _grid(segment: Segment) -> dict[str, Tensor]:
    spec, planes = segment
    tensors = {"weight": planes["codes"].view(torch.int8), "weight_s_channel": planes["outer"].flatten()}
    scale, levels = planes["scale"].view(getattr(torch, spec.scale_dtype)), planes["levels"]
    if not encoding(spec.dtype).looks_up:
        return tensors | {"weight_s_rel": scale}
    # ComfyUI merges a LoRA with the file's codebook, and expects that to end near 1. A power of two changes no value.
    if not levels.is_meta and levels.abs().max() == 8 and scale.float().abs().max() <= torch.finfo(scale.dtype).max / 8:
        scale, levels = (scale.float() * 8).to(scale.dtype), levels / 8
    return tensors | {"weight_s_rel": scale, "weight_codebook": levels}


def _floats(segment: Segment, form: Format) -> dict[str, Tensor]:
    planes, codes = segment.planes, segment.planes["codes"]
    if form.group == ROW:
        return {"weight": codes.view(getattr(torch, form.dtype)), "weight_scale": planes["scale"][0, 0].float()}
    if form.dtype != E2M1:  # its scales stay bytes, as older safetensors libraries do not know their type
        return {"weight": codes.view(getattr(torch, form.dtype)), "weight_scale": _swizzled(planes["scale"])}
    tensors = {
        "weight": codes << 4 | codes >> 4,
        "weight_scale": _swizzled(planes["scale"]).view(getattr(torch, form.scale_dtype)),
        "weight_scale_2": planes["outer"][0, 0],
    }
    return tensors | ({"pre_quant_scale": planes["smooth"]} if "smooth" in planes else {})


def _swizzled(scales: Tensor) -> Tensor:
    return swizzled(scales).view(torch.uint8).view(-(-len(scales) // 128) * 128, -1)


def is_unchanged(spec: Spec, stored: Spec) -> bool:
    """Whether a weight is read back as it was."""
    return dataclasses.replace(spec, factor_dtype=stored.factor_dtype) == stored
