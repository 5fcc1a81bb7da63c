import copy
import errno
import json
import os
import signal
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file

from comfyui_quench import gather
from comfyui_quench.cli.main import main
from comfyui_quench.quant import recipe
from comfyui_quench.quant.checkpoint import open_checkpoint
from comfyui_quench.quant.checkpoint.sdnq import write as sdnq_write
from comfyui_quench.quant.fit import fit
from support import error
from support.checkpoints import WEIGHTS, need_sdnq, same
from support.diffusers_folders import output_of, tiny_flux, tiny_unet, write_pipeline


def run(*args):
    return main(["convert", *map(str, args)])


@pytest.fixture
def single(tmp_path):
    """A ComfyUI checkpoint: the network under its prefix, and a VAE."""
    network = {f"blocks.{n}.{name}.weight": torch.randn(64, 128) for n in range(2) for name in ("attn", "ffn")}
    network |= {"blocks.0.attn.bias": torch.randn(64), "blocks.0.pos_embed.weight": torch.randn(64, 64)}
    network |= {"head.weight": torch.randn(64, 64), "blocks.0.norm_q.weight": torch.randn(16, 64)}
    tensors = {f"model.diffusion_model.{key}": value.bfloat16() for key, value in network.items()}
    tensors |= {"vae.up_blocks.0.conv.weight": torch.randn(32, 32, 3, 3), "steps": torch.arange(3)}
    save_file(tensors, tmp_path / "in.safetensors", {"config": '{"transformer": {}}'})
    return tmp_path / "in.safetensors"


@pytest.fixture
def pipeline(tmp_path):
    pytest.importorskip("diffusers")
    return write_pipeline(tmp_path / "mödel 1", tiny_flux(), max_shard_size="300KB")


@pytest.mark.parametrize(
    ("make", "flags", "bound"),
    [
        (tiny_flux, "", 0.01),
        (tiny_flux, "--weights-dtype uint4 --svd-rank 8 --hadamard", 0.1),
        (tiny_flux, "--weights-dtype int5 --group-size 24 --overrides to_q:uint8,to_k:uint2,to_v:uint1", 2),
        (tiny_flux, "--weights-dtype uint8 --matmul int8 --svd-rank 100 --overrides to_q:int6,to_k:int4", 0.1),
        (tiny_flux, "--weights-dtype float8_e4m3fn --matmul int8 --overrides to_q:int8 --skip ff", 0.04),
        (tiny_flux, "--weights-dtype float8_e5m2 --matmul fp8 --hadamard --overrides to_q:float8_e4m3fn", 0.08),
        (tiny_unet, "--matmul int8 --svd-rank 4", 0.01),
        (tiny_unet, "--weights-dtype uint3 --hadamard", 0.2),
        (tiny_unet, "--weights-dtype int4 --group-size 16 --no-quant-conv", 0.15),
    ],
)
def test_sdnq_loads_the_folder(tmp_path, monkeypatch, make, flags, bound):
    monkeypatch.setattr(sdnq_write, "rows_at_a_time", lambda columns: 48)
    sdnq, model = need_sdnq(), make()
    source, target = write_pipeline(tmp_path / "in", model), tmp_path / "out"
    assert run(source, target, *flags.split()) == 0
    ours = open_checkpoint(target)
    packed = [key for key, entry in ours.entries.items() if entry.packed]
    assert len(packed) > 10 and not ours.warnings
    assert any(len(ours.entries[key].shape) == 4 for key in packed) == (make is tiny_unet and "no-quant" not in flags)
    for key, original in model.state_dict().items():
        assert same(
            ours.read(key), fit(original, ours.entries[key].specs, effort="auto") if key in packed else original
        ), key
    theirs = sdnq.load_sdnq_model(str(target / ours.component))
    layers = {f"{name}.weight": layer for name, layer in theirs.named_modules() if hasattr(layer, "sdnq_dequantizer")}
    assert layers.keys() == set(packed)
    if "fp8" not in flags:  # which needs a GPU in sdnq
        plain = make()
        plain.load_state_dict({key: ours.read_dense(key) for key in ours.entries})
        assert error(output_of(theirs), output_of(plain)) < (0.02 if "int8" in flags.split() else 1e-4)
    decoded = sdnq.dequantizer.dequantize_sdnq_model(theirs).state_dict()
    for key in packed:
        assert error(ours.read_dense(key), decoded[key]) < 1e-5, key
        assert error(decoded[key], model.state_dict()[key]) < bound, key


