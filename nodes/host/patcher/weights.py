"""A packed weight as the host sees it: one tensor of the float shape over one byte buffer.

The host backs up, moves, pins and counts only `weight`, so scales kept anywhere else would be lost or go stale.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
import weakref
from collections.abc import Callable
from typing import Any, NoReturn

import comfy.model_patcher
import torch
from comfy.memory_management import TensorGeometry, vram_aligned_size
from comfy_kitchen.tensor import BaseLayoutParams, QuantizedLayout, QuantizedTensor, register_layout_class

from ....errors import QuenchError
from ....kernels import ops
from ....kernels.spec import Spec, dump_specs, load_specs
from ....quant.fit import refit
from ....quant.packed import PackedWeight

LAYOUT = "QuenchPacked"
CANNOT_SAVE = (
    "This MODEL is quantized by Quench, and ComfyUI's checkpoint format cannot hold its weights. "
    "Use Quench Save Model, or connect this save node ahead of the Quench node."
)

Places = tuple[tuple[int, int, tuple[int, ...], torch.dtype], ...]  # each plane's start, stop, shape and dtype


@dataclasses.dataclass(frozen=True)
class PackedParams(BaseLayoutParams):
    specs: str = ""
    places: Places = ()

    def _tensor_fields(self) -> list[str]:
        return []


class PackedLayout(QuantizedLayout):
    Params = PackedParams

    @classmethod
    def quantize(
        cls, tensor: torch.Tensor, previous: PackedWeight, stochastic_rounding: int | None = 0, **_: object
    ) -> tuple[torch.Tensor, PackedParams]:
        result = wrap(refit(tensor, previous, stochastic_rounding or 0, "A patched layer"), tensor.dtype)
        return result._qdata, result._params

    @classmethod
    def requantize_kwargs(cls, qtensor: QuantizedTensor) -> dict[str, PackedWeight]:
        return {"previous": unwrap(qtensor)}

    @classmethod
    def dequantize(cls, qdata: torch.Tensor, params: PackedParams) -> torch.Tensor:
        return ops.decode(cut(qdata, params.places), None, params.specs, params.orig_dtype, "")

    @classmethod
    def get_plain_tensors(cls, qtensor: QuantizedTensor) -> tuple[torch.Tensor, ...]:
        return (qtensor._qdata,)

    @classmethod
    def state_dict_tensors(cls, qdata: torch.Tensor, params: PackedParams) -> dict[str, torch.Tensor]:
        raise QuenchError(CANNOT_SAVE)


register_layout_class(LAYOUT, PackedLayout)


class Exported(QuantizedTensor):
    """A packed weight in a state dict. It computes like a float weight with its adapters, as control LoRAs expect.

    safetensors would copy a float weight's worth of bytes from its address and write garbage, so it has none.
    """

    _branch: torch.Tensor | None = None

    @classmethod
    def of(cls, weight: QuantizedTensor, branch: torch.Tensor | None = None) -> Exported:
        exported = cls(weight._qdata, LAYOUT, weight._params)
        exported._branch = branch
        return exported

    def data_ptr(self) -> NoReturn:
        raise QuenchError(CANNOT_SAVE)

    def dequantize(self) -> torch.Tensor:
        branch, params = None if self._branch is None else self._branch.to(self.device), self._params
        return ops.decode(cut(self._qdata, params.places), branch, params.specs, params.orig_dtype, "")

    def contiguous(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        """Floats, for who asks in order to write them, as Extract and Save LoRA does."""
        return self.dequantize().contiguous(*args, **kwargs)

    def _copy_with(self, *args: object, **kwargs: object) -> Exported:
        return Exported.of(super()._copy_with(*args, **kwargs), self._branch)


def wrap(
    packed: PackedWeight, dtype: torch.dtype, device: torch.device | None = None, buffer: torch.Tensor | None = None
) -> QuantizedTensor:
    """A given `buffer` is from `allocate`, and may hold the codes already."""
    places = _places(packed.specs)
    buffer = allocate(packed.specs, device or packed.planes[0].device) if buffer is None else buffer
    for target, plane in zip(cut(buffer, places), packed.planes, strict=True):
        target.copy_(plane)
    return over(buffer, PackedParams(None, dtype, packed.shape, dump_specs(packed.specs), places))


@torch.inference_mode()
def over(buffer: torch.Tensor, params: PackedParams, dtype: torch.dtype | None = None) -> QuantizedTensor:
    """A weight over this buffer. One made outside inference mode, as by `POST /free`, fails in every later prompt."""
    return QuantizedTensor(buffer, LAYOUT, dataclasses.replace(params, orig_dtype=dtype) if dtype else params)  # type: ignore[call-arg]


def unwrap(weight: QuantizedTensor) -> PackedWeight:
    """Views of the buffer: nothing is copied."""
    return PackedWeight.from_planes(load_specs(weight._params.specs), cut(weight._qdata, weight._params.places))


def is_packed(weight: object) -> bool:
    return isinstance(weight, QuantizedTensor) and weight._layout_cls == LAYOUT


def cut(buffer: torch.Tensor, places: Places) -> list[torch.Tensor]:
    return [buffer[start:stop].view(dtype).view(shape) for start, stop, shape, dtype in places]


def moved(buffer: torch.Tensor, move: Callable[[torch.Tensor], torch.Tensor]) -> torch.Tensor:
    """`move(buffer)`. Back in RAM it is the buffer that it came from, if a sibling or the cache of fits kept that."""
    origin = getattr(buffer.untyped_storage(), "_quench_origin", lambda: None)()
    if origin is not None and move(buffer[:0]).is_cpu:
        return torch.empty(0, dtype=torch.uint8).set_(origin, 0, buffer.shape, (1,))
    result = move(buffer)
    if buffer.is_cpu and not result.is_cpu and not result.is_meta and not buffer.storage_offset():
        result.untyped_storage()._quench_origin = weakref.ref(buffer.untyped_storage())  # type: ignore[attr-defined]
    return result


def allocate(specs: tuple[Spec, ...], device: torch.device) -> torch.Tensor:
    """Under dynamic VRAM it has room for a bias behind it (see pins.py). Only the gaps between planes are written."""
    places = _places(specs)
    size = places[-1][1]
    biases = sum(spec.shape[0] for spec in specs) if specs[0].kind != "conv_transpose" else specs[0].shape[1]
    whole = vram_aligned_size([TensorGeometry((size,), torch.uint8), TensorGeometry((biases,), torch.float32)])
    dynamic = comfy.model_patcher.CoreModelPatcher is comfy.model_patcher.ModelPatcherDynamic
    buffer = torch.empty(whole if dynamic and device.type == "cpu" else size, dtype=torch.uint8, device=device)
    for (_, stop, *_), (start, *_) in itertools.pairwise(places):
        if stop < start:
            buffer[stop:start] = 0
    return buffer[:size]


@functools.cache
def _places(specs: tuple[Spec, ...]) -> Places:
    places, start = [], 0
    for shape, dtype in (plane for spec in specs for plane in spec.planes.values()):
        stop = start + math.prod(shape) * dtype.itemsize
        places.append((start, stop, shape, dtype))
        start = -(-stop // 16) * 16
    return tuple(places)
