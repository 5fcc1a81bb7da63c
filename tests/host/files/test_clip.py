"""Quench Load CLIP and Quench Quantize CLIP, against transformers and sdnq."""

import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from support import error
from support.diffusers_families import make_pipeline, randomized
from support.encoders import PROMPTS, add_vocabulary, encode, t5_small, tiny_qwen, tiny_t5, write_sdnq_encoder
from support.shelves import use_folders

# isort: split
import comfy.memory_management
import comfy.model_management as management
import comfy.sd

from comfyui_quench.errors import QuenchError
from comfyui_quench.kernels.branch import pack_branch
from comfyui_quench.kernels.spec import dump_specs
from comfyui_quench.kernels.trace import recording
from comfyui_quench.nodes import QuenchLoadCLIP, QuenchQuantizeCLIP
from comfyui_quench.nodes.host.patcher.weights import is_packed
from comfyui_quench.quant import embedding
from comfyui_quench.quant.fit import fit
from comfyui_quench.quant.formats import make_spec
from support.offload import CARD, SimulatedPaging, limit_memory

transformers = pytest.importorskip("transformers")


@pytest.fixture
def encoders(monkeypatch, tmp_path):
    monkeypatch.setattr(management.args, "fp32_text_enc", True)  # by default the host rounds the weights to fp16
    return use_folders(monkeypatch, tmp_path).parent / "text_encoders"


@pytest.fixture
def small(encoders):
    shutil.copytree(t5_small(), encoders / "t5-small")
    return load("t5-small", type="stable_audio")


def load(name, **options):
    return QuenchLoadCLIP.execute(name, **options).result[0]


def quantize(clip, **options):
    return QuenchQuantizeCLIP.execute(clip, **options).result[0]


def packed(clip):
    return {name for name, weight in clip.cond_stage_model.named_parameters() if is_packed(weight)}


def test_the_real_t5_small(small, encoders):
    reference = transformers.T5EncoderModel.from_pretrained(encoders / "t5-small")
    size, int8, uint4 = small.patcher.model_size(), quantize(small), quantize(small, weights_dtype="uint4")
    for prompt in PROMPTS:
        floats, tokens = encode(small, prompt)
        expected = reference(tokens).last_hidden_state
        assert error(floats, expected) < 1e-4
        assert 1e-4 < error(encode(int8, prompt)[0], expected) < 0.03
        assert error(encode(uint4, prompt)[0], expected) < 0.3
    assert not packed(small) and small.patcher.model_size() == size
    assert uint4.patcher.model_size() < int8.patcher.model_size() < 0.26 * size
    assert packed(int8) - packed(quantize(small, quant_embedding=False)) == {"t5base.transformer.shared.weight"}
    assert torch.equal(encode(load("t5-small", type="stable_audio", weights_dtype="uint4"))[0], encode(uint4)[0])

    with recording(trace := {}):
        encode(quantize(small, matmul="int8"), PROMPTS[1])
    assert trace and all("int8" in kernel for kernel, _ in trace.values())


@pytest.mark.slow
def test_the_real_t5_small_from_sdnq(encoders):
    model = transformers.T5EncoderModel.from_pretrained(t5_small())
    reference = write_sdnq_encoder(encoders / "sdnq", model, weights_dtype="int5", use_svd=True, svd_rank=8)
    clip = load("sdnq", type="stable_audio")
    actual, tokens = encode(clip)
    assert error(actual, reference(tokens).last_hidden_state) < 1e-4
    assert "t5base.transformer.shared.weight" in packed(clip)


