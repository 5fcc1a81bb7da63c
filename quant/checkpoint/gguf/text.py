"""Text encoders that llama.cpp converted, under the names and with the config that transformers gives them."""

from __future__ import annotations

import re
import struct
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch

from ....errors import QuenchError
from ...storage.tensorfile import AGAIN
from ..entry import Entry, Item
from .file import GgufFile
from .items import unpermuted, unshifted
from .vocabulary import sentencepiece_model, tekken_model

Names = dict[str, str]  # of modules; {} stands for the number of a block


def in_blocks(theirs: str, ours: str, names: Names) -> Names:
    return {f"{theirs}.{{}}.{key}": f"{ours}.{{}}.{name}" for key, name in names.items()}


_T5 = {"token_embd": "shared", "enc.output_norm": "encoder.final_layer_norm", "output": "lm_head"} | in_blocks(
    "enc.blk",
    "encoder.block",
    {
        **{f"attn_{part}": f"layer.0.SelfAttention.{part}" for part in "qkvo"},
        "attn_rel_b": "layer.0.SelfAttention.relative_attention_bias",
        "attn_norm": "layer.0.layer_norm",
        "ffn_norm": "layer.1.layer_norm",
        "ffn_gate": "layer.1.DenseReluDense.wi_0",
        "ffn_up": "layer.1.DenseReluDense.wi_1",
        "ffn_down": "layer.1.DenseReluDense.wo",
    },
)
_UNGATED = in_blocks("enc.blk", "encoder.block", {"ffn_up": "layer.1.DenseReluDense.wi"})
_LLAMA = {"token_embd": "model.embed_tokens", "output_norm": "model.norm", "output": "lm_head"} | in_blocks(
    "blk",
    "model.layers",
    {
        **{f"attn_{part}": f"self_attn.{part}_proj" for part in "qkv"},
        **{f"attn_{part}_norm": f"self_attn.{part}_norm" for part in "qk"},
        **{f"ffn_{part}": f"mlp.{part}_proj" for part in ("gate", "up", "down")},
        "attn_output": "self_attn.o_proj",
        "attn_norm": "input_layernorm",
        "ffn_norm": "post_attention_layernorm",
    },
)
_GEMMA = _LLAMA | in_blocks(
    "blk",
    "model.layers",
    {
        "post_attention_norm": "post_attention_layernorm",
        "ffn_norm": "pre_feedforward_layernorm",
        "post_ffw_norm": "post_feedforward_layernorm",
    },
)

# An entry of config.json -> the field, after the architecture's name.
_T5_SIZES = {
    "d_model": "embedding_length", "d_ff": "feed_forward_length", "num_layers": "block_count",
    "num_heads": "attention.head_count", "d_kv": "attention.key_length",
}  # fmt: skip
_LLAMA_SIZES = {
    "intermediate_size": "feed_forward_length", "num_hidden_layers": "block_count",
    "num_attention_heads": "attention.head_count", "num_key_value_heads": "attention.head_count_kv",
    "rms_norm_eps": "attention.layer_norm_rms_epsilon", "rope_theta": "rope.freq_base",
}  # fmt: skip


class _Architecture(NamedTuple):
    model_type: str
    names: Names = _LLAMA
    permuted: bool = False  # the rows of q and k


_ARCHITECTURES = {
    "t5": _Architecture("t5", _T5),
    "t5encoder": _Architecture("t5", _T5),
    "llama": _Architecture("llama", permuted=True),
    "mistral3": _Architecture("mistral", permuted=True),
    "qwen2": _Architecture("qwen2"),
    "qwen2vl": _Architecture("qwen2_5_vl"),
    "qwen3": _Architecture("qwen3"),
    "qwen3vl": _Architecture("qwen3_vl"),
    "gemma2": _Architecture("gemma2", _GEMMA),
    "gemma3": _Architecture("gemma3_text", _GEMMA),
}
_UNUSED = re.compile(r"dec\.|rope_freqs\.")  # T5's decoder, and a table that the host computes


