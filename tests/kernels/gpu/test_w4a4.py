"""4-bit activations: our layouts in comfy-kitchen's eager kernels, the Triton step, and each simulated card's path."""

import dataclasses
import functools

import pytest
import torch
import torch.nn.functional as F

from comfyui_quench.kernels import dispatch
from comfyui_quench.kernels.formats import FORMATS
from comfyui_quench.kernels.gpu import kitchen, probe, trials, w4a4
from comfyui_quench.kernels.gpu.backend import GpuBackend
from comfyui_quench.kernels.gpu.card import Card
from comfyui_quench.kernels.hadamard import rotate
from comfyui_quench.kernels.layer import Layer
from comfyui_quench.kernels.operands import LowRank
from comfyui_quench.kernels.reference import Backend
from comfyui_quench.kernels.spec import Spec
from comfyui_quench.quant.fit import fit
from support import error
from support.algorithms import linear, packed_as, trained_like, uneven
from support.gpu import DEVICE, REAL, make_backend, needs_triton, on_device
from support.gpu_targets import assert_fit, compiling, empty

CPU = torch.device("cpu")
REFERENCE = Backend(CPU)
SVD = Spec.of(FORMATS["W4A4_SVD"], (136, 512), hadamard=256, rank=32, smooth=True)
CONVROT = Spec.of(FORMATS["w4a4"], (136, 512), hadamard=256)


def eager(module):
    return pytest.importorskip(f"comfy_kitchen.backends.eager.{module}")


def eager_quantizer(hadamard):
    def quantize(x, smooth):
        turned = rotate(x.float() * smooth, hadamard).to(x.dtype)
        return eager("svdquant").quantize_svdquant_w4a4(turned, torch.ones(()), x.new_zeros(x.shape[1], 1), 1)[:2]

    return quantize


def test_the_planes_are_comfy_kitchens_svdquant_layer():
    theirs, x, bias = eager("svdquant"), uneven(70, 256), torch.randn(72)
    packed = packed_as("W4A4_SVD", trained_like(72, 256), x, "auto")
    planes = {name: plane if name == "codes" else plane.float() for name, plane in packed.segments[0].planes.items()}
    codes, scales, left = theirs.quantize_svdquant_w4a4(x, 1 / planes["smooth"], planes["down"].t())
    expected = theirs.scaled_mm_svdquant_w4a4(
        codes, planes["codes"].view(torch.int8), scales, planes["scale"].t(), left, planes["up"], bias
    )[:70]
    assert error(linear(x, packed, "int4", bias), expected) < 1e-3
    assert error(linear(x, packed, "int8", bias), expected) > 1e-2


def test_a_scale_for_each_row_is_comfyuis_convrot_layer():
    theirs, x, bias = eager("convrot_w4a4"), uneven(70, 512), torch.randn(136)
    packed = fit(trained_like(136, 512), [CONVROT], effort="auto")
    codes, scale = packed.planes
    expected = theirs.convrot_w4a4_linear(x, codes.view(torch.int8), scale.flatten(), bias)
    assert error(linear(x, packed, "int4", bias), expected) < 1e-3