@pytest.mark.parametrize("weights_dtype", ["int8", "uint4"])
def test_loras_before_and_after_and_offloaded(weights_dtype, small, monkeypatch):
    stem, lora = "text_encoders.t5base.transformer.", {}
    for name, rows, size in (("shared", 32128, 4), ("encoder.block.1.layer.0.SelfAttention.v", 512, 0.5)):
        lora[f"{stem}{name}.lora_down.weight"] = torch.randn(4, 512) / 2
        lora[f"{stem}{name}.lora_up.weight"] = torch.randn(rows, 4) * size

    def patched(clip):
        return comfy.sd.load_lora_for_models(None, clip, lora, 0, 1.0)[1]

    options = dict(weights_dtype=weights_dtype, overrides=f"shared: {weights_dtype}")
    clip, decoded = quantize(small, **options), load("t5-small", type="stable_audio")
    for name in packed(clip):
        decoded.cond_stage_model.get_parameter(name).copy_(clip.cond_stage_model.get_parameter(name).dequantize())
    plain, before, expected = encode(small)[0], encode(clip)[0], encode(patched(decoded))[0]
    effect = error(before, expected)
    assert effect > 0.2
    bound = 0.15 * effect if weights_dtype == "int8" else 1e-4  # resident 8-bit layers merge, and so round again
    for result in (patched(clip), quantize(patched(small), **options)):
        assert error(encode(result)[0], expected) < bound
    management.unload_all_models()
    limit_memory(monkeypatch, 0)
    assert error(encode(patched(clip))[0], expected) < 1e-4
    assert torch.equal(encode(clip)[0], before) and torch.equal(encode(small)[0], plain)


def test_dynamic_vram(small, encoders, monkeypatch):
    """comfy-aimdo's native library and the card are simulated."""
    expected, paging = encode(quantize(small))[0], SimulatedPaging(monkeypatch)
    monkeypatch.setattr(comfy.memory_management, "aimdo_enabled", True)
    monkeypatch.setattr(management, "text_encoder_device", lambda: CARD)
    sizes = {"t5base_model_config": dict(d_model=512, d_ff=2048, num_heads=8, num_layers=6)}
    tensors = [load_file(encoders / "t5-small" / "model.safetensors")]
    stock = comfy.sd.load_text_encoder_state_dicts(tensors, None, comfy.sd.CLIPType.STABLE_AUDIO, sizes)
    for clip in (quantize(stock), load("t5-small", type="stable_audio", weights_dtype="int8")):
        paging.faults = 0
        assert clip.is_dynamic() and torch.equal(encode(clip)[0], expected) and paging.faults and not paging.pinned
    management.unload_all_models()


def test_umt5_from_a_wan_pipeline(encoders):
    pipeline = make_pipeline(encoders.parent / "diffusion_models" / "Wan", "WanPipeline")
    reference = tiny_t5("UMT5")
    reference.save_pretrained(pipeline / "text_encoder", max_shard_size="10MB")
    with pytest.raises(QuenchError, match=r"needs its tokenizer.*spiece\.model"):
        load("Wan")
    add_vocabulary(pipeline / "tokenizer")
    actual, tokens = encode(load("Wan"))
    assert error(actual, reference(tokens).last_hidden_state) < 1e-4

    shutil.rmtree(pipeline / "text_encoder")
    reference = write_sdnq_encoder(
        pipeline / "text_encoder", reference, weights_dtype="int8", minimum_allowed_channel_size=1
    )
    clip = load("Wan/text_encoder")
    assert error(encode(clip)[0], reference(tokens).last_hidden_state) < 1e-4
    assert "umt5xxl.transformer.shared.weight" in packed(clip)


