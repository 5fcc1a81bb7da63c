"""GGUF files in Quench Load CLIP, against transformers with the weights that the gguf package decodes."""

import pytest
import torch

from support import error
from support.diffusers_families import randomized
from support.encoders import HOST, PROMPTS, encode, tiny_t5
from support.gguf_files import gguf, vocabulary_fields, write_encoder, write_gguf
from support.shelves import use_folders

# isort: split
import comfy.model_management as management
import comfy.ops
import comfy.text_encoders.llama
import comfy.text_encoders.qwen3vl
from comfy.text_encoders.bpe_tokenizer import from_tekken_json

from comfyui_quench.cli.main import main
from comfyui_quench.errors import QuenchError
from comfyui_quench.nodes import QuenchLoadCLIP
from comfyui_quench.nodes.host.patcher.weights import is_packed
from comfyui_quench.quant.checkpoint import open_checkpoint

transformers = pytest.importorskip("transformers")

SPIECE = (HOST / "comfy" / "text_encoders" / "t5_pile_tokenizer" / "tokenizer.model").read_bytes()
QWEN_7B_KEYS = dict(hidden_size=512, num_attention_heads=4, num_key_value_heads=4)  # the host tells it by their width


@pytest.fixture
def encoders(monkeypatch, tmp_path):
    monkeypatch.setattr(management.args, "fp32_text_enc", True)
    return use_folders(monkeypatch, tmp_path).parent / "text_encoders"


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def load(name, **options):
    return QuenchLoadCLIP.execute(name, **options).result[0]


def decoder(kind, **sizes):
    sizes = dict(vocab_size=512, intermediate_size=32, num_hidden_layers=3, num_attention_heads=2) | sizes
    config = getattr(transformers, f"{kind}{'Text' * (kind == 'Gemma3')}Config")(**{"num_key_value_heads": 1} | sizes)
    return randomized(getattr(transformers, f"{kind}ForCausalLM")(config))


def tekken_fields():
    from transformers.convert_slow_tokenizer import bytes_to_unicode

    words = [bytes([n]) for n in range(256)] + [b" f", b"ox", b" fox", "é".encode(), b"\n\n"]
    tokens = ["<unk>", "<s>", "[INST]"] + ["".join(bytes_to_unicode()[n] for n in word) for word in words]
    fields = {"model": "gpt2", "pre": "tekken", "tokens": tokens, "token_type": [3] * 3 + [1] * len(words)}
    return {f"tokenizer.ggml.{name}": value for name, value in fields.items()}


@pytest.mark.parametrize(("kind", "clip_type"), [("UMT5", "auto"), slow("T5", "chroma")])
def test_t5(kind, clip_type, encoders):
    reference = tiny_t5(kind)
    write_encoder(encoders / "t5.gguf", reference, "t5encoder", fields=vocabulary_fields(SPIECE, "llama"))
    actual, tokens = encode(load("t5.gguf", type=clip_type))
    assert error(actual, reference(tokens).last_hidden_state) < 1e-4
    if kind == "UMT5":
        from sentencepiece import SentencePieceProcessor

        assert tokens[0].tolist() == SentencePieceProcessor(model_proto=SPIECE, add_eos=True).encode(PROMPTS[0])


