"""Quench Load VAE against diffusers, and quantizing and compiling a VAE."""

import pytest
import torch
from safetensors.torch import load_file, save_file

from support import error
from support.diffusers_families import make_pipeline, randomized, write_float, write_sdnq
from support.shelves import use_folders

# isort: split
import comfy.model_management as management
import comfy.sd

from comfyui_quench.errors import QuenchError
from comfyui_quench.kernels.trace import recording
from comfyui_quench.nodes import QuenchCompileVAE, QuenchLoadVAE, QuenchQuantizeVAE
from comfyui_quench.nodes.host.patcher.weights import is_packed
from support.graphs import BACKEND, calls, graphs, start_counting
from support.offload import CARD, SimulatedPaging, limit_memory

diffusers = pytest.importorskip("diffusers")

# Only Wan 2.1's has no fixed width in the host.
VAES = {
    "wan": lambda: diffusers.AutoencoderKLWan(base_dim=8),
    "qwen": lambda: diffusers.AutoencoderKLQwenImage(base_dim=8),
    "sd": lambda: diffusers.AutoencoderKL(
        down_block_types=["DownEncoderBlock2D"] * 4,
        up_block_types=["UpDecoderBlock2D"] * 4,
        block_out_channels=(128, 256, 512, 512),
        layers_per_block=2,
    ),
}


@pytest.fixture
def vaes(monkeypatch, tmp_path):
    return use_folders(monkeypatch, tmp_path).parent / "vae"


@pytest.fixture
def wan(vaes):
    write_float(vaes / "wan", randomized(VAES["wan"]()))
    return load("wan")


def load(name, **options):
    return QuenchLoadVAE.execute(name, **options).result[0]


def quantize(vae, **options):
    return QuenchQuantizeVAE.execute(vae, **options).result[0]


def compiled(vae, **options):
    return QuenchCompileVAE.execute(vae, **{"backend": BACKEND} | options).result[0]


def latent(vae, frames=2):
    shape = (1, vae.latent_channels, *[frames] * (vae.latent_dim - 2), 4, 4)
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


def decode(vae, frames=2):
    return vae.decode(latent(vae, frames)) - 0.5


def check_against(vae, reference, frames=2):
    picture = reference.decode(latent(vae, frames)).sample.clamp(-1, 1)
    assert error(decode(vae, frames), picture.movedim(1, -1) / 2) < 1e-4
    pixels = (picture.movedim(1, -1) / 2 + 0.5).flatten(0, -4)
    assert error(vae.encode(pixels), reference.encode(picture).latent_dist.mode()) < 1e-4


@pytest.mark.parametrize("kind", ["wan", "qwen", pytest.param("sd", marks=pytest.mark.slow)])
def test_float_and_sdnq_folders(kind, vaes):
    pipeline = make_pipeline(vaes.parent / "diffusion_models" / "pipeline", "Any")
    reference, frames = write_float(pipeline / "vae", randomized(VAES[kind]())), 1 + (kind == "wan")
    check_against(load("pipeline"), reference, frames)
    reference = write_sdnq(vaes / "sdnq", reference, weights_dtype="int6", quant_conv=True)
    vae = load("sdnq", matmul="off")
    check_against(vae, reference, frames)
    assert any(map(is_packed, vae.first_stage_model.parameters())) and vae.model_size() == vae.patcher.model_size()


@pytest.mark.slow
def test_wan_2_2(vaes):
    sizes = dict(base_dim=160, decoder_base_dim=256, z_dim=48, in_channels=12, out_channels=12, patch_size=2)
    reference = write_float(vaes / "wan", randomized(diffusers.AutoencoderKLWan(is_residual=True, **sizes)))
    try:
        check_against(load("wan"), reference)
    finally:
        (vaes / "wan" / "diffusion_pytorch_model.safetensors").unlink()  # 2.8 GB