@pytest.mark.parametrize(
    ("kind", "clip_type", "name", "layer"),
    [("qwen3", "lumina2", "qwen3_4b", -2), ("qwen2", "omnigen2", "qwen25_3b", -1)],
)
def test_qwen(kind, clip_type, name, layer, encoders, monkeypatch):
    reference = write_sdnq_encoder(encoders / "qwen", tiny_qwen(kind), weights_dtype="uint4", use_hadamard=True)
    with monkeypatch.context() as loading:
        loading.setattr(comfy.memory_management, "aimdo_enabled", kind == "qwen3")  # layers then start without tensors
        clip = load("qwen", type=clip_type)
    tokens = torch.randint(500, (1, 12))
    actual = clip.encode_from_tokens({name: [[(token, 1.0) for token in tokens[0].tolist()]]})
    states = reference.base_model(tokens, output_hidden_states=True).hidden_states
    assert error(actual, states[layer]) < 1e-4
    assert f"{name}.transformer.model.embed_tokens.weight" in packed(clip)
    if kind == "qwen3":  # text generation multiplies by the table
        logits = clip.cond_stage_model.qwen3_4b.transformer.logits(actual)
        assert error(logits, actual[:, -1:] @ reference.embed_tokens.weight.T) < 1e-4
    with pytest.raises(IndexError, match="outside the vocabulary of 500"):
        clip.encode_from_tokens({name: [[(500, 1.0)]]})


@pytest.mark.slow
def test_both_encoders_of_a_flux_pipeline(encoders):
    pipeline = make_pipeline(encoders / "flux", "FluxPipeline")
    sizes = dict(hidden_size=768, intermediate_size=3072, num_attention_heads=12, eos_token_id=2)
    pooler = randomized(transformers.CLIPTextModel(transformers.CLIPTextConfig(**sizes)))
    pooler = write_sdnq_encoder(pipeline / "text_encoder", pooler, weights_dtype="int8")
    (t5 := tiny_t5()).save_pretrained(pipeline / "text_encoder_2")
    for clip in (load("flux"), load("flux/text_encoder_2", clip_name2="flux/text_encoder", type="flux")):
        tokens = clip.tokenize(PROMPTS[0])
        ids = {name: torch.tensor([[token for token, _ in pairs[0]]]) for name, pairs in tokens.items()}
        states, pooled = clip.encode_from_tokens(tokens, return_pooled=True)
        assert error(states, t5(ids["t5xxl"]).last_hidden_state) < 1e-4
        assert error(pooled, pooler(ids["l"]).pooler_output) < 1e-4


def test_bad_input(encoders):
    tiny_qwen("qwen2").save_pretrained(encoders / "qwen")
    with pytest.raises(QuenchError, match=r"does not say which model it serves\. Set type"):
        load("qwen")
    path = encoders / "qwen" / "model.safetensors"
    tensors = {key: value.clone() for key, value in load_file(path).items()}
    tensors["model.other.weight"] = tensors.pop("model.layers.1.mlp.up_proj.weight")
    save_file(tensors, path)
    with pytest.raises(QuenchError, match=r"lacks tensor \S+up_proj\.weight, and has the leftover tensor model\.other"):
        load("qwen", type="omnigen2")
    save_file({"a.weight": torch.ones(2, 2)}, encoders / "odd.safetensors")
    with pytest.raises(QuenchError, match=r"odd\.safetensors is not a text encoder"):
        load("odd.safetensors", type="wan")
    assert "is not a name inside" in QuenchLoadCLIP.validate_inputs("qwen", "../vae")


def test_a_look_up_decodes_only_its_rows(monkeypatch):
    specs = [make_spec((60, 64), "linear", "uint3", 32, 4, True), make_spec((40, 64), "linear", "float8_e4m3fn")]
    table, ids = fit(torch.randn(100, 64), specs), torch.tensor([[99, 0, 59], [60, 0, 7]])
    up, down = torch.randn(100, 2), torch.randn(2, 64)
    branch, dense, rows = pack_branch([(up, down)], torch.float32, ids.device), embedding.dense, []
    monkeypatch.setattr(embedding, "dense", lambda *args: rows.append(args[1][0].spec.shape[0]) or dense(*args))
    found = embedding.look_up(ids, dump_specs(table.specs), table.planes, branch, None)
    assert error(found, (table.decode() + up @ down)[ids]) < 1e-6 and rows == [4, 2]