def test_diffusers_loads_a_sharded_result(tmp_path, monkeypatch):
    need_sdnq()
    model = tiny_flux()
    model.save_pretrained(tmp_path / "in", variant="fp16")
    monkeypatch.setattr(sdnq_write, "SHARD_BYTES", 200_000)
    assert run(tmp_path / "in", tmp_path / "out", "--weights-dtype", "uint4") == 0
    ours = open_checkpoint(tmp_path / "out")
    assert len(ours.files) > 1 and not list((tmp_path / "out").glob("*fp16*"))
    model.load_state_dict({key: ours.read_dense(key) for key in ours.entries})
    assert error(output_of(type(model).from_pretrained(tmp_path / "out")), output_of(model)) < 1e-5


def test_sdnq_loads_a_text_encoder(tmp_path):
    sdnq, transformers = need_sdnq(), pytest.importorskip("transformers")
    config = transformers.T5Config(vocab_size=64, d_model=64, d_kv=8, d_ff=128, num_layers=2, num_heads=8)
    model, tokens = transformers.T5EncoderModel(config).eval(), torch.arange(9)[None]
    model.save_pretrained(tmp_path / "in")
    assert run(tmp_path / "in", tmp_path / "out", "--weights-dtype", "int7") == 0
    assert sum(entry.packed for entry in open_checkpoint(tmp_path / "out").entries.values()) == 10
    theirs = sdnq.load_sdnq_model(str(tmp_path / "out"))
    assert 0 < error(theirs(tokens).last_hidden_state, model(tokens).last_hidden_state) < 0.05


def test_the_rest_of_a_pipeline_is_copied(pipeline, capsys):
    (pipeline / ".git").mkdir()
    (pipeline / ".git" / "HEAD").write_text("")
    (pipeline / "all-in-one.safetensors").write_text("")
    assert run(pipeline, pipeline / "int8") == 0
    for name in ("model_index.json", "scheduler/scheduler_config.json", "vae/config.json", f"vae/{WEIGHTS}"):
        assert (pipeline / "int8" / name).read_bytes() == (pipeline / name).read_bytes()
    assert sorted(os.listdir(pipeline / "int8")) == ["model_index.json", "scheduler", "transformer", "vae"]
    assert sorted(os.listdir(pipeline / "int8/transformer")) == ["config.json", WEIGHTS, "quantization_config.json"]
    assert "all-in-one.safetensors is no part" in capsys.readouterr().err


def test_layers_that_sdnq_could_not_read_stay_float_and_are_listed(tmp_path, capsys):
    shapes = {"fine": (64, 64), "odd": (33, 99), "up": (32, 32, 4, 4), "video": (32, 32, 3, 3, 3)}
    (tmp_path / "in").mkdir()
    save_file({f"blocks.0.{name}.weight": torch.randn(s) for name, s in shapes.items()}, tmp_path / "in" / WEIGHTS)
    (tmp_path / "in" / "config.json").write_text('{"_class_name": "Custom"}')
    assert run(tmp_path / "in", tmp_path / "out", "--weights-dtype", "int6") == 0
    result, printed = open_checkpoint(tmp_path / "out"), capsys.readouterr().out
    assert [key for key, entry in result.entries.items() if entry.packed] == ["blocks.0.fine.weight"]
    for name in ("odd", "up", "video"):
        assert f"blocks.0.{name}" in printed and f"blocks.0.{name}.weight" in result.settings["modules_to_not_convert"]
    assert "blocks of 4 weights" in printed


def test_a_single_file_becomes_our_format(single, tmp_path, capsys):
    flags = ["--weights-dtype", "uint4", "--skip", "blocks.1.ffn", "--skip", "typo", "--overrides", "ffn: int8"]
    assert run(single, tmp_path / "new" / "out.safetensors", *flags) == 0
    result, original = open_checkpoint(tmp_path / "new" / "out.safetensors"), load_file(single)
    types = {key.split("model.")[-1]: entry.stored_type for key, entry in result.entries.items() if entry.packed}
    assert types == {"blocks.0.attn.weight": "uint4", "blocks.0.ffn.weight": "int8", "blocks.1.attn.weight": "uint4"}
    for key, entry in result.entries.items():
        assert same(result.read(key), fit(original[key], entry.specs, effort="auto") if entry.packed else original[key])
        assert entry.dtype == original[key].dtype
    assert result.entries.keys() == original.keys() and result.metadata["config"] == '{"transformer": {}}'
    assert result.settings["weights_dtype"] == "uint4" and "'typo' matches no layer" in capsys.readouterr().err


