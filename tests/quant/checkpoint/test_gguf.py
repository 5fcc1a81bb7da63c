"""GGUF files through open_checkpoint, against the gguf package."""

import io
import json
import random
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from comfyui_quench.cli.main import main
from comfyui_quench.errors import QuenchError
from comfyui_quench.quant.checkpoint import open_checkpoint
from comfyui_quench.quant.checkpoint.gguf import blocks as gguf_blocks
from support import error
from support.gguf_files import K_TYPES, LEGACY, TYPES, Type, gguf, vocabulary_fields, write_gguf

TEXTS = (
    "A red  fox,\n\n at   dawn ",
    "\uff46\uff55 ½ café 狐 🦊",
    "<start_of_turn>user\nhello<end_of_turn>",
    "<pad></s>",
    "",
)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.gguf"


def check(path, expected):
    file = open_checkpoint(path)
    assert file.entries.keys() == expected.keys()
    for key, entry in file.entries.items():
        assert entry.shape == expected[key].shape and torch.equal(file.read_dense(key).float(), expected[key]), key
    return file


def refused(path, pattern):
    with pytest.raises(QuenchError, match=pattern):
        file = open_checkpoint(path)
        for key in file.entries:
            file.read(key)


@pytest.mark.parametrize("kind", [*TYPES, "F32", "F16", "BF16"])
def test_a_type_keeps_its_values_and_its_size(kind, path, monkeypatch):
    monkeypatch.setattr(gguf_blocks, "_CHUNK", 16 * 768)
    shapes = {"a.weight": (37, 768), "row.weight": (1, 256), "pointwise.weight": (8, 256, 1, 1)}
    file = check(path, write_gguf(path, {key: torch.randn(shape) for key, shape in shapes.items()}, kind))
    assert file.format == ("gguf" if kind in TYPES else "float") and not file.warnings
    for key, entry in file.entries.items():
        assert entry.packed == (kind in TYPES) and file.read(key).nbytes == entry.nbytes == entry.stored_bytes


@pytest.mark.parametrize("kind", TYPES)
def test_shapes_that_blocks_do_not_follow(kind, path, monkeypatch):
    monkeypatch.setattr(gguf_blocks, "_CHUNK", 16 * 320)
    shapes = {"narrow.weight": (36, 320), "odd.weight": (32, 24), "conv.weight": (32, 32, 3, 3), "norm.weight": (512,)}
    shapes |= {"video.weight": (16, 16, 1, 2, 2), "pos_embed": (1, 4, 256), "table": (4, 256)}
    file = check(path, write_gguf(path, {key: torch.randn(shape) for key, shape in shapes.items()}, lambda *_: kind))
    assert [key for key, entry in file.entries.items() if entry.packed] == ["narrow.weight"]
    assert "5 GGUF tensors, such as odd.weight, are decoded" in file.warnings[0]
    assert ("larger fp32 scales" in file.warnings[-1]) == (kind in K_TYPES)


def test_shapes_that_ggml_loses(path):
    weights = {"x_pad_token": torch.randn(1, 8), "blocks.0.modulation": torch.randn(1, 6, 8)}
    weights |= {"patch_embedding.weight": torch.randn(8, 16, 1, 2, 2), "patch_embedding.bias": torch.randn(8)}
    weights |= {"up.weight": torch.randn(16, 8, 2, 2), "up.bias": torch.randn(8)}
    weights |= {"label_emb.0.0.weight": torch.randn(4, 4), "middle_block.1.proj_in.weight": torch.randn(8, 8)}
    shapes = {"x_pad_token": (8,), "blocks.0.modulation": (6, 8), "patch_embedding.weight": (128, 1, 2, 2)}
    shapes["middle_block.1.proj_in.weight"] = (8, 8, 1, 1)
    write_gguf(path, {key: w.view(shapes.get(key, w.shape)) for key, w in weights.items()}, "F32", None)
    check(path, weights)


