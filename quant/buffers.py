"""A quantized layer outside ComfyUI: its planes are ordinary buffers."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import nn
from torch.utils._pytree import tree_map_only

from ..kernels import ops
from ..kernels.spec import Segment, Spec, dump_specs, load_specs, logical_shape
from .layers import Kernel, Operands, Storage, quantized_class
from .packed import PackedWeight

if TYPE_CHECKING:
    import numpy as np
    from torch._ops import OpOverload

# In a state dict, an empty tensor whose width is the rotation's size. A layer without it is as version 0.2 made it.
_ROTATION = "weight_rotation"


class Form(NamedTuple):
    spec: Spec
    exact: bool  # it keeps float activations


class BufferStorage(Storage):
    _buffers: dict[str, torch.Tensor]
    bias: torch.Tensor | None
    quench_spec_text: str
    quench_planes: tuple[str, ...]
    quench_dtype: torch.dtype
    quench_forms: tuple[Form, Form] | None = None  # what `quantize` made, and what it made in version 0.2

    @property
    def quench_specs(self) -> tuple[Spec, ...]:
        return load_specs(self.quench_spec_text)

    @property
    def weight(self) -> torch.Tensor:
        """For code that reads the weight itself. Asking for its dtype, shape or device decodes nothing."""
        planes = [self._buffers[name] for name in self.quench_planes]
        if torch.compiler.is_compiling():
            return ops.decode(planes, None, self.quench_spec_text, self.quench_dtype, "")
        return _LazyWeight(planes, self.quench_spec_text, self.quench_dtype)

    def quench_fetch(self, device: torch.device, dtype: torch.dtype) -> tuple[Operands, None]:
        planes = [self._buffers[name] for name in self.quench_planes]
        return Operands(self.quench_spec_text, planes, self.bias, None), None

    def _save_to_state_dict(self, destination: dict[str, torch.Tensor], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)  # type: ignore[misc]
        spec = self.quench_specs[0]
        if self.quench_forms and (spec.hadamard or spec != self.quench_forms[1].spec):
            destination[prefix + _ROTATION] = torch.empty(0, spec.hadamard, dtype=torch.uint8)

    def _load_from_state_dict(self, state: dict[str, torch.Tensor], prefix: str, *args: object) -> None:
        rotation = state.pop(prefix + _ROTATION, None)
        if prefix + "weight_codes" in state and (self.quench_forms or rotation is not None):
            own, earlier = self.quench_forms or [Form(self.quench_specs[0], False)] * 2
            if rotation is not None:
                own = own._replace(spec=dataclasses.replace(own.spec, hadamard=rotation.shape[1]))
            self._take_form(earlier if rotation is None else own)
        super()._load_from_state_dict(state, prefix, *args)  # type: ignore[misc]

    def _take_form(self: Any, form: Form) -> None:
        """Its planes are about to be filled."""
        if (spec := form.spec) == self.quench_specs[0]:
            return
        held = self._buffers["weight_codes"]
        planes = {name: held.new_zeros(shape, dtype=dtype) for name, (shape, dtype) in spec.planes.items()}
        install(self, PackedWeight((Segment(spec, planes),)), self.quench_dtype)
        if (kernel := self.quench_kernel) is not None:
            floats = form.exact or (spec.kind != "linear" and ops.conv_refusal([spec], self.groups))
            asked = vars(self).setdefault("quench_asked", kernel.activations)
            self.quench_kernel = Kernel("float" if floats else asked, kernel.label)

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> nn.Module:
        """`.half()` and the like change the type that the layer computes in, never its scales."""
        dtypes = {name: self._buffers[name].dtype for name in self.quench_planes}
        self.quench_dtype = fn(torch.empty(0, dtype=self.quench_dtype)).dtype
        self._buffers.update({name: self._buffers[name].view(torch.uint8) for name in dtypes})
        try:
            return super()._apply(fn, recurse)  # type: ignore[misc]
        finally:
            self._buffers.update({name: self._buffers[name].view(dtype) for name, dtype in dtypes.items()})


def install(layer: nn.Module, packed: PackedWeight, dtype: torch.dtype) -> None:
    """Turn `layer` into a quantized layer, in place."""
    layer._parameters.pop("weight", None)
    for name in getattr(layer, "quench_planes", ()):
        del layer._buffers[name]
    several = len(packed.segments) > 1
    planes = {
        f"weight_{name}" + (f"_{index}" if several else ""): planes[name]
        for index, (spec, planes) in enumerate(packed.segments)
        for name in spec.planes
    }
    layer.__class__ = quantized_class(type(layer), BufferStorage, packed.specs[0].kind)
    layer._buffers.update(planes)
    vars(layer).update(quench_spec_text=dump_specs(packed.specs), quench_planes=tuple(planes), quench_dtype=dtype)


class _LazyWeight(torch.Tensor):
    """Decodes when an operator needs its values."""

    _source: tuple[list[torch.Tensor], str]
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def __new__(cls: type[_LazyWeight], planes: list[torch.Tensor], specs: str, dtype: torch.dtype) -> _LazyWeight:
        shape = logical_shape(load_specs(specs))
        self = torch.Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=planes[0].device)
        self._source = planes, specs
        return self

    def __init__(self, *args: object) -> None:
        pass

    def decoded(self) -> torch.Tensor:
        return ops.decode(self._source[0], None, self._source[1], self.dtype, "")

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self.decoded())

    def numpy(self, **options: bool) -> np.ndarray:  # type: ignore[override]
        return self.decoded().numpy(**options)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: OpOverload, types: object, args: tuple[object, ...] = (), kwargs: dict[str, object] | None = None
    ) -> object:
        if func._schema.is_mutable and isinstance(args[0], cls):
            raise RuntimeError("A quantized weight cannot be changed in place. Change the float model and quantize it.")
        args, kwargs = tree_map_only(cls, cls.decoded, (args, kwargs or {}))
        return func(*args, **kwargs)
