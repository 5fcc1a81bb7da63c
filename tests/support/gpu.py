"""Run a test of the Triton backend on the real GPU if there is one, and otherwise in Triton's interpreter.

The interpreter is chosen when Triton is imported and patches it for good, so it gets a process of its own.
"""

import atexit
import functools
import importlib.util
import multiprocessing
import os
import runpy
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor

import pytest
import torch

from support import ROOT, error

REAL = torch.cuda.is_available()
DEVICE = torch.device("cuda", 0) if REAL else torch.device("cpu")
FLOATS = [torch.float32, torch.float16, torch.bfloat16]
ROUNDING = {torch.float32: 2e-6, torch.float16: 6e-4, torch.bfloat16: 5e-3}  # two roundings, or a short fp32 sum

CAN_SCALE_ROWS = REAL or torch.__version__ >= "2.14"  # in `_scaled_mm`
OLD_TRITON = torch.__version__ < "2.14"  # told from torch, so that collecting tests imports no Triton

needs_triton = pytest.mark.skipif(importlib.util.find_spec("triton") is None, reason="Triton is not installed")


def on_device(test):
    """The test's arguments must be picklable, so it can take parameters but no fixtures."""
    if REAL or os.environ.get("TRITON_INTERPRET") == "1":
        return test

    @functools.wraps(test)
    def remote(**arguments):
        _interpreter().submit(_call, test.__code__.co_filename, test.__name__, arguments).result()

    return remote


@functools.cache
def _interpreter():
    pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _start)
    atexit.register(pool.shutdown)
    return pool


def _start():
    os.environ["TRITON_INTERPRET"] = "1"
    spec = importlib.util.spec_from_file_location("quench-checkout", ROOT / "__init__.py")
    spec.loader.exec_module(importlib.util.module_from_spec(spec))
    import numpy
    from triton.runtime import interpreter

    numpy.seterr(all="ignore")  # some tests feed NaN on purpose
    patch = interpreter._patch_lang_tensor

    def patch_for_new_numpy(tensor, scope):
        """Triton 3.6 calls int() on an array of one element, which numpy 2.4 refuses."""
        patch(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    interpreter._patch_lang_tensor = patch_for_new_numpy
    _mend_bfloat16(interpreter)
    interpreter.InterpreterBuilder.create_dot_scaled = functools.partial(_nvfp4_dot, interpreter.TensorHandle)
    assert sys.modules["comfyui_quench"].__path__ == [str(ROOT)]


def _mend_bfloat16(interpreter):
    """The interpreter truncates to bf16 and multiplies its bits as integers. Have torch do what a card does."""
    import triton.language as tl

    builder = interpreter.InterpreterBuilder
    cast, dot = builder.cast_impl, builder.create_dot

    def rounding_cast(self, source, to):
        if (source.dtype.scalar, to.scalar) == (tl.float32, tl.bfloat16):
            data = torch.tensor(source.data).bfloat16().view(torch.uint16)
        elif (source.dtype.scalar, to.scalar) == (tl.bfloat16, tl.float32):
            data = torch.tensor(source.data).view(torch.bfloat16).float()
        else:
            return cast(self, source, to)
        return interpreter.TensorHandle(data.numpy(), to.scalar)

    def widening_dot(self, a, b, *rest):
        a, b = (rounding_cast(self, x, tl.float32) if x.dtype.scalar == tl.bfloat16 else x for x in (a, b))
        return dot(self, a, b, *rest)

    builder.cast_impl, builder.create_dot = rounding_cast, widening_dot


def _nvfp4_dot(handle, left, left_scale, _, right, right_scale, *rest):
    """Blackwell's instruction as PTX defines it. The interpreter lacks it, or reads every scale as a power of two."""

    def values(pairs, scale):
        sizes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
        codes = torch.stack([pairs & 15, pairs >> 4], 2).flatten(1).long()
        scale = torch.tensor(scale.data).view(torch.float8_e4m3fn).float()
        return torch.cat([sizes, -sizes])[codes] * scale.repeat_interleave(16, 1)

    product = values(torch.tensor(left.data), left_scale) @ values(torch.tensor(right.data).t(), right_scale).t()
    return handle(product.numpy() + rest[-1].data, rest[-1].dtype.scalar)


_tests_in = functools.cache(runpy.run_path)


def _call(path, name, arguments):
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as os.environ["QUENCH_CACHE_DIR"]:
        _tests_in(path)[name](**arguments)


class Pinned:
    """In the tuner's place: runs the candidate whose name starts with `prefix`, else the first, and hides no error."""

    def __init__(self, prefix=""):
        self.prefix = prefix
        self.ops = []

    def run(self, key, candidates, trial, arguments, rows=0):
        name = next((name for name in candidates if name.startswith(self.prefix)), next(iter(candidates)))
        self.ops.append(key[0])
        return name, candidates[name](*arguments)


def make_backend(arch="sm_89", tuned=False):
    """The real card's backend, or one for a simulated card of this architecture."""
    from comfyui_quench.kernels.gpu.card import Card
    from comfyui_quench.kernels.gpu.triton_backend import TritonBackend

    backend = TritonBackend(DEVICE, Card.of(DEVICE) if REAL else Card("simulated", arch))
    if not tuned:
        backend.tuner = Pinned()
    return backend


def matmul_candidates(backend, codes, dtype, columns, name=None):
    """What the table offers for a square weight, by default one that is stored in the matmul's type."""
    from comfyui_quench.kernels.encodings import encoding
    from comfyui_quench.kernels.layer import Layer

    kind = encoding(name or str(codes).removeprefix("torch."))
    activations = "int8" if codes == torch.int8 else "fp8"
    return backend.candidates(Layer(activations, kind, columns, columns, 1, torch.float32, dtype, False))


def make_matrix(shape, dtype, group=0, kind="linear", device=DEVICE):
    from comfyui_quench.quant.fit import fit
    from comfyui_quench.quant.formats import make_spec

    weight = (torch.randn(shape) + 0.3) * torch.rand(shape[0], *[1] * (len(shape) - 1)).add(0.2) / 8
    return fit(weight, [make_spec(shape, kind, dtype, group)]).to(device).segments[0].matrix


def moved(value, device):
    """A tensor, or a named tuple of them, on another device."""
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return type(value)(*(moved(item, device) for item in value))
    return value.to(device) if isinstance(value, torch.Tensor) else value


def assert_close(actual, expected, bound):
    found = error(actual.float(), expected.float())
    assert found <= bound, f"relative error {found:.3g} is over {bound:.3g}"