def has_llama_names(file: GgufFile) -> bool:
    """Other converters keep the names of the model's safetensors file."""
    return any(name.startswith(("token_embd.", "blk.", "enc.blk.")) for name in file.tensors)


def renamed(key: str, names: Names) -> str:
    module, _, leaf = key.rpartition(".")
    number = re.search(r"(?<=\.)\d+(?=\.)", module)
    name = names.get(module.replace(number[0], "{}", 1) if number else module)
    return key if name is None else f"{name.format(number and number[0])}.{leaf}"


def text_encoder(file: GgufFile, items: dict[str, Item]) -> tuple[dict[str, Item], dict[str, Any]]:
    if (known := _ARCHITECTURES.get(file.architecture)) is None:
        raise QuenchError(
            f"{file.path} has the architecture {file.architecture!r:.80}, and of llama.cpp's, Quench reads only "
            f"{', '.join(_ARCHITECTURES)}. Use the model's safetensors file."
        )
    table = items.get("token_embd.weight")
    if table is None or len(table.entry.shape) != 2:
        raise QuenchError(f"{file.path} lacks the matrix token_embd.weight. {AGAIN}")
    names, config = known.names, {"model_type": known.model_type, "vocab_size": table.entry.shape[0]}
    if names is _T5:
        gated = "enc.blk.0.ffn_gate.weight" in items
        names = names if gated else names | _UNGATED
        config |= _sizes(file, _T5_SIZES) | {"feed_forward_proj": "gated-gelu" if gated else "relu"}
        if "enc.blk.1.attn_rel_b.weight" in items:  # T5 has it in the first block alone
            config["model_type"] = "umt5"
    else:
        config |= _sizes(file, _LLAMA_SIZES) | {"hidden_size": table.entry.shape[1]}
    out = {}
    for key, item in items.items():
        if known.permuted and (match := re.fullmatch(r"blk\.\d+\.attn_([qk])\.\w+", key)):
            item = unpermuted(item, _heads(file, config, match[1], key))
        elif names is _GEMMA and key.endswith("norm.weight"):
            item = unshifted(item)
        if not _UNUSED.match(key):
            out[renamed(key, names)] = item
    if config["model_type"] == "umt5" or names is _GEMMA:
        out = _as_tensor("spiece_model", sentencepiece_model, file) | out
    elif file.fields.get("tokenizer.ggml.pre") == "tekken":
        out = _as_tensor("tekken_model", tekken_model, file) | out
    return out, config


def _sizes(file: GgufFile, fields: dict[str, str]) -> dict[str, float]:
    found = {name: file.fields.get(f"{file.architecture}.{field}") for name, field in fields.items()}
    floats = {name: float(f"{value:.7g}") for name, value in found.items() if type(value) is float}  # they were fp32
    return {name: value for name, value in found.items() if type(value) is int} | floats


def _heads(file: GgufFile, config: Mapping[str, object], part: str, key: str) -> int:
    heads, shape = config.get("num_attention_heads", 0), file.tensors[key].shape
    heads = config.get("num_key_value_heads", heads) if part == "k" else heads
    if type(heads) is not int or heads <= 0 or not shape or not shape[0] or shape[0] % (2 * heads):
        raise QuenchError(
            f"{file.path}: the rows of {key} cannot be put in order, as the file's attention.head_count is missing or "
            "does not fit them. Use a file from llama.cpp's converter."
        )
    return heads


def _as_tensor(name: str, build: Callable[[GgufFile], bytes | None], file: GgufFile) -> dict[str, Item]:
    """ComfyUI has no vocabulary of its own for these models, and expects a tokenizer's file among the tensors."""
    try:
        data = build(file)
    except (ValueError, TypeError, LookupError, AttributeError, OverflowError, struct.error) as error:
        raise QuenchError(f"{file.path} has a damaged vocabulary ({error!r:.100}). {AGAIN}") from None
    if data is None:
        return {}
    entry = Entry((len(data),), torch.uint8, stored_bytes=len(data))
    return {name: Item(entry, lambda: torch.frombuffer(bytearray(data), dtype=torch.uint8))}
