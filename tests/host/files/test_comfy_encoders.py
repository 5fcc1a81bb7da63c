"""Text encoders in ComfyUI's quantized formats, against the stock loader. The host's configs are made small."""

import functools

import pytest
import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer
from tokenizers.models import WordLevel

from support import error
from support.comfy_files import USUAL, comfy_layer_tensors, comfy_tensors
from support.models import random_weights
from support.shelves import use_folders

# isort: split
import comfy.memory_management
import comfy.model_management
import comfy.ops
import comfy.sd
from comfy.text_encoders import gpt_oss, llama

from comfyui_quench.nodes import QuenchLoadCLIP, QuenchQuantizeCLIP
from comfyui_quench.nodes.host.files.operations import file_operations
from comfyui_quench.nodes.host.patcher.weights import is_packed

TOKENS = [[(token, 1.0) for token in range(3, 120)]]


@pytest.fixture
def load(monkeypatch, tmp_path):
    monkeypatch.setattr(comfy.model_management.args, "fp32_text_enc", True)
    folder = use_folders(monkeypatch, tmp_path).parent / "text_encoders"

    def load_file(tensors, kind):
        save_file({key: value.contiguous().clone() for key, value in tensors.items()}, folder / "a.safetensors")
        return QuenchLoadCLIP.execute("a.safetensors", type=kind).result[0]

    return load_file


def stock(tensors, kind):
    return comfy.sd.load_text_encoder_state_dicts([dict(tensors)], None, comfy.sd.CLIPType[kind.upper()])


@pytest.mark.slow
def test_a_mixed_file_with_a_quantized_table(load, monkeypatch):
    sizes = dict(vocab_size=123, intermediate_size=64, num_hidden_layers=3, num_attention_heads=1)
    small = functools.partial(llama.Qwen3_4BConfig, **sizes, num_key_value_heads=1)
    monkeypatch.setattr(llama, "Qwen3_4BConfig", small)
    floats = random_weights(llama.Qwen3_4B({}, torch.float32, "meta", comfy.ops.manual_cast), torch.float32)
    tensors, meant = comfy_tensors(floats, USUAL)
    table, meant["model.embed_tokens.weight"] = comfy_layer_tensors(floats["model.embed_tokens.weight"], "int8_convrot")
    tensors |= {f"model.embed_tokens.{name}": value for name, value in table.items()}
    source, ours = stock(tensors, "lumina2"), load(tensors | {"mtp.fc.weight": torch.ones(2, 2)}, "lumina2")
    want = stock(meant, "lumina2").encode_from_tokens({"qwen3_4b": TOKENS})
    for clip, count in ((ours, 22), (QuenchQuantizeCLIP.execute(source).result[0], 21)):
        assert error(clip.encode_from_tokens({"qwen3_4b": TOKENS}), want) < 1e-4
        assert sum(map(is_packed, clip.cond_stage_model.parameters())) == count
        assert clip.patcher.model_size() < 1.02 * source.patcher.model_size()


@pytest.mark.parametrize(("name", "width"), [("nvfp4", 40), pytest.param("mxfp8", 48, marks=pytest.mark.slow)])
def test_padded_layers(name, width, load, monkeypatch):
    sizes = dict(vocab_size=123, intermediate_size=width, num_hidden_layers=3, num_attention_heads=1)
    monkeypatch.setattr(
        llama, "Qwen3_4BConfig", functools.partial(llama.Qwen3_4BConfig, **sizes, num_key_value_heads=1)
    )
    floats = random_weights(llama.Qwen3_4B({}, torch.float32, "meta", comfy.ops.manual_cast), torch.float32)
    tensors, meant = dict(floats), dict(floats)
    for key in [key for key in floats if "0.mlp." in key]:
        parts, meant[key] = comfy_layer_tensors(floats[key], name)
        tensors |= {key.removesuffix("weight") + part: value for part, value in parts.items()}
    ours = load(tensors, "lumina2")
    got, want = (clip.encode_from_tokens({"qwen3_4b": TOKENS}) for clip in (ours, stock(meant, "lumina2")))
    assert error(got, want) < 1e-4 and sum(map(is_packed, ours.cond_stage_model.parameters())) == 2


@pytest.mark.parametrize(("name", "lazy"), [("nvfp4", False), ("fp8", True), (None, False)])
def test_banks_of_experts(name, lazy, load, monkeypatch):
    sizes = dict(vocab_size=128, hidden_size=64, intermediate_size=64, num_attention_heads=2, num_key_value_heads=1)
    small = functools.partial(gpt_oss.GptOss20BConfig, **sizes, num_local_experts=4, num_hidden_layers=2)
    monkeypatch.setattr(gpt_oss, "GptOss20BConfig", small)
    monkeypatch.setattr(gpt_oss, "LENS_SELECTED_LAYERS", (0, 1))
    floats = random_weights(gpt_oss.GptOssModel(small(), dtype=torch.float32, ops=file_operations()), torch.float32)
    tensors, meant = comfy_tensors(floats, "int8_convrot", lambda key, _: "self_attn" in key)
    for key in [key for key, value in floats.items() if value.ndim == 3 and name]:
        experts, values = zip(
            *(comfy_layer_tensors(8 * each, name, num_experts=4) for each in floats[key]), strict=True
        )
        meant[key] = torch.stack(values)
        bank = {part: torch.stack([each[part] for each in experts]) for part in experts[0]}
        bank["comfy_quant"] = experts[0]["comfy_quant"]
        tensors |= {key.removesuffix("weight") + part: value for part, value in bank.items()}
    vocabulary = Tokenizer(WordLevel({"a": 0, ",": 1}, "a")).to_str().encode()
    tensors["tokenizer_json"] = meant["tokenizer_json"] = torch.tensor(list(vocabulary), dtype=torch.uint8)
    with monkeypatch.context() as loading:
        loading.setattr(comfy.memory_management, "aimdo_enabled", lazy)  # layers then start without tensors
        ours = load(tensors, "lens")
    want = stock(meant, "lens").encode_from_tokens({"gpt_oss": TOKENS})
    assert error(ours.encode_from_tokens({"gpt_oss": TOKENS}), want) < 1e-4
    assert ours.patcher.model_size() <= stock(tensors, "lens").patcher.model_size()
