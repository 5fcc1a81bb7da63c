"""Quench Save Model: what is loaded back samples the same, and nothing is lost unnoticed."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from support import ROOT, error
from support.checkpoints import join_file, split_file
from support.models import FAMILIES, build, compiled, make_lora, quantize, report, sample, with_lora, write_files
from support.shelves import load, save, use_folders

# isort: split
import comfy.model_base
import comfy.model_management as management
import comfy.sd
import comfy.utils
from comfy_extras.nodes_model_advanced import ModelSamplingFlux

from comfyui_quench.errors import QuenchError
from comfyui_quench.nodes import QuenchOffload, QuenchSaveModel
from support.graphs import BACKEND
from support.offload import SimulatedPaging, limit_memory

FIXTURES = ROOT / "tests" / "fixtures"
LAYER = "diffusion_model.double_blocks.1.img_mlp.0"


@pytest.fixture
def output(monkeypatch, tmp_path):
    use_folders(monkeypatch, tmp_path)
    return tmp_path / "output"


def reloaded(model, format="auto", **options):
    name, left_out = save(model, format=format)
    assert not left_out
    loaded = load(name, **options)
    loaded.model.test_family = getattr(model.model, "test_family", None)
    return loaded


def files(output):
    return sorted(path.name for path in output.parent.rglob("*") if path.is_file())


@pytest.mark.parametrize("family", [pytest.param(f, marks=pytest.mark.slow) if "sd" in f else f for f in FAMILIES])
def test_every_family_samples_the_same(family, output):
    model = with_lora(quantize(build(family), "uint4", svd_rank=4, hadamard=True, matmul="int8"), make_lora(family))
    loaded = reloaded(model)
    assert torch.equal(sample(loaded), sample(model))
    assert loaded.model_size() == model.model_size()
    assert type(loaded.model.model_config) is type(model.model.model_config)


def test_a_float_model_with_a_lora(output):
    model = with_lora(build(), make_lora())
    loaded = reloaded(model)
    assert torch.equal(sample(loaded), sample(model)) and not loaded.patches


def test_a_model_that_computes_in_bfloat16(output, monkeypatch):
    monkeypatch.setattr(management.args, "bf16_unet", True)
    path = write_files("wan", output.parent)
    model = with_lora(quantize(comfy.sd.load_diffusion_model(str(path)), "uint4"), make_lora("wan"))
    loaded = reloaded(model)
    assert loaded.model.get_dtype() == torch.bfloat16 and torch.equal(sample(loaded), sample(model))


def test_matmul_is_kept_unless_the_loader_is_told_otherwise(output):
    fast, exact = (quantize(build(), matmul=matmul) for matmul in ("int8", "off"))
    assert not torch.equal(sample(fast), sample(exact))
    assert torch.equal(sample(reloaded(exact)), sample(exact))
    assert torch.equal(sample(reloaded(fast)), sample(fast))
    assert torch.equal(sample(reloaded(fast, matmul="off")), sample(exact))


@pytest.mark.parametrize(("weights_dtype", "mode"), [("int8", "auto"), ("uint4", "auto"), ("uint4", "merge")])
def test_every_kind_of_patch(weights_dtype, mode, output):
    model = with_lora(quantize(with_lora(build(), make_lora(seed=2)), weights_dtype, lora=mode), make_lora(), 0.7)
    stem = "transformer.transformer_blocks.0.attn.to_k"
    others = {
        f"{LAYER}.diff": torch.randn(512, 128) * 0.02,
        f"{LAYER}.diff_b": torch.randn(512) * 0.1,
        "diffusion_model.img_in.diff": torch.randn(128, 64) * 0.02,
        f"{stem}.lora_down.weight": torch.randn(4, 128).half() * 0.1,
        f"{stem}.lora_up.weight": torch.randn(128, 4).half(),
        f"{stem}.alpha": torch.tensor(3.0),
    }
    model = with_lora(with_lora(model, others, 0.9), make_lora(seed=3, only="img_mlp"), -0.3)
    expected = sample(model)  # and so its patches are in the tree while it is saved
    loaded = reloaded(model)
    assert torch.equal(sample(loaded), expected) and torch.equal(sample(model), expected)
    assert torch.equal(sample(reloaded(loaded)), expected)


def test_a_saved_lora_is_not_rounded_into_the_codes(output, monkeypatch):
    plain = quantize(build())
    model = with_lora(plain, make_lora())
    loaded = reloaded(model)
    assert torch.equal(*(m.get_model_object(f"{LAYER}.weight")._qdata for m in (loaded, plain)))
    limit_memory(monkeypatch, 0)
    assert torch.equal(sample(loaded), sample(model))


def test_a_siblings_lora_is_not_saved(output):
    model = quantize(build())
    expected = sample(model)
    sample(with_lora(model, make_lora()))
    assert torch.equal(sample(reloaded(model)), expected)


def test_what_detection_would_not_find_again(output):
    model = build("wan")
    base, config = model.model, model.model.model_config
    config.sampling_settings["shift"], base.model_type = 2.5, comfy.model_base.ModelType.FLUX
    base.model_sampling = comfy.model_base.model_sampling(config, base.model_type)
    assert torch.equal(sample(reloaded(model)), sample(model))


def test_layers_in_the_hosts_own_format(output):
    path = write_files("flux", output.parent)
    tensors, key = load_file(path), LAYER.removeprefix("diffusion_model.")
    tensors[f"{key}.weight"] = (tensors[f"{key}.weight"] * 64).to(torch.float8_e4m3fn)
    tensors |= {f"{key}.scale_weight": torch.tensor(1 / 64), "scaled_fp8": torch.zeros(2, dtype=torch.float8_e4m3fn)}
    save_file(tensors, path)
    model = quantize(comfy.sd.load_diffusion_model(str(path)), skip=key, matmul="off")
    name, left_out = save(model, format="quench")
    assert left_out == ["Saved without ComfyUI's own quantization of 1 layers, which are stored as floats."]
    assert error(sample(load(name)), sample(model)) < 1e-5


def test_settings_of_the_workflow_are_named(output, caplog):
    model = compiled(ModelSamplingFlux().patch(quantize(build()), 2.0, 1.0, 512, 512)[0], backend=BACKEND)
    model.set_model_sampler_cfg_function(lambda args: args["cond"])
    model.set_model_attn1_patch(lambda *args: args[:3])
    name, left_out = save(model)
    assert len(left_out) == 4
    for text in ("\n".join(left_out), caplog.text, "\n".join(report(load(name))["notes"])):
        assert all(part in text for part in ("model_sampling", "sampler_cfg_function", "attn1_patch", "compiler"))


def test_what_would_load_as_another_model_is_refused(output):
    model = quantize(build())
    wrapped, replaced, wider = model.clone(), model.clone(), model.clone()
    wrapped.add_weight_wrapper(f"{LAYER}.weight", lambda weight: weight * 2)
    replaced.add_object_patch("diffusion_model.img_in", torch.nn.Linear(64, 128))
    wider.add_patches({"diffusion_model.img_in.weight": ("diff", (torch.zeros(128, 128), {"pad_weight": True}))})
    for patched, message in (
        (comfy.sd.load_bypass_lora_for_models(model, None, make_lora(), 1.0, 0)[0], "a bypass LoRA"),
        (wrapped, "the weight wrapper on"),
        (replaced, "the object patch 'diffusion_model.img_in'"),
        (wider, "img_in.weight is not as a plain Flux has it"),
    ):
        with pytest.raises(QuenchError, match=message):
            save(patched)
    assert not files(output)


def test_files_are_numbered_and_stay_inside_the_output_folder(output):
    model = quantize(build("wan"))
    for prefix in ("../escape", "a/../../escape", "..\\escape", str(output.parent / "escape"), "C:escape", ""):
        with pytest.raises(QuenchError, match="is not a name inside the output folder"):
            save(model, filename_prefix=prefix)
    assert not files(output)
    names = [save(model, filename_prefix="my models/größe")[0] for _ in range(2)]
    assert names == ["größe_00001_.safetensors", "größe_00002_.safetensors"] == files(output)
    with pytest.raises(QuenchError, match="cannot be written"):
        save(model, filename_prefix=f"my models/{names[0]}/below")


def test_a_link_does_not_lead_out_of_the_output_folder(output):
    output.mkdir()
    try:
        (output / "link").symlink_to(output.parent / "vae", target_is_directory=True)
    except OSError:
        pytest.skip("this account cannot make links")
    with pytest.raises(QuenchError, match="follows a link out of the output folder"):
        save(build("wan"), filename_prefix="link/model")


def test_a_cancel_leaves_no_file(output, monkeypatch):
    model = quantize(build("wan"))
    monkeypatch.setattr(comfy.utils, "PROGRESS_BAR_HOOK", lambda *_, **__: management.interrupt_current_processing())
    with pytest.raises(management.InterruptProcessingException):
        save(model)
    assert not files(output)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda s: s["architecture"].update({"class": "os.system"}), "needs the class 'os.system'.*Update ComfyUI"),
        (lambda s: s["architecture"].update(latent_format="torch"), "needs the latent_format 'torch'"),
        (lambda s: s["architecture"].pop("unet_config"), "does not fit"),
        (lambda s: s["architecture"]["unet_config"].update(depth=10**6), "far more tensors than it holds"),
        (lambda s: s["architecture"]["unet_config"].update(context_in_dim=2**20), "size mismatch for txt_in"),
        (lambda s: s["loras"].pop(), r"LoRA tensor quench_lora\.\d+\.down is missing or leftover"),
        (lambda s: s["loras"][0].update(key="img_in.weight"), "its LoRA for 'img_in.weight' does not fit"),
        (lambda s: s.update(loras=5), "does not fit"),
    ],
)
def test_a_damaged_header(change, message, output):
    header, body = split_file(FIXTURES / "format1_model.safetensors")
    settings = json.loads(header["__metadata__"]["quench.settings"])
    change(settings)
    header["__metadata__"]["quench.settings"] = json.dumps(settings)
    join_file(output.parent / "diffusion_models" / "damaged.safetensors", header, body)
    with pytest.raises(QuenchError, match=rf"damaged\.safetensors.* {message}"):
        load("damaged.safetensors")


def test_the_lasting_file_of_format_1(output):
    """Never write these files again. The latent is that of the MODEL that was saved, a Flux with a LoRA."""
    name = "format1_model.safetensors"
    (output.parent / "diffusion_models" / name).write_bytes((FIXTURES / name).read_bytes())
    model = load(name)
    assert error(sample(model, size=8), load_file(FIXTURES / "format1_latent.safetensors")["latent"]) < 1e-4
    layers = [layer for layer in report(model)["layers"] if layer["kernel"] != "host"]
    assert {layer["weights_dtype"] for layer in layers} == {"uint4", "int8", "float8_e4m3fn", "int3"}
    assert any("lora" in layer for layer in layers)


def _merged(model):
    """As ModelMergeSimple: a patch on every tensor of the state dict."""
    model, tensors = model.clone(), model.model.diffusion_model.state_dict()
    floats = {key: value for key, value in tensors.items() if value.is_floating_point()}
    model.add_patches({f"diffusion_model.{key}": (torch.randn(value.shape) * 0.02,) for key, value in floats.items()})
    return model


@pytest.mark.parametrize(
    ("family", "weights_dtype", "format"),
    [
        ("wan", None, "comfyui"),
        ("wan", None, "quench"),
        ("wan", "int8", "auto"),
        ("wan", "uint4", "quench"),
        ("zimage", None, "quench"),
        ("seedvr2", "int8", "quench"),
        ("flux", None, "comfyui"),
    ],
)
def test_a_patch_on_every_tensor(family, weights_dtype, format, output):
    model = _merged(build(family))
    model = quantize(model, weights_dtype) if weights_dtype else model
    assert torch.equal(sample(reloaded(model, format=format)), sample(model))


def test_patches_that_the_host_ignores_are_named(output):
    model = _merged(build("wan"))
    text = QuenchSaveModel.execute(QuenchOffload.execute(model).result[0]).result[1]
    assert "without the patches on 4 tensors, such as blocks.0.modulation" in text
    assert torch.equal(sample(comfy.sd.load_diffusion_model(text.splitlines()[0][6:])), sample(model))


def test_patches_under_dynamic_vram(output, monkeypatch):
    """comfy-aimdo's native library and the card are simulated."""
    model = _merged(SimulatedPaging(monkeypatch).dynamic(build("seedvr2")))
    expected, name = sample(model), save(model, format="quench")[0]
    management.unload_all_models()
    monkeypatch.undo()
    use_folders(monkeypatch, output.parent)
    (loaded := load(name)).model.test_family = "seedvr2"
    assert error(sample(loaded), expected) < 1e-5


@pytest.mark.parametrize("format", ["quench", "comfyui"])
@pytest.mark.parametrize("key", ["img_in.bias", "double_blocks.0.img_attn.norm.key_norm.weight", "txt_in.weight"])
def test_values_that_are_not_finite_are_refused(key, format, output):
    model = quantize(build(), skip="txt_in")
    model.add_patches({f"diffusion_model.{key}": (model.get_model_object(f"diffusion_model.{key}") / 0,)})
    with pytest.raises(QuenchError, match=f"{key} has NaN or infinite values"):
        save(model, format=format)
    assert not files(output)


@pytest.mark.parametrize("format", ["quench", "comfyui"])
def test_a_lora_that_is_not_finite_is_refused(format, output):
    tensors = make_lora()
    tensors[f"{LAYER}.lora_up.weight"][3, 1] = torch.nan
    with pytest.raises(QuenchError, match=r"double_blocks\.1\.img_mlp\.0.*(NaN|finite)"):
        save(with_lora(quantize(build()), tensors), format=format)
    assert not files(output)