@pytest.mark.parametrize(
    ("architecture", "kind", "sizes", "clip_type", "name"),
    [
        slow("mistral3", "Llama", dict(hidden_size=3072, head_dim=128), "flux2", "ministral3_3b"),
        ("llama", "Mistral", dict(hidden_size=5120, head_dim=128, num_hidden_layers=1), "flux2", "mistral3_24b"),
        ("qwen2vl", "Qwen2", QWEN_7B_KEYS, "qwen_image", "qwen25_7b"),
        slow("qwen3", "Qwen3", dict(hidden_size=2560, rope_theta=1e6), "lumina2", "qwen3_4b"),
        slow("gemma2", "Gemma2", dict(hidden_size=256, attn_logit_softcapping=None), "lumina2", "gemma2_2b"),
        ("gemma3", "Gemma3", dict(hidden_size=256), "lumina2", "gemma3_4b"),
    ],
)
def test_decoders(architecture, kind, sizes, clip_type, name, encoders):
    reference, tokens = decoder(kind, **sizes), torch.randint(3, 512, (1, 12))
    fields = vocabulary_fields(SPIECE, "llama") if "Gemma" in kind else {} if "Qwen" in kind else tekken_fields()
    if kind == "Mistral":  # the host takes a short one for Flux.2's, which ends before the norm
        reference.model.norm = torch.nn.Identity()
    write_encoder(encoders / "text.gguf", reference, architecture, "Q4_K", fields)
    clip = load("text.gguf", type=clip_type)
    network = getattr(clip.cond_stage_model, name).transformer
    assert error(network(tokens, dtype=torch.float32)[0], reference.model(tokens).last_hidden_state) < 1e-4
    assert is_packed(network.model.embed_tokens.weight) and is_packed(network.model.layers[0].self_attn.q_proj.weight)
    if architecture == "qwen2vl":
        assert main(["convert", str(encoders / "text.gguf"), str(encoders / "text.safetensors")]) == 0
        again = load("text.safetensors", type=clip_type).cond_stage_model.qwen25_7b.transformer
        assert torch.equal(again(tokens, dtype=torch.float32)[0], network(tokens, dtype=torch.float32)[0])
        with pytest.raises(QuenchError, match=r"text\.gguf was loaded without its vision tower.*mmproj"):
            network.preprocess_embed({"type": "image", "data": torch.rand(1, 56, 56, 3)}, "cpu")


def test_an_f16_file_is_not_widened(encoders, monkeypatch):
    monkeypatch.setattr(management.args, "fp32_text_enc", False)
    reference, tokens = decoder("Qwen3", hidden_size=2560, rope_theta=1e6), torch.randint(512, (1, 12))
    write_encoder(encoders / "text.gguf", reference, "qwen3", "F16")
    clip = load("text.gguf", type="lumina2")
    actual = clip.encode_from_tokens({"qwen3_4b": [[(token, 1.0) for token in tokens[0].tolist()]]})
    assert error(actual, reference.model(tokens, output_hidden_states=True).hidden_states[-2]) < 1e-4
    assert clip.patcher.model_size() < (encoders / "text.gguf").stat().st_size


def test_the_tekken_vocabulary(encoders):
    write_gguf(encoders / "text.gguf", {"token_embd.weight": torch.ones(8, 32)}, "F16", "llama", tekken_fields())
    tokenizer = from_tekken_json(open_checkpoint(encoders / "text.gguf").read("tekken_model").numpy().tobytes())
    assert tokenizer("[INST]a fox\n\né\x7f")["input_ids"] == [2, 3 + 97, 3 + 258, 3 + 260, 3 + 259, 3 + 127]


def tower_of(kind, width):
    """A small vision tower of transformers, under the keys that ComfyUI's files have."""
    sizes = dict(hidden_size=32, intermediate_size=64, num_heads=2, depth=12, out_hidden_size=width)
    if kind == "gemma3":
        sizes = dict(hidden_size=32, intermediate_size=64, num_attention_heads=2, num_hidden_layers=2, image_size=32)
        model = transformers.SiglipVisionModel(transformers.SiglipVisionConfig(**sizes, vision_use_head=False))
        state = {"vision_model." + k.removeprefix("vision_model."): w for k, w in model.state_dict().items()}
        state["multi_modal_projector.mm_input_projection_weight"] = torch.empty(32, width)
        state["multi_modal_projector.mm_soft_emb_norm.weight"] = torch.empty(32)
    elif kind == "qwen2vl":
        module = transformers.models.qwen2_5_vl.modeling_qwen2_5_vl
        model = module.Qwen2_5_VisionTransformerPretrainedModel(module.Qwen2_5_VLVisionConfig(**sizes))
        state = {f"visual.{key}": weight for key, weight in model.state_dict().items()}
    else:
        module = transformers.models.qwen3_vl.modeling_qwen3_vl
        model = module.Qwen3VLVisionModel(module.Qwen3VLVisionConfig(**sizes, deepstack_visual_indexes=[2, 5, 11]))
        state = {f"model.visual.{key}": weight for key, weight in model.state_dict().items()}
    return {key: torch.randint(-64, 64, weight.shape) / 64 for key, weight in state.items()}