def test_a_split_file(path):
    expected = write_gguf(path, {f"{n}.weight": torch.randn(4, 256) for n in range(5)}, "Q4_K", split_max_tensors=2)
    first, second, third = sorted(path.parent.iterdir())
    assert check(second, expected).files == (first, second, third)
    refused(path.parent, "holds GGUF files. Choose one of them: model-00001")
    third.rename(path)
    refused(first, "model-00003-of-00003.gguf is missing")
    refused(path, "is one of 3 parts")


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_nothing_stays_mapped(path):
    write_gguf(path, {"a.weight": torch.randn(4, 256)}, fields={"tokenizer.ggml.tokens": ["a"] * 100})
    weight = (file := open_checkpoint(path)).read("a.weight")
    path.write_bytes(path.read_bytes()[:200])
    with pytest.raises(QuenchError, match="header cannot be read") as caught:
        open_checkpoint(path)
    assert str(path) not in Path("/proc/self/maps").read_text(), (weight, caught)
    with pytest.raises(QuenchError, match="changed while it was being read"):
        file.read("a.weight")


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda data: data[:-100], r"truncated.*b\.weight ends at"),
        (lambda data: data[:70], "truncated or damaged"),
        (lambda data: b"", "truncated"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n", "git lfs pull"),
        (lambda data: b"<!DOCTYPE html><html></html>", "web page"),
        (lambda data: bytes(len(data)), "not a GGUF file"),
        (lambda data: data[:4] + b"\0\0\0\3" + data[8:], "big-endian"),
        (lambda data: data[:4] + b"\4\0\0\0" + data[8:], "version 4"),
        (lambda data: data[:8] + b"\xff" * 8 + data[16:], "damaged: it lists"),
        (lambda data: data.replace(b"b.weight", b"a.weight"), r"a\.weight is there twice"),
        (lambda data: patched(data, 20, 200), r"b\.weight has the unknown GGUF type 200"),
        (lambda data: patched(data, 20, Type.IQ4_NL), r"b\.weight has the GGUF type IQ4_NL.*Q4_K"),
        (lambda data: patched(data, 25, 0), "overlaps"),
        (lambda data: patched(data, 4, 1), r"b\.weight of shape \(4, 257\) cannot be made of Q8_0 blocks"),
    ],
)
def test_a_damaged_file(damage, cause, path):
    write_gguf(path, {"a.weight": torch.randn(4, 256), "b.weight": torch.randn(4, 256)})
    path.write_bytes(damage(path.read_bytes()))
    refused(path, rf"model\.gguf.*{cause}")


def patched(data, at, value):
    """One byte of the record of b.weight, counted from the end of its name."""
    at += data.index(b"b.weight") + 8
    return data[:at] + bytes([value]) + data[at + 1 :]


def test_any_damage_to_the_header_is_a_quench_error(path):
    fields = vocabulary_fields(trained("unigram"), "t5") | {"t5encoder.block_count": 2}
    weights = {"token_embd.weight": torch.randn(8, 32), "enc.blk.1.attn_rel_b.weight": torch.randn(32, 8)}
    write_gguf(path, weights, "Q4_K", "t5encoder", {k: v for k, v in fields.items() if "charsmap" not in k})
    data, rng = path.read_bytes(), random.Random(0)
    for _ in range(300):
        at = rng.choice([rng.randrange(200), len(data) - 1 - rng.randrange(900)])
        path.write_bytes(data[:at] + bytes([rng.randrange(256)]) + data[at + 1 :])
        try:
            file = open_checkpoint(path)
            assert all(file.read_dense(key).shape == entry.shape for key, entry in file.entries.items())
        except QuenchError as refusal:
            assert "model.gguf" in str(refusal)


@pytest.mark.parametrize(("kind", "at"), [(LEGACY[0], 0), ("Q5_1", 2), ("Q4_K", 2), ("Q6_K", 208)])
@pytest.mark.parametrize("shape", [(4, 256), (8, 32), (256,)])
def test_nan_scales(kind, at, shape, path):
    def poison(name, data):
        data.reshape(-1)[at : at + 2] = np.array([np.nan], np.float16).view(np.uint8)
        return data

    write_gguf(path, {"a.weight": torch.randn(shape)}, lambda *_: kind, change=poison)
    refused(path, r"a\.weight has NaN or infinite (scales|zero points)")