@pytest.mark.parametrize("spec", [SVD, CONVROT], ids=["svdquant", "convrot"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_the_rows_pass_their_trial_on_the_eager_kernels_and_wrong_ones_fail(spec, dtype, monkeypatch):
    if spec is SVD:
        apply = w4a4.svdquant(eager_quantizer(spec.hadamard), eager("svdquant").scaled_mm_svdquant_w4a4)
    else:
        apply = w4a4.convrot(eager("convrot_w4a4").convrot_w4a4_linear)
    trial = trials.for_layer(REFERENCE, layer := Layer.stored_as(spec, "int4", dtype, True))
    x, weight, bias, low_rank = trial.arguments
    assert trial.agrees(whole := apply(*trial.arguments))
    plain = apply(x, weight, None, None).float() + bias + low_rank.left.float() @ low_rank.up.float().t()
    assert trial.agrees(plain)
    offset = weight._replace(planes={**weight.planes, "codes": weight.planes["codes"] ^ 0x88})
    assert not trial.agrees(apply(x, offset, bias, low_rank)) and not trial.agrees(whole * 1.03)
    unrounded = F.linear(weight.transformed(x), REFERENCE.decode(weight.matrix, torch.float32), bias.float())
    assert not trial.agrees(unrounded + low_rank.left.float() @ low_rank.up.float().t())

    monkeypatch.setattr(w4a4, "MOST_ELEMENTS", 149 * 512)
    assert error(w4a4._in_runs(layer, apply)(*trial.arguments).float(), whole.float()) < 2e-3


@needs_triton
@pytest.mark.parametrize(
    ("columns", "hadamard", "dtype"), [(512, 256, torch.bfloat16), (320, 64, torch.float16), (64, 0, torch.float16)]
)
@on_device
def test_the_triton_step_gives_the_references_codes_in_comfy_kitchens_layout(columns, hadamard, dtype):
    from comfyui_quench.kernels.gpu.quantize import int4_quantizer

    x, smooth = uneven(37, columns + 8).to(dtype)[:, :columns], torch.rand(columns) + 0.1
    x[1], x[3, 5], x[4, 6] = 0, torch.nan, torch.inf
    codes, scales = (part.cpu() for part in int4_quantizer(columns, hadamard)(x.to(DEVICE), smooth.to(DEVICE)))
    expected = REFERENCE.quantize_blocks(
        rotate(x * smooth, hadamard), dataclasses.replace(SVD, shape=(1, columns))
    ).planes
    finite = [row for row in range(37) if row not in (3, 4)]
    assert (codes[finite] != expected["codes"][finite]).float().mean() < 1e-3
    assert error(scales.t()[finite].float(), expected["scale"][finite]) < 3e-3
    assert scales.is_contiguous() and scales.dtype == dtype and not scales[0, 3:5].isfinite().any()


@pytest.mark.skipif(not REAL, reason="it needs a GPU")
@pytest.mark.parametrize("spec", [SVD, CONVROT], ids=["svdquant", "convrot"])
def test_every_candidate_on_a_card(spec):
    backend, layer = make_backend(), Layer.stored_as(spec, "int4", torch.bfloat16, True)
    if why := backend.why_no_kernel(layer):
        pytest.skip(why)
    trial = trials.for_layer(backend, layer)
    assert all(trial.agrees(apply(*trial.arguments)) for apply in backend.candidates(layer).values())


@needs_triton
@pytest.mark.parametrize("arch", ["sm_86", pytest.param("sm_89", marks=pytest.mark.slow)])
def test_the_triton_step_builds_once_and_does_not_spill(arch):
    from comfyui_quench.kernels.gpu.quantize import int4_quantizer

    with compiling(arch) as (_, built):
        for count in (4096, 77):
            int4_quantizer(3072, 256)(empty(count, 3072), empty(3072, dtype=torch.float32))
    assert len(built) == 1
    assert_fit(built, arch)


@pytest.mark.parametrize(
    ("arch", "svd", "convrot"),
    [
        *(("sm_80", "int4", "int4"), ("sm_86", "int4", "int4"), ("sm_89", "int4", "int4"), ("sm_75", "int8", "int4")),
        *(("sm_90", "int8", "int8"), ("sm_120", "int8", "int8"), ("gfx1100", "int8", "int8")),
    ],
)
def test_what_each_card_runs_without_triton(arch, svd, convrot, monkeypatch):
    """The card and comfy-kitchen's GPU back end are simulated."""
    backend = GpuBackend(CPU, Card("simulated", arch), probe.Problem("Triton is not installed", "Install it"))
    backend.device, backend._verdicts["int8"] = torch.device("cuda", 0), None
    monkeypatch.setattr(dispatch, "backend_for", lambda device: backend)
    monkeypatch.setattr(pytest.importorskip("comfy_kitchen").registry, "is_available", lambda name: True)
    if kitchen.find("backends.cuda", "scaled_mm_svdquant_w4a4") is None:
        pytest.skip("this comfy-kitchen has no CUDA back end")
    run = functools.partial(dispatch.activations_of, CPU)
    for spec, expected in ((SVD, svd), (CONVROT, convrot)):
        (found, why), (explicit, note) = run("auto", spec), run("int4", spec)
        assert (found, explicit) == (expected, "int4")
        assert why is note is None if expected == "int4" else "int8 activations here" in why and "emulated" in note
    assert run("auto", SVD, torch.float32)[0] == run("auto", dataclasses.replace(SVD, shape=(33, 512)))[0] == "int8"
    assert run("auto", dataclasses.replace(SVD, dtype="int4")) == ("int8", None)


@needs_triton
@pytest.mark.parametrize("spec", [SVD, Spec.of(FORMATS["W4A4_SVD_NVFP4"], (136, 512))], ids=["int4", "nvfp4"])
@on_device
def test_emulation_on_a_card_that_lacks_the_instruction(spec):
    weight = fit(trained_like(*spec.shape), [spec], smooth=torch.rand(512) + 0.5)
    x, low_rank = uneven(40, 512).half(), LowRank(torch.randn(40, 3).half(), torch.randn(136, 3).half())
    expected = REFERENCE.block_matmul(x, weight.segments[0], None, low_rank, torch.float32).out
    given = x.to(DEVICE), weight.to(DEVICE).segments[0], None, LowRank(*(part.to(DEVICE) for part in low_rank))
    ran = Backend.block_matmul(make_backend("sm_90"), *given, x.dtype)
    assert error(ran.out.float().cpu(), expected) < (2e-2 if REAL else 1e-3)
