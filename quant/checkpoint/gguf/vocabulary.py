"""The tokenizer files that ComfyUI expects, rebuilt from the vocabulary in a GGUF header."""

from __future__ import annotations

import base64
import json
import struct

from .file import GgufFile

_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED, _UNUSED, _BYTE = range(1, 7)  # in GGUF as in SentencePiece
_MODEL_TYPES = {"t5": 1, "llama": 2}  # llama.cpp's names for unigram and BPE
_MARKS = {"<s>": 46, "<bos>": 46, "</s>": 47, "<eos>": 47, "<pad>": 48}  # -> the field of TrainerSpec that names it


def sentencepiece_model(file: GgufFile) -> bytes | None:
    """A serialized ModelProto, written directly: ComfyUI does not install protobuf."""
    kind = str(file.fields.get("tokenizer.ggml.model"))
    columns = [file.array(f"tokenizer.ggml.{name}") for name in ("tokens", "scores", "token_type")]
    if kind not in _MODEL_TYPES or not all(columns):
        return None
    tokens, scores, types = columns
    while types[-1] == _UNUSED:  # padding, up to the size of the embedding
        del tokens[-1], scores[-1], types[-1]
    out = bytearray()
    for token, score, sort in zip(tokens, scores, types, strict=True):
        if kind == "llama" and sort in (_CONTROL, _USER_DEFINED) and token not in _MARKS:
            # The converter marks every special token as one that no text can spell, and unescapes added ones.
            token, sort = token.replace(" ", "\u2581"), _UNKNOWN if token == "<unk>" else _USER_DEFINED
        out += _field(1, _field(1, token.encode()) + struct.pack("<BfBB", 2 << 3 | 5, score, 3 << 3, sort))
    trainer = _field(3, _MODEL_TYPES[kind]) + _field(35, _BYTE in types)
    for token, sort in zip(tokens, types, strict=True):
        if sort == _CONTROL and token in _MARKS:
            trainer += _field(_MARKS[token], token.encode())
    normalizer = _field(2, bytes(value & 255 for value in file.array("tokenizer.ggml.precompiled_charsmap")))
    for number, name in ((3, "add_space_prefix"), (4, "remove_extra_whitespaces")):
        normalizer += _field(number, bool(file.fields.get(f"tokenizer.ggml.{name}", kind == "t5")))
    return bytes(out + _field(2, trainer) + _field(3, normalizer))


def tekken_model(file: GgufFile) -> bytes | None:
    """Mistral's tekken.json: the special tokens, and then the others as bytes."""
    tokens, types = file.array("tokenizer.ggml.tokens"), file.array("tokenizer.ggml.token_type")
    if not tokens or not types:
        return None
    # GPT-2's alphabet: a byte that prints stands for itself, and the others take the letters from 256 on.
    hidden = [byte for byte in range(256) if byte == 32 or not chr(byte).isprintable()]
    letters, special = dict(enumerate(hidden, 256)), types.index(_NORMAL)
    words = (base64.b64encode(token.translate(letters).encode("latin-1")).decode() for token in tokens[special:])
    model = {
        "config": {"default_vocab_size": len(tokens), "default_num_special_tokens": special},
        "special_tokens": [{"rank": rank, "token_str": token} for rank, token in enumerate(tokens[:special])],
        "vocab": [{"rank": rank, "token_bytes": word} for rank, word in enumerate(words)],
    }
    return json.dumps(model, separators=(",", ":")).encode()


def _field(number: int, value: int | bytes) -> bytes:
    """In protobuf's wire format."""
    if isinstance(value, int):
        return _varint(number << 3) + _varint(value)
    return _varint(number << 3 | 2) + _varint(len(value)) + value


def _varint(value: int) -> bytes:
    return bytes([value]) if value < 128 else bytes([value & 127 | 128]) + _varint(value >> 7)
