"""The backend for each device, and the type of activations that a weight gets there."""

from __future__ import annotations

import functools

import torch

from ..errors import QuenchError
from .encodings import encoding
from .formats import FORMATS, FOUR_BITS
from .layer import Layer
from .reference import Backend
from .spec import Spec

MATMULS = ("auto", "int8", "fp8", "off", "int4")
EMULATED = "is emulated, which is slow"


@functools.cache
def backend_for(device: torch.device) -> Backend:
    if device.type == "cpu":
        from .cpu import create_backend as create_cpu_backend

        return create_cpu_backend(device)
    if device.type == "cuda":
        from .gpu import create_backend as create_gpu_backend

        if device.index is None:
            return backend_for(torch.device("cuda", torch.cuda.current_device()))
        return create_gpu_backend(device)
    return Backend(device, f"Quench has no kernels of its own for {device.type} devices")


def choose_activations(device: torch.device, matmul: str, dtype: str) -> tuple[str, str | None]:
    """`float`, `int8` or `fp8` for weights of type `dtype`, and the reason if `auto` fell back."""
    return ("float", None) if matmul in ("off", "float") else _choose(backend_for(device), matmul, dtype)


def conv_activations(device: torch.device, matmul: str, dtype: str) -> tuple[str, str | None]:
    """`float` or `int8` for a convolution that `conv_refusal` allows. The device times it apart from the matmul."""
    if matmul != "auto":
        return matmul, None
    if not ((kind := encoding(dtype)).bits <= 8 and kind.kind in ("int", "uint", "fp8")):
        return "float", f"the int8 convolution is not made for {dtype} weights"
    reason = backend_for(device).why_not_auto_conv()
    return "float" if reason else "int8", reason


def activations_of(
    device: torch.device, matmul: str, spec: Spec, dtype: torch.dtype = torch.bfloat16
) -> tuple[str, str | None]:
    """The same for one layer that computes in `dtype`. Under `auto`, it gets the activations that it was made for.

    Activations in blocks that come with a reason are emulated.
    """
    if spec.four_bits and matmul in ("auto", "int4"):
        return _four_bits(backend_for(device), matmul, spec, dtype)
    if matmul == "auto" and spec.algorithm:
        return _follow(backend_for(device), spec.algorithm)
    matmul = "int8" if matmul == "int4" else matmul
    activations, reason = choose_activations(device, matmul, spec.dtype)
    if activations == "fp8" and spec.algorithm and spec.block_activations == "fp8_block":
        emulated = device.type != "cuda"  # either kind, so there is no reason to round the weight again
        return "fp8_block" if emulated or not backend_for(device).lacks("fp8_block") else "fp8", reason
    return activations, reason


def format_for(device: torch.device, algorithm: str) -> str:
    """The format in which an algorithm's weights run best on a device."""
    twin = FORMATS.get(FORMATS[algorithm].twin)
    return twin.name if twin and backend_for(device).lacks(FOUR_BITS[twin.dtype]) is None else algorithm


@functools.cache
def _four_bits(backend: Backend, matmul: str, spec: Spec, dtype: torch.dtype) -> tuple[str, str | None]:
    own = spec.four_bits
    if (lack := backend.why_no_kernel(Layer.stored_as(spec, own, dtype, False))) is None:
        return own, None
    if matmul == "int4":
        return own, f"{own} {EMULATED}: {lack}"
    found, _ = _follow(backend, spec.algorithm) if spec.algorithm else _choose(backend, "auto", spec.dtype)
    return found, f"{spec.algorithm or spec.dtype} runs with {found} activations here: {lack}"


@functools.cache
def _follow(backend: Backend, algorithm: str) -> tuple[str, str | None]:
    """The user asked for these activations, so only the hardware decides, never a timing. None has 4 bits."""
    form, found, missing = FORMATS[algorithm], "float", None
    for activations in (name for name in form.activations or () if name not in FOUR_BITS.values()):
        if (lack := backend.lacks(activations) or (backend.lacks(form.needs) if form.needs else None)) is None:
            found = activations
            break
        missing = missing or lack
    return found, missing and f"{algorithm} runs with {found} activations here: {missing}"


@functools.cache
def _choose(backend: Backend, matmul: str, dtype: str) -> tuple[str, str | None]:
    if matmul != "auto":
        if refusal := backend.refusal(matmul):
            raise QuenchError(f"matmul={matmul} cannot run on {backend.device}: {refusal}.")
        return matmul, None
    kind = encoding(dtype)
    if kind.bits > 8:
        return "float", f"an 8-bit matmul would waste the precision of {dtype} weights"
    reason = None
    for activations in ("fp8", "int8") if kind.kind == "fp8" else ("int8",):
        objection = backend.refusal(activations) or backend.why_not_auto(activations)
        if objection is None and activations == "fp8":
            objection = backend.why_int8_over_fp8()
        if objection is None:
            return activations, reason
        reason = objection
    return "float", reason
