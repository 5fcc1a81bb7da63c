"""One layer in a quantized format of ComfyUI's, as a packed weight with the same codes.

Its tensors go by their last names (`weight`, `weight_scale`), and may be in memory or still on disk.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch

from ....errors import QuenchError
from ....kernels.encodings import FP8_NAMES, W4A4, encoding, value_table
from ....kernels.floats import E2M1, E4M3
from ....kernels.formats import CODED_SCALES, FORMATS, ROW, Format
from ....kernels.spec import Segment, Spec
from ...packed import PackedWeight
from ...storage.tensorfile import AGAIN, Stored, dtype_name
from ..entry import FLOAT_DTYPES, Entry, Value, checked_weight
from ..native import MAX_HADAMARD

Tensor = torch.Tensor
Part = Tensor | Stored

# All that belong to a quantized weight. Quench finds the scales of activations at run time, so it reads no input_scale.
PARTS = (
    *("weight", "weight_scale", "weight_scale_2", "weight_s_rel", "weight_s_channel", "weight_codebook"),
    *("weight_correction", "pre_quant_scale", "input_scale"),
)
UNKNOWN = "Update Quench, or use a version of the model in another format."

_BY_NAME = {form.comfy: form for form in FORMATS.values() if form.comfy}
_GRIDS = {encoding(form.dtype).bits: form for form in _BY_NAME.values() if encoding(form.dtype).kind == "grid"}
_BYTES = (torch.uint8, torch.int8)
_TILE = 128, 4  # the rows and columns of scales that cuBLAS keeps together


@dataclass(frozen=True, eq=False)
class ComfyLayer:
    format: str  # ComfyUI's name for it
    spec: Spec  # of the codes as they are stored. For a bank of experts, of one expert
    shape: tuple[int, ...]  # of the float weight
    note: Mapping[str, object]
    tensors: Mapping[str, Part]
    what: str  # names the layer in errors

    @property
    def specs(self) -> tuple[Spec, ...]:
        """Empty unless it reads as a PackedWeight: a bank does not, nor a matrix that ends inside a group."""
        if len(self.shape) != 2 or self.shape[1] != self.spec.shape[1]:
            return ()
        return (dataclasses.replace(self.spec, shape=self.shape),)

    @property
    def may_be_padded(self) -> bool:
        return _is_padded(self.spec)

    @property
    def matmul(self) -> bool:
        return not self.note.get("full_precision_matrix_mult")

    def entry(self, dtype: torch.dtype) -> Entry:
        """`dtype` is the float type that the weight stands for."""
        size = sum(part.nbytes for part in self.tensors.values())
        return Entry(self.shape, dtype if self.specs else torch.float32, self.specs, self.matmul, size, self.format)

    def load(self, room: Tensor | None = None) -> dict[str, Tensor]:
        """Its tensors as ComfyUI has them. Codes from a file go to the start of the bytes `room`, if they fit."""
        parts, codes = dict(self.tensors), self.tensors["weight"]
        if room is not None and isinstance(codes, Stored) and codes.nbytes == codes.numel <= len(room):
            parts["weight"] = codes.read(room[: codes.nbytes].view(codes.dtype).view(codes.shape))
        return {name: part.read() if isinstance(part, Stored) else part for name, part in parts.items()}

    def read(self, room: Tensor | None = None) -> Value:
        """Planes may share memory with the layer's tensors. Without `specs`, it gives the weight in fp32."""
        tensors = self.load(room)
        if len(self.shape) == 3:
            experts = (self._packed(_of_expert(tensors, at)).decode() for at in range(self.shape[0]))
            return torch.stack([expert[: self.shape[1], : self.shape[2]] for expert in experts])
        if len(self.shape) != 2:
            return self._packed(tensors).decode().view(self.shape)
        packed = self._packed(tensors)
        packed = packed if packed.shape[0] == self.shape[0] else packed.rows(0, self.shape[0])
        return packed if self.specs else packed.decode()[:, : self.shape[1]].contiguous()

    def _packed(self, tensors: Mapping[str, Tensor]) -> PackedWeight:
        spec = self.spec
        codes = tensors["weight"]
        codes = codes.to(getattr(torch, spec.dtype)) if codes.dtype in FLOAT_DTYPES else codes  # fp8, saved wider
        codes = codes.contiguous().view(torch.uint8).view(spec.shape[0], -1)
        planes = _planes_of(spec)(spec, codes, tensors, self.what)
        if spec.smooth:
            factors = tensors["pre_quant_scale"].float().flatten()
            planes["smooth"] = torch.nn.functional.pad(factors, (0, spec.shape[1] - len(factors)), value=1.0)
        planes = {name: planes[name].to(codes.device).contiguous() for name in spec.planes}
        return checked_weight([Segment(spec, planes)], self.what)