def test_an_sdnq_folder_is_repacked_without_loss(pipeline, tmp_path, capsys):
    assert run(pipeline, tmp_path / "sdnq", "--weights-dtype", "uint3", "--svd-rank", "4") == 0
    assert run(tmp_path / "sdnq", tmp_path / "out.safetensors") == 0
    before, after = open_checkpoint(tmp_path / "sdnq"), open_checkpoint(tmp_path / "out.safetensors")
    assert all(same(before.read(key), after.read(key)) for key in before.entries)
    assert after.config == json.loads((pipeline / "transformer" / "config.json").read_text())
    assert run(tmp_path / "sdnq", tmp_path / "again") == 1 and "already quantized" in capsys.readouterr().err


def test_scaled_fp8_is_kept_or_decoded_before_rounding(tmp_path):
    codes = (torch.randn(64, 64) * 100).to(torch.float8_e4m3fn)
    tensors = {"fc.weight": codes, "fc.scale_weight": torch.tensor(0.01), "scaled_fp8": torch.empty(0)}
    save_file(tensors, tmp_path / "in.safetensors")
    assert run(tmp_path / "in.safetensors", tmp_path / "kept.safetensors") == 0
    assert torch.equal(open_checkpoint(tmp_path / "kept.safetensors").read_dense("fc.weight"), codes.float() * 0.01)
    assert run(tmp_path / "in.safetensors", tmp_path / "out.safetensors", "--weights-dtype", "int7") == 0
    result = open_checkpoint(tmp_path / "out.safetensors")
    assert list(result.entries) == ["fc.weight"] and result.entries["fc.weight"].stored_type == "int7"
    assert error(result.read_dense("fc.weight"), codes.float() * 0.01) < 0.015


@pytest.mark.parametrize("name", ["out", "out.safetensors"])
@pytest.mark.parametrize("fault", ["full", "terminated", "nan"])
def test_a_failure_leaves_nothing(pipeline, tmp_path, monkeypatch, capsys, request, name, fault):
    calls = []
    earlier = signal.signal(signal.SIGTERM, signal.SIG_DFL)  # after a test with workers, Ray's handler is in place
    request.addfinalizer(lambda: signal.signal(signal.SIGTERM, earlier))

    def failing(weight, *args, **options):
        calls.append(weight)
        if len(calls) == 3 and fault == "full":
            raise OSError(errno.ENOSPC, "No space left on device")
        if len(calls) == 3 and fault == "terminated":
            assert signal.getsignal(signal.SIGTERM) != signal.SIG_DFL
            signal.raise_signal(signal.SIGTERM)
        return fit(weight * torch.nan if len(calls) == 3 else weight, *args, **options)

    monkeypatch.setattr(recipe, "fit", failing)
    assert run(pipeline, tmp_path / "new" / name) == (130 if fault == "terminated" else 1)
    assert {"full": "disk is full", "terminated": "interrupted", "nan": ".weight holds NaN"}[
        fault
    ] in capsys.readouterr().err
    assert os.listdir(tmp_path) == [pipeline.name]


def test_nothing_is_overwritten(pipeline, single, capsys):
    before = single.read_bytes()
    assert run(single, single) == run(pipeline, pipeline) == run(pipeline, single) == 1
    assert capsys.readouterr().err.count("never overwrites") == 3 and single.read_bytes() == before


@pytest.mark.parametrize(
    ("flags", "message"),
    [(["--weights-dtype", "int44"], "Did you mean"), (["--svd-rank", "-1"], "svd_rank"), (["--skip", "*"], "No layer")],
)
def test_bad_options(single, tmp_path, capsys, flags, message):
    assert run(single, tmp_path / "out.safetensors", *flags) == 1
    assert message in capsys.readouterr().err and os.listdir(tmp_path) == [single.name]


def test_a_folder_needs_its_config_and_its_other_weights(pipeline, tmp_path, capsys):
    (pipeline / "vae" / WEIGHTS).write_text("version https://git-lfs.github.com/spec/v1\n")
    assert run(pipeline, tmp_path / "out") == 1 and "LFS pointer" in capsys.readouterr().err
    (pipeline / "transformer" / "config.json").unlink()
    assert run(pipeline / "transformer", tmp_path / "out") == 1 and "config.json is missing" in capsys.readouterr().err
    assert os.listdir(tmp_path) == [pipeline.name]