def write_tower(path, state, projector):
    """As llama.cpp's converter does."""
    table, out = gguf.get_tensor_name_map(gguf.MODEL_ARCH.MMPROJ, 32), {}
    fixed = {"merger.linear_fc1": "mm.0", "merger.linear_fc2": "mm.2", "merger.norm": "v.post_ln"}
    for n, block in enumerate((2, 5, 11)):
        for part in ("norm", "linear_fc1", "linear_fc2"):
            fixed[f"deepstack_merger_list.{n}.{part}"] = f"v.deepstack.{block}.{part.removeprefix('linear_')}"
    for key, weight in state.items():
        key = (
            key.removeprefix("model.")
            .replace("_weight", ".weight")
            .replace("vision_model", "vision_tower.vision_model")
        )
        module, _, leaf = key.rpartition(".")
        if weight.ndim == 5:
            out |= {"v.patch_embd.weight": weight[:, :, 0], "v.patch_embd.weight.1": weight[:, :, 1]}
        elif "qkv" in key and projector == "qwen2.5vl_merger":
            for part, rows in zip("qkv", weight.chunk(3), strict=True):
                out[f"{table.get_name(module.replace('qkv', part))}.{leaf}"] = rows
        else:
            name = fixed.get(module.removeprefix("visual.")) or table.get_name(module)
            out[f"{name}.{leaf}"] = weight + ("soft_emb_norm" in key)
    write_gguf(path, out, "F16", "clip", {"clip.projector_type": projector})


@pytest.mark.parametrize(
    ("architecture", "projector", "host"),
    [
        ("qwen2vl", "qwen2.5vl_merger", comfy.text_encoders.llama.Qwen25_7BVLI),
        ("qwen3vl", "qwen3vl_merger", comfy.text_encoders.qwen3vl.Qwen3VL),
        ("gemma3", "gemma3", comfy.text_encoders.llama.Gemma3_12B),
    ],
)
def test_a_vision_tower_beside_the_encoder(architecture, projector, host, encoders):
    path, state = encoders / "Some-VL-7B-UD-Q4_K_XL.gguf", tower_of(architecture, 64)
    write_gguf(path, {"token_embd.weight": torch.ones(8, 64)}, architecture=architecture)
    write_tower(encoders / "mmproj-Other-VL-7B-F16.gguf", state, projector)
    write_tower(encoders / "mmproj-BF16.gguf", tower_of(architecture, 32), projector)
    assert open_checkpoint(path).files == (path,)
    before = QuenchLoadCLIP.fingerprint_inputs(path.name)
    for name in ("mmproj-model-f16.gguf", "Some-VL-7B.mmproj-Q8_0.gguf"):
        write_tower(encoders / name, state, projector)
        assert (file := open_checkpoint(path)).files == (path, encoders / name)
    assert QuenchLoadCLIP.fingerprint_inputs(path.name) != before
    assert file.entries.keys() - state.keys() == {"model.embed_tokens.weight"}
    assert all(torch.equal(file.read_dense(key).float(), weight) for key, weight in state.items())
    network = host({"num_hidden_layers": 1}, torch.float16, "meta", comfy.ops.manual_cast)
    assert {key.removeprefix("model.") for key in state} <= network.state_dict().keys()


def test_bad_input(encoders):
    write_encoder(encoders / "vl.gguf", decoder("Qwen3", hidden_size=256), "qwen3vl")
    with pytest.raises(QuenchError, match=r"vl\.gguf is a Qwen3-VL.*mmproj"):
        load("vl.gguf", type="krea2")
    write_encoder(encoders / "gemma.gguf", decoder("Gemma2", hidden_size=64), "gemma2")
    with pytest.raises(QuenchError, match=r"gemma\.gguf lacks Gemma's SentencePiece vocabulary"):
        load("gemma.gguf", type="lumina2")