def comfy_layer(
    note: Mapping[str, object], tensors: Mapping[str, Part], what: str, shape: tuple[int, ...] | None = None
) -> ComfyLayer:
    """Check a layer's `comfy_quant` against the shapes and types of its tensors. Nothing is read.

    mxfp8 and nvfp4 pad a weight and record no size, so its rows and columns are cut to `shape` if that is given.
    """
    name, weight = note.get("format"), tensors["weight"]
    if not isinstance(name, str) or (name not in _BY_NAME and name not in FP8_NAMES):
        raise QuenchError(f"{what} has ComfyUI's format {name!r:.40}, which Quench does not read. {UNKNOWN}")
    if "weight_correction" in tensors:
        raise QuenchError(f"{what} has a weight_correction, which neither ComfyUI nor Quench applies. {UNKNOWN}")
    if not weight.shape or 0 in weight.shape:
        raise QuenchError(f"{what} cannot be a {name} weight of shape {tuple(weight.shape)}. {AGAIN}")
    header = _Header(name, note, tensors, what)
    spec = header.spec()
    stored = (*header.bank, *spec.shape) if len(weight.shape) in (2, 3) else tuple(weight.shape)
    if shape is None or not _is_padded(spec) or not _pads_to(shape, stored, spec.group):
        shape = stored
    if (smoothing := tensors.get("pre_quant_scale")) is not None:
        count = math.prod(smoothing.shape)
        header.need("pre_quant_scale", FLOAT_DTYPES, count <= spec.shape[1] < count + header.form.multiple)
        spec = dataclasses.replace(spec, smooth=True)
    return ComfyLayer(name, spec, tuple(shape), note, dict(tensors), what)