def test_progress_shows_only_on_a_terminal(single, tmp_path, capsys, monkeypatch):
    assert run(single, tmp_path / "a.safetensors") == 0 and "%" not in capsys.readouterr().err
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    assert run(single, tmp_path / "b.safetensors") == 0 and "100%" in capsys.readouterr().err


def test_fit_algorithm_and_calibration_flags(single, tmp_path, capsys):
    layers = {name: torch.nn.Linear(128, 64, bias=False) for name in ("attn", "ffn")}
    network = torch.nn.ModuleDict(
        {"blocks": torch.nn.ModuleList([torch.nn.ModuleDict(each) for each in (layers, copy.deepcopy(layers))])}
    )
    x = torch.randn(512, 8) @ torch.randn(8, 128) + 0.1 * torch.randn(512, 128)
    with gather(network) as calibration:
        layers["attn"](x)
    calibration.save(tmp_path / "seen.safetensors")
    seen, key = ("--calibration", tmp_path / "seen.safetensors"), "model.diffusion_model.blocks.0.attn.weight"

    def converted(name, *flags):
        assert run(single, tmp_path / name, "--weights-dtype", "uint4", *flags) == 0
        return open_checkpoint(tmp_path / name)

    weight = load_file(single)[key].float()
    fast, best = (converted(effort, "--fit", effort).read_dense(key) for effort in ("fast", "best"))
    assert error(best, weight) < 0.97 * error(fast, weight)
    assert (
        error(x @ converted("c", *seen).read_dense(key).t(), x @ weight.t()) < error(x @ fast.t(), x @ weight.t()) / 2
    )
    assert converted("a", "--algorithm", "w4a16_awq", *seen).entries[key].specs[0].algorithm == "W4A16_AWQ"
    assert "did not run during calibration" in capsys.readouterr().out
    assert run(single, tmp_path / "none", "--algorithm", "W4A16_AWQ") and "needs calibration" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["out", "out.safetensors"])
def test_a_budget_holds_in_both_formats(pipeline, tmp_path, capsys, name):
    budget = sum(entry.stored_bytes for entry in open_checkpoint(pipeline).entries.values()) * 0.4
    assert run(pipeline, tmp_path / name, "--budget-gb", budget / 1e9, "--fit", "fast") == 0
    written = sum(entry.stored_bytes for entry in open_checkpoint(tmp_path / name).entries.values())
    assert budget - 70_000 < written <= budget
    assert run(pipeline, tmp_path / "other", "--algorithm", "NVFP4") and "cannot hold NVFP4" in capsys.readouterr().err


def calibrated_blocks(folder, count=2):
    """Its inputs have an outlier in each row, for which rotation is the remedy."""
    network = torch.nn.Module()
    network.blocks = torch.nn.ModuleList(torch.nn.Sequential(torch.nn.Linear(256, 64)) for _ in range(count))
    x = torch.randn(600, 256)
    x[torch.arange(600), torch.randint(256, (600,))] *= 150
    with gather(network) as calibration:
        for block in network.blocks:
            block(x)
    folder.mkdir()
    save_file(network.state_dict(), folder / "diffusion_pytorch_model.safetensors")
    (folder / "config.json").write_text('{"_class_name": "Blocks"}')
    calibration.save(folder.with_suffix(".calibration"))
    return network


def test_a_calibration_rotates_no_single_layer_of_an_sdnq_folder(tmp_path):
    network, seen = calibrated_blocks(tmp_path / "in"), ("--calibration", tmp_path / "in.calibration")
    for target, rotated in (("out.safetensors", True), ("out", False)):
        assert run(tmp_path / "in", tmp_path / target, *seen, "--no-hadamard") == 0
        written = open_checkpoint(tmp_path / target)
        assert bool(written.entries["blocks.0.0.weight"].specs[0].hadamard) == rotated
        assert error(written.read_dense("blocks.0.0.weight"), network.blocks[0][0].weight) < 0.02


def test_an_sdnq_folder_never_gets_comfyuis_types(tmp_path, capsys):
    calibrated_blocks(tmp_path / "in")
    assert run(tmp_path / "in", tmp_path / "out", "--weights-dtype", "w4a8")
    assert "cannot hold w4a8" in capsys.readouterr().err and not (tmp_path / "out").exists()


def test_another_models_calibration_is_refused(tmp_path, capsys):
    calibrated_blocks(tmp_path / "in"), calibrated_blocks(tmp_path / "deeper", 3)
    assert run(tmp_path / "in", tmp_path / "out", "--calibration", tmp_path / "deeper.calibration")
    assert "blocks.2.0 is missing" in capsys.readouterr().err and not (tmp_path / "out").exists()