def test_a_file_with_the_hosts_keys(wan, vaes):
    save_file(wan.get_sd(), vaes / "native.safetensors")
    stock = comfy.sd.VAE(load_file(vaes / "native.safetensors"))
    assert torch.equal(decode(load("native.safetensors")), decode(stock))
    assert torch.equal(decode(load("native.safetensors", weights_dtype="int8")), decode(quantize(stock)))


def test_quantizing(wan, monkeypatch):
    expected, size, small = decode(wan), wan.model_size(), quantize(wan)
    result = decode(small)
    assert 1e-4 < error(result, expected) < 0.05 and small.model_size() < 0.6 * size
    assert error(decode(small, 1), decode(wan, 1)) < 0.05  # one frame takes another path through the convolutions
    with recording(trace := {}):
        assert error(decode(quantize(wan, matmul="int8")), expected) < 0.1
    assert any("int8" in kernel for kernel, _ in trace.values())
    assert torch.equal(result, decode(quantize(wan, matmul="off"))), "auto keeps a VAE's convolutions in float"
    assert torch.equal(decode(wan), expected) and wan.model_size() == size
    management.unload_all_models()
    limit_memory(monkeypatch, 0)
    assert torch.equal(decode(small), result)


def test_dynamic_vram(wan, monkeypatch):
    """comfy-aimdo's native library and the card are simulated."""
    expected, paging = decode(quantize(wan), 1), SimulatedPaging(monkeypatch)
    monkeypatch.setattr(management, "vae_device", lambda: CARD)
    monkeypatch.setattr(management, "vae_dtype", lambda *_: torch.float32)
    vae = compiled(load("wan", weights_dtype="int8"), keys="decoder.middle.0", fullgraph=True)
    start_counting()
    assert vae.is_dynamic() and error(decode(vae, 1), expected) < 1e-5
    assert len(graphs) == 1 and paging.faults and not paging.pinned
    management.unload_all_models()


def test_compiling_one_block(wan):
    small = quantize(wan)
    start_counting()
    assert error(decode(compiled(small, keys="decoder.upsamples.4", fullgraph=True), 1), decode(small, 1)) < 1e-5
    assert len(graphs) == 1 and calls(graphs[0], "quench")


@pytest.mark.slow
def test_compiling_before_or_after_quantizing(wan):
    floats, expected = decode(wan, 1), decode(quantize(wan), 1)
    start_counting()
    assert error(decode(compiled(wan, fullgraph=True), 1), floats) < 1e-5
    assert graphs and not any(calls(graph, "quench") for graph in graphs)
    start_counting()
    assert torch.equal(decode(wan, 1), floats) and not graphs
    assert error(decode(compiled(quantize(wan), fullgraph=True), 1), expected) < 1e-5
    count = len(graphs)
    assert 0 < count < 8 and any(calls(graph, "quench") for graph in graphs)  # for 14 blocks
    start_counting()
    assert error(decode(quantize(compiled(wan, fullgraph=True)), 1), expected) < 1e-5 and len(graphs) == count


@pytest.mark.slow
def test_compiling_a_video_decoder_and_with_inductor(wan):
    torch._dynamo.reset()
    assert error(decode(compiled(quantize(wan)), 3), decode(quantize(wan), 3)) < 1e-5
    assert error(decode(compiled(wan, backend="inductor", keys="decoder.middle.0"), 1), decode(wan, 1)) < 1e-4


def test_bad_input(wan, vaes):
    with pytest.raises(QuenchError, match="keys: 'absent' names no module"):
        compiled(wan, keys="absent")
    tensors = wan.get_sd()
    tensors["decoder.other.weight"] = tensors.pop("decoder.conv1.weight")
    save_file(tensors, vaes / "broken.safetensors")
    with pytest.raises(QuenchError, match=r"lacks tensor decoder\.conv1\.weight, and has the leftover tensor decoder"):
        load("broken.safetensors")
    save_file({"a.weight": torch.ones(2, 2)}, vaes / "odd.safetensors")
    with pytest.raises(QuenchError, match=r"odd\.safetensors is not a VAE"):
        load("odd.safetensors")