class _Header:
    """Finds a layer's spec, and says what is wrong with its tensors."""

    def __init__(self, name: str, note: Mapping[str, object], tensors: Mapping[str, Part], what: str) -> None:
        self._name, self._tensors, self._what = name, tensors, what
        nested = note.get("params")
        self._options = {**(nested if isinstance(nested, dict) else {}), **note}
        shape, stored = tuple(tensors["weight"].shape), dtype_name(tensors["weight"].dtype)
        self.bank = shape[:1] if len(shape) == 3 else ()
        self._rows, self._width = shape[-2:] if len(shape) in (2, 3) else (shape[0], math.prod(shape[1:]))
        # The older files call every kind of fp8 e4m3.
        actual = stored if name in FP8_NAMES and stored in FP8_NAMES else name
        self.form = _BY_NAME.get(actual) or Format(actual, actual, ROW)
        if name == FORMATS[W4A4].comfy:
            self.form = FORMATS[W4A4 if self._options.get("linear_dtype", "int4") == "int4" else "int4"]

    def spec(self) -> Spec:
        form, kind = self.form, encoding(self.form.dtype)
        types = (torch.uint8, getattr(torch, form.dtype), *FLOAT_DTYPES) if kind.kind == "fp8" else _BYTES
        plain = kind.bits == 8 and form.group == ROW
        self.need("weight", types, plain or len(self._tensors["weight"].shape) in (2, 3))
        if kind.kind == "grid":
            return self._grid()
        shape = self._rows, self._width * 8 // kind.bits
        if form.group != ROW:
            return self._by_blocks(shape)
        if kind.integer or "weight_scale" in self._tensors:
            self._need_row_scales("weight_scale")
        rotated = kind.integer and (kind.bits < 8 or self._options.get("convrot"))
        return Spec.of(form, shape, hadamard=self._rotation(shape[1]) if rotated else 0)

    def need(self, name: str, dtypes: tuple[torch.dtype, ...], fits: bool | Callable[[tuple[int, ...]], bool]) -> None:
        if (part := self._tensors.get(name)) is None:
            raise QuenchError(f"{self._what} is {self._name}, and lacks its {name}. {AGAIN}")
        shape = tuple(part.shape)
        if part.dtype not in dtypes or not (fits(shape) if callable(fits) else fits):
            raise QuenchError(
                f"{self._what} is {self._name} of {self._rows} rows and {self._width} bytes a row, so its {name} "
                f"cannot be {dtype_name(part.dtype)} of shape {shape}. {AGAIN}"
            )

    def _need_row_scales(self, name: str) -> None:
        def fits(shape: tuple[int, ...]) -> bool:
            whole = (*self.bank, self._rows)
            return any(shape[:n] == whole[:n] and math.prod(shape[n:]) == 1 for n in range(len(whole) + 1))

        self.need(name, (*FLOAT_DTYPES, torch.float64), fits)

    def _by_blocks(self, shape: tuple[int, int]) -> Spec:
        form = self.form
        self.need("weight", (self._tensors["weight"].dtype,), shape[1] % form.group == 0)
        count = math.prod((*self.bank, *_tiled(shape[0], shape[1] // form.group)))
        self.need("weight_scale", (torch.uint8, getattr(torch, form.scale_dtype)), lambda s: math.prod(s) == count)
        if CODED_SCALES[form.scale_dtype]:
            self.need("weight_scale_2", FLOAT_DTYPES, lambda s: math.prod(s) == 1 or s == self.bank)
        return Spec.of(form, shape)

    def _grid(self) -> Spec:
        """The scales give the number of columns, and so the width of a code."""
        group, rows = self._whole("group_size", 16), (*self.bank, self._rows)

        def fits(shape: tuple[int, ...]) -> bool:
            columns = group * shape[-1] if shape[:-1] == rows else 0
            return columns % 16 == 0 and any(columns * bits == 8 * self._width for bits in _GRIDS)

        self.need("weight_s_rel", (torch.uint8, torch.float8_e4m3fn, *FLOAT_DTYPES), fits)
        self._need_row_scales("weight_s_channel")
        scales = self._tensors["weight_s_rel"]
        columns = group * scales.shape[-1]
        form = _GRIDS[bits := 8 * self._width // columns]
        if bits < 4 or "weight_codebook" in self._tensors:
            shapes = ((2**bits,), (*self.bank, 2**bits))
            self.need("weight_codebook", FLOAT_DTYPES, lambda s: encoding(form.dtype).looks_up and s in shapes)
        if group < 4 or (16 % group and group % 16):
            raise QuenchError(f"{self._what} is {self._name}, which cannot have the group_size {group}. {AGAIN}")
        changes = {"group": group, "scale_dtype": E4M3 if scales.dtype.itemsize == 1 else "float32"}
        return Spec.of(form, (self._rows, columns), hadamard=self._rotation(columns), **changes)

    def _rotation(self, columns: int) -> int:
        size = self._whole("convrot_groupsize", 256)
        if not 4 <= size <= MAX_HADAMARD or size.bit_count() != 1 or size.bit_length() % 2 == 0 or columns % size:
            raise QuenchError(
                f"{self._what} has the convrot_groupsize {size}, but that must be a power of 4 that divides its "
                f"{columns} columns. {AGAIN}"
            )
        return size

    def _whole(self, name: str, default: int) -> int:
        text = str(self._options.get(name, default)).removesuffix(".0")
        if not (text.isdecimal() and len(text) < 10 and int(text)):
            raise QuenchError(f"{self._what} has the {name} {text:.40}, which is no size. {AGAIN}")
        return int(text)


def _is_padded(spec: Spec) -> bool:
    return spec.scale_dtype in CODED_SCALES and encoding(spec.dtype).kind != "grid"


def _pads_to(shape: tuple[int, ...], stored: tuple[int, ...], unit: int) -> bool:
    if len(shape) != len(stored) or shape[:-2] != stored[:-2]:
        return False
    return all(size in (true, -(-true // unit) * unit) for true, size in zip(shape[-2:], stored[-2:], strict=True))


def _tiled(rows: int, columns: int) -> tuple[int, int]:
    return -(-rows // _TILE[0]) * _TILE[0], -(-columns // _TILE[1]) * _TILE[1]


def _of_expert(tensors: Mapping[str, Tensor], index: int) -> dict[str, Tensor]:
    def shared(name: str, part: Tensor) -> bool:
        by_column = name == "pre_quant_scale" or (name == "weight_codebook" and part.ndim == 1)
        return by_column or name == "input_scale" or part.numel() == 1

    count = len(tensors["weight"])
    return {
        name: part if shared(name, part) and name != "weight" else part.reshape(count, -1)[index]
        for name, part in tensors.items()
    }


def _planes_of(spec: Spec) -> Callable[[Spec, Tensor, Mapping[str, Tensor], str], dict[str, Tensor]]:
    if encoding(spec.dtype).kind == "grid":
        return _grid_planes
    return _block_planes if _is_padded(spec) else _row_planes


def _per_row(scale: Tensor, spec: Spec) -> Tensor:
    return scale.float().reshape(-1, 1).expand(spec.shape[0], 1)


def _row_planes(spec: Spec, codes: Tensor, tensors: Mapping[str, Tensor], what: str) -> dict[str, Tensor]:
    scale = tensors.get("weight_scale")
    if scale is None:
        # Codes that were scaled reach the top of their range, which no trained weight does.
        top = int(torch.tensor(torch.finfo(dtype := getattr(torch, spec.dtype)).max / 2).to(dtype).view(torch.uint8))
        if (codes & 127).max() >= top:
            raise QuenchError(f"{what} holds scaled {spec.dtype} codes, and lacks its weight_scale. {AGAIN}")
        scale = torch.ones(())
    # ComfyUI's 4 bits are in two's complement, and those of our int4 are offset.
    return {"codes": codes ^ 0x88 if spec.dtype == "int4" else codes, "scale": _per_row(scale, spec)}


def _block_planes(spec: Spec, codes: Tensor, tensors: Mapping[str, Tensor], what: str) -> dict[str, Tensor]:
    rows, groups = spec.shape[0], spec.shape[1] // spec.group
    height, width = _tiled(rows, groups)
    # A tile holds, for each of 32 rows, its four scales and those of the rows 32, 64 and 96 below.
    tiles = tensors["weight_scale"].contiguous().view(torch.uint8).view(height // 128, width // 4, 32, 4, 4)
    planes = {"codes": codes, "scale": tiles.permute(0, 3, 2, 1, 4).reshape(height, width)[:rows, :groups]}
    if spec.dtype == E2M1:  # the first of two columns is in the high bits
        planes |= {"codes": (codes << 4).bitwise_or_(codes >> 4), "outer": _per_row(tensors["weight_scale_2"], spec)}
    return planes


def _grid_planes(spec: Spec, codes: Tensor, tensors: Mapping[str, Tensor], what: str) -> dict[str, Tensor]:
    scale, levels = tensors["weight_s_rel"].reshape(spec.shape[0], -1), tensors.get("weight_codebook")
    scale = scale.contiguous().view(torch.uint8) if spec.scale_dtype == E4M3 else scale.float()
    if levels is None:
        levels = value_table(spec.dtype, torch.device("cpu"))
        # A codebook's levels end near 1, so its scales reach 127. Those of whole levels end at 127 / 7.
        peaks = (scale[:64].view(torch.float8_e4m3fn) if spec.scale_dtype == E4M3 else scale[:64]).float().amax(1)
        if encoding(spec.dtype).looks_up and peaks.median() > 64:
            raise QuenchError(f"{what} has the scales of a codebook, and lacks its weight_codebook. {AGAIN}")
    outer = _per_row(tensors["weight_s_channel"], spec)
    return {"codes": codes, "scale": scale, "outer": outer, "levels": levels.float()}
