"""Weights of the named formats, from random codes."""

import torch

from comfyui_quench.kernels import floats
from comfyui_quench.kernels.encodings import encoding, value_range, value_table
from comfyui_quench.kernels.formats import CODED_SCALES, FORMATS
from comfyui_quench.kernels.spec import Segment, Spec
from comfyui_quench.quant.packed import PackedWeight

# Those that are more than plain codes with float scales.
CODED = [name for name, form in FORMATS.items() if form.scale_dtype in CODED_SCALES]


def random_weight(name, shape, seed=0, **changes):
    form, rng = FORMATS[name], torch.Generator().manual_seed(seed)
    kind = encoding(form.dtype)
    rotated = form.comfy and kind.kind in ("int", "grid")
    spec = Spec.of(form, shape, **{"hadamard": min(256, shape[1] & -shape[1]) if rotated else 0} | changes)
    planes = {}
    for key, (size, dtype) in spec.planes.items():
        if dtype == torch.uint8:
            planes[key] = torch.randint(256, size, dtype=dtype, generator=rng)
        else:
            planes[key] = (torch.rand(size, generator=rng).add_(0.5) / (1 if key == "smooth" else 1000)).to(dtype)

    def uniform(key, low, high):
        return torch.rand(planes[key].shape, generator=rng) * (high - low) + low

    if kind.kind == "fp8":
        planes["codes"] = floats.encode(uniform("codes", *value_range(kind.name)), kind.name)
    if spec.scale_dtype == floats.E8M0:
        planes["scale"] = uniform("scale", 112, 118).to(torch.uint8)
    elif spec.scale_dtype == floats.E4M3 or kind.kind == "grid":
        scale = uniform("scale", 40, 150) / 2 ** (kind.bits - 1)  # a grid clamps some of its levels
        planes["scale"] = floats.encode(scale, floats.E4M3) if spec.scale_dtype == floats.E4M3 else scale
    if kind.kind == "grid":
        planes["levels"] = value_table(kind.name, torch.device("cpu")) + uniform("levels", -0.3, 0.3) * kind.looks_up
    if "outer_zero" in planes:
        planes["outer_zero"] *= -(2 ** (kind.bits - 1))
    return PackedWeight((Segment(spec, planes),))