def test_files_that_would_give_wrong_results(path):
    table = {"token_embd.weight": torch.randn(8, 32)}
    write_gguf(path, table, architecture="phi3")
    refused(path, "architecture 'phi3'.*safetensors")
    write_gguf(path, table | {"blk.0.attn_q.weight": torch.randn(8, 32)}, architecture="llama")
    refused(path, r"blk\.0\.attn_q\.weight cannot be put in order")
    write_gguf(path, {"a.weight": torch.randn(8, 32), "a.scale_weight": torch.ones(1)})
    refused(path, r"a\.scale_weight is left from another quantization")
    write_gguf(path, {"a.weight": torch.randn(8, 32)}, fields={"comfy.gguf.orig_shape.a.weight": [8, 33]})
    refused(path, r"a\.weight of shape \(8, 32\) cannot have had the shape \(8, 33\)")


def test_without_the_package(path, monkeypatch):
    write_gguf(path, {"a.weight": torch.randn(8, 32)})
    monkeypatch.setitem(sys.modules, gguf.__name__, None)
    refused(path, "pip install gguf")


def trained(kind):
    """A small tokenizer with the settings of UMT5's, or of Gemma's."""
    sentencepiece, model = pytest.importorskip("sentencepiece"), io.BytesIO()
    settings = dict(pad_id=0, eos_id=1, bos_id=2, unk_id=3, byte_fallback=True, vocab_size=400, minloglevel=2)
    if kind == "bpe":
        settings |= dict(normalization_rule_name="identity", add_dummy_prefix=False, remove_extra_whitespaces=False)
        settings |= dict(bos_piece="<bos>", eos_piece="<eos>")
        settings["user_defined_symbols"] = ["<start_of_turn>", "<end_of_turn>", "\n", "\n\n", "\u2581\u2581"]
    lines = iter((json.__doc__ + random.__doc__).splitlines())
    sentencepiece.SentencePieceTrainer.train(sentence_iterator=lines, model_writer=model, model_type=kind, **settings)
    return model.getvalue()


@pytest.mark.parametrize(("kind", "name", "architecture"), [("unigram", "t5", "t5encoder"), ("bpe", "llama", "gemma3")])
def test_a_rebuilt_tokenizer_gives_the_same_tokens(kind, name, architecture, path):
    from sentencepiece import SentencePieceProcessor

    proto, weights = (
        trained(kind),
        dict.fromkeys(("token_embd.weight", "enc.blk.1.attn_rel_b.weight"), torch.ones(8, 32)),
    )
    write_gguf(path, weights, "F16", architecture, vocabulary_fields(proto, name))
    rebuilt = open_checkpoint(path).read("spiece_model").numpy().tobytes()
    ours, theirs = (SentencePieceProcessor(model_proto=model, add_bos=True, add_eos=True) for model in (rebuilt, proto))
    assert ours.get_piece_size() == theirs.get_piece_size()
    for text in (*TEXTS, json.__doc__):
        assert ours.encode(text) == theirs.encode(text)


def test_inspect_convert_and_dequantize(path, capsys):
    weights = {f"blocks.{kind}.weight": torch.randn(64, 256) for kind in TYPES}
    expected = write_gguf(path, weights, lambda name, _: name.split(".")[1], fields={"config": "{}"})
    assert main(["inspect", str(path)]) == 0
    lines = [line.split() for line in capsys.readouterr().out.splitlines()]
    assert ["format:", "GGUF", "(flux)"] in lines and ["Q4_K", "1", "16,384", "4.50", "9.22", "kB"] in lines
    for command in ("convert", "dequantize"):
        out = path.with_name(f"{command}.safetensors")
        assert main([command, str(path), str(out)]) == 0
        file = check(out, expected)
        assert file.metadata["config"] == "{}" and file.entries["blocks.Q4_K.weight"].packed == (command == "convert")


def test_converting_a_float_file_quantizes_it(path):
    expected = write_gguf(path, {"blocks.0.weight": torch.randn(256, 256)}, "F16")
    out = path.with_suffix(".safetensors")
    assert main(["convert", str(path), str(out)]) == 0
    file = open_checkpoint(out)
    assert file.entries["blocks.0.weight"].packed
    assert error(file.read_dense("blocks.0.weight"), expected["blocks.0.weight"]) < 0.01
