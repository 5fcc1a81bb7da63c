"""The backend for each device, and the type of activations that a weight gets there."""

from __future__ import annotations

import functools

import torch

from ..errors import QuenchError
from .encodings import encoding
from .formats import FORMATS
from .reference import Backend
from .spec import Spec

MATMULS = ("auto", "int8", "fp8", "off")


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


def activations_of(device: torch.device, matmul: str, spec: Spec) -> tuple[str, str | None]:
    """The same for one layer. Under `auto`, one that has an algorithm gets that algorithm's activations."""
    if matmul == "auto" and spec.algorithm:
        return _follow(backend_for(device), spec.algorithm)
    activations, reason = choose_activations(device, matmul, spec.dtype)
    if activations == "fp8" and spec.algorithm and spec.block_activations == "fp8_block":
        emulated = device.type != "cuda"  # either kind, so there is no reason to round the weight again
        return "fp8_block" if emulated or not backend_for(device).lacks("fp8_block") else "fp8", reason
    return activations, reason


@functools.cache
def _follow(backend: Backend, algorithm: str) -> tuple[str, str | None]:
    """The user asked for these activations, so only the hardware decides, never a timing."""
    form, found, missing = FORMATS[algorithm], "float", None
    for activations in form.activations or ():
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
