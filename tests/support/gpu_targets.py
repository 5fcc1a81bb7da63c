"""Compile what the Triton backend launches, for a card that is absent, and read the machine code.

The card is simulated: tensors are on the meta device and Triton's driver only names a target. Signatures, constants and
alignment hints come from the real launch code through Triton's own binder.
"""

import contextlib
import re
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import torch

from comfyui_quench.kernels.gpu.card import Card
from comfyui_quench.kernels.spec import Segment
from comfyui_quench.quant.formats import make_spec

META = torch.device("meta")


class Target(NamedTuple):
    shared: int  # bytes that one block may use
    int8: str | None  # patterns of the matrix instructions
    fp8: str | None
    half: str | None


_MMA = r"mma\.sync\S+\.s8\.s8", r"mma\.sync\S+\.e4m3\.e4m3", r"mma\.sync\S+\.b?f16\.b?f16"
TARGETS = {
    "sm_75": Target(64 << 10, None, None, None),
    "sm_80": Target(163 << 10, _MMA[0], None, _MMA[2]),
    "sm_86": Target(99 << 10, _MMA[0], None, _MMA[2]),
    "sm_89": Target(99 << 10, *_MMA),
    "sm_90": Target(227 << 10, r"wgmma\S+\.s8\.s8", r"wgmma\S+\.e4m3\.e4m3", _MMA[2]),
    "sm_100": Target(227 << 10, r"tcgen05\.mma\S+kind::i8", r"tcgen05\.mma\S+kind::f8f6f4", _MMA[2]),
    "sm_120": Target(99 << 10, *_MMA),
    "gfx1030": Target(64 << 10, r"v_dot4c?_i32_i8", None, None),
    "gfx1100": Target(64 << 10, r"v_wmma_i32\S+iu8", None, r"v_wmma_f32\S+f16"),
    "gfx1201": Target(64 << 10, r"v_wmma_i32\S+iu8", r"v_wmma_f32\S+fp8_fp8", r"v_wmma_f32\S+f16"),
    "gfx942": Target(64 << 10, r"v_mfma_i32\S+i8", r"v_mfma_f32\S+fp8_fp8", r"v_mfma_f32\S+f16"),
}


class Built(NamedTuple):
    kernel: object  # Triton's CompiledKernel
    constants: dict

    @property
    def name(self):
        return self.kernel.name

    @property
    def code(self):
        return self.kernel.asm["ptx" if "ptx" in self.kernel.asm else "amdgcn"]

    def resources(self):
        """Registers for each thread, and bytes spilled to memory."""
        if "amdgcn" in self.kernel.asm:
            fields = ("vgpr_count", "private_segment_fixed_size")
            return tuple(int(re.search(rf"\.{field}:\s+(\d+)", self.code)[1]) for field in fields)
        from triton import knobs

        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder) / "kernel.cubin"
            path.write_bytes(self.kernel.asm["cubin"])
            usage = subprocess.check_output([knobs.nvidia.cuobjdump.path, "-res-usage", path], text=True)
        registers, stack, local = (int(re.search(rf"{field}:(\d+)", usage)[1]) for field in ("REG", "STACK", "LOCAL"))
        # A stack that is never read back holds a call's arguments: on sm_120, Triton 3.6's TMA loads call the driver.
        return registers, stack + local if stack + local and "LDL" in self.kernel.asm["sass"] else 0


class EveryCandidate:
    """In the tuner's place: runs all whose names start with one of `prefixes`."""

    def __init__(self, *prefixes):
        self.prefixes = prefixes or ""

    def run(self, key, candidates, trial, arguments, rows=0):
        results = {name: kernel(*arguments) for name, kernel in candidates.items() if name.startswith(self.prefixes)}
        return results.popitem()


@contextlib.contextmanager
def compiling(arch):
    """Yields a backend that compiles every candidate and runs none, and the list of the distinct kernels so far."""
    from triton.backends.compiler import GPUTarget
    from triton.runtime import JITFunction, driver

    from comfyui_quench.kernels.gpu.triton_backend import TritonBackend

    card, built, run = Card("simulated", arch), [], JITFunction.run
    target = GPUTarget("cuda", card.sm, 32) if card.sm else GPUTarget("hip", arch, 64 if card.cdna else 32)
    absent = mock.Mock(get_current_device=lambda: arch, get_current_target=lambda: target)

    def build(function, *arguments, grid, warmup, **constants):
        kernel = run(function, *arguments, grid=grid, warmup=True, **constants)
        if all(kernel is not other.kernel for other in built):
            built.append(Built(kernel, constants))

    backend = TritonBackend(META, card)
    backend.tuner = EveryCandidate()
    with mock.patch.object(driver, "_active", absent), mock.patch.object(JITFunction, "run", build):
        yield backend, built


def assert_fit(built, arch):
    assert built
    for one in built:
        assert one.kernel.metadata.shared <= TARGETS[arch].shared, (one.name, one.constants)
        assert (getattr(one.kernel.metadata, "tmem_size", 0) or 0) <= 512
        assert one.resources()[1] == 0, f"{one.name} {one.constants} spills"


def empty(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device=META)


def empty_matrix(shape, dtype, group=0, kind="linear"):
    spec = make_spec(shape, kind, dtype, group)
    return Segment(spec, {name: empty(*size, dtype=type_) for name, (size, type_) in spec.planes.items()}).matrix
