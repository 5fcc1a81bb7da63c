"""GGUF files, written by the gguf package, and the values that it decodes from them."""

import re

import gguf
import numpy as np
import torch

Type = gguf.GGMLQuantizationType

LEGACY = ("Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1")
# The package only decodes these. Where a block has its fp16 factors, and values for them that give weights of about 1.
K_TYPES = {
    "Q2_K": {80: 0.08, 82: 0.12},
    "Q3_K": {108: 0.023},
    "Q4_K": {0: 3e-3, 2: 0.0225},
    "Q5_K": {0: 1.5e-3, 2: 0.0232},
    "Q6_K": {208: 7e-4},
}
TYPES = (*LEGACY, *K_TYPES)


def encoded(weight, kind, rng):
    """The array to store. A K type gets random blocks of the weight's size, so that every bit of them counts."""
    values = weight.float().numpy()
    if kind not in K_TYPES:
        return gguf.quants.quantize(values, Type[kind])
    blocks = rng.integers(0, 256, (values.size // 256, gguf.GGML_QUANT_SIZES[Type[kind]][1]), np.uint8)
    size = values.std() * rng.uniform(0.5, 1.5, (len(blocks), 1)) * rng.choice([-1, 1], (len(blocks), 1))
    for at, factor in K_TYPES[kind].items():
        blocks[:, at : at + 2] = (size * factor).astype(np.float16).view(np.uint8)
    return blocks.reshape(*values.shape[:-1], -1)


def write_gguf(path, weights, kinds="Q8_0", architecture="flux", fields=None, change=None, **options):
    """Returns the decoded weights. `kinds` is the type of all matrices, or a function of name and weight.

    As in ComfyUI-GGUF's converter, a weight whose rows are not whole blocks is cut into rows of 256.
    `change(name, array)` may damage what is stored.
    """
    writer, rng, decoded = gguf.GGUFWriter(path, architecture or "none", **options), np.random.default_rng(0), {}
    if architecture is None:
        del writer.kv_data[0]["general.architecture"]
    for name, value in (fields or {}).items():
        kind = gguf.GGUFValueType.ARRAY if isinstance(value, bytes) else gguf.GGUFValueType.get_type(value)
        writer.add_key_value(name, value, kind)
    for name, weight in weights.items():
        matrix = weight.ndim > 1 and weight.numel() % 256 == 0 and name.endswith(".weight")
        kind = kinds(name, weight) if callable(kinds) else kinds if matrix else "F32"
        stored = weight
        if weight.ndim and weight.shape[-1] % gguf.GGML_QUANT_SIZES[Type[kind]][0]:
            stored = weight.reshape(-1, 256)
            writer.add_array(f"comfy.gguf.orig_shape.{name}", list(weight.shape))
        data = encoded(stored, kind, rng)
        decoded[name] = torch.from_numpy(gguf.quants.dequantize(data, Type[kind]).copy()).view(weight.shape)
        writer.add_tensor(name, change(name, data) if change else data, raw_dtype=Type[kind])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return decoded


def mixed(name, weight):
    """Every type in turn, in the blocks of a model."""
    if weight.ndim != 2 or "blocks." not in name or weight.numel() % 256 or not name.endswith(".weight"):
        return "F32"
    return TYPES[sum(name.encode()) % len(TYPES)]


def write_encoder(path, model, architecture, kinds="Q8_0", fields=None):
    """As llama.cpp converts a model of transformers, with the package's own table of names. The model is given the
    decoded weights.
    """
    config, state = model.config, model.state_dict()
    known = {name: arch for arch, name in gguf.MODEL_ARCH_NAMES.items()}[architecture]
    table, names, weights, undo = gguf.get_tensor_name_map(known, 64), {}, {}, {}
    for key, weight in state.items():
        if key == "encoder.embed_tokens.weight" or (key == "lm_head.weight" and config.tie_word_embeddings):
            continue
        names[key] = name = table.get_name(key, (".weight", ".bias"))
        if architecture in ("llama", "mistral3") and (match := re.search(r"\.([qk])_proj\.", key)):
            heads = config.num_attention_heads if match[1] == "q" else config.num_key_value_heads
            order = torch.arange(len(weight)).view(heads, 2, -1).transpose(1, 2).flatten()
            weight, undo[key] = weight[order], lambda value, order=order: value[order.argsort()]
        if architecture.startswith("gemma") and key.endswith("norm.weight"):
            weight, undo[key] = weight + 1, lambda value: value - 1
        weights[name] = weight
    sizes = {
        "embedding_length": "hidden_size",
        "feed_forward_length": "d_ff" if architecture.startswith("t5") else "intermediate_size",
        "block_count": "num_hidden_layers",
        "attention.head_count": "num_attention_heads",
        "attention.head_count_kv": "num_key_value_heads",
        "attention.key_length": "d_kv",
        "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    }
    header = {f"{architecture}.{k}": getattr(config, name) for k, name in sizes.items() if hasattr(config, name)}
    if theta := (getattr(config, "rope_parameters", None) or {}).get("rope_theta"):
        header[f"{architecture}.rope.freq_base"] = float(theta)
    decoded = write_gguf(path, weights, kinds, architecture, header | (fields or {}))
    for key, name in names.items():
        state[key].copy_(undo.get(key, lambda value: value)(decoded[name]))


def vocabulary_fields(proto, kind):
    """What llama.cpp keeps of a SentencePiece model."""
    from sentencepiece import sentencepiece_model_pb2

    model = sentencepiece_model_pb2.ModelProto.FromString(proto)
    pieces = [(piece.piece, piece.score, piece.type) for piece in model.pieces]
    if kind == "llama":  # from the added tokens of transformers
        pieces = [
            (text.replace("\u2581", " "), -1000.0, 3 if text.startswith("<") else 4) if sort in (2, 4) else piece
            for piece in pieces
            for text, _, sort in [piece]
        ]
    pieces += [(f"[PAD{n}]", -1000.0, 5) for n in range(3)]
    fields = dict(zip(("tokens", "scores", "token_type"), map(list, zip(*pieces, strict=True)), strict=True))
    normalizer = model.normalizer_spec
    fields |= {"model": kind, "add_space_prefix": normalizer.add_dummy_prefix}
    if kind == "t5":
        fields["remove_extra_whitespaces"] = normalizer.remove_extra_whitespaces
        fields |= {"precompiled_charsmap": normalizer.precompiled_charsmap} if normalizer.precompiled_charsmap else {}
    return {f"tokenizer.ggml.{name}": value for name, value in fields.items()}
