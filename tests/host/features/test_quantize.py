"""QuenchQuantize in process: memory, the input MODEL, the swap and bad input."""

import gc
import weakref

import pytest
import torch

from support import error
from support.models import FAMILIES, build, compiled, make_lora, quantize, report, sample, with_lora

# isort: split
import comfy.model_management as management
import comfy.sd
import comfy.utils
from comfy.patcher_extension import WrappersMP

from comfyui_quench import QuenchError
from comfyui_quench.quant.layers import Storage
from support.graphs import BACKEND

EVERY_FAMILY = [f if f in ("flux", "wan", "sd15") else pytest.param(f, marks=pytest.mark.slow) for f in FAMILIES]


def real_bytes(model):
    tensors = [*model.model.parameters(), *(b for n, b in model.model.named_buffers() if n in model.model.state_dict())]
    return sum(getattr(tensor, "_qdata", tensor).untyped_storage().nbytes() for tensor in tensors)


def snapshot(model):
    return {key: value.clone() for key, value in model.model.state_dict().items()}, [
        (name, type(module), sorted(vars(module))) for name, module in model.model.named_modules()
    ]


def assert_unchanged(model, before):
    tensors, modules = snapshot(model)
    assert modules == before[1]
    assert all(torch.equal(tensors[key], value) for key, value in before[0].items())


@pytest.mark.parametrize("family", EVERY_FAMILY)
def test_every_family_is_smaller_and_samples_alike(family):
    source = build(family)
    expected = sample(source)
    before = snapshot(source)
    model = quantize(source, matmul="int8")
    assert_unchanged(source, before)
    assert 0 < error(sample(model), expected) < 0.03
    assert model.model_size() == model.loaded_size() == real_bytes(model) < 0.65 * source.model_size()
    assert list(model.model.state_dict()) == list(source.model.state_dict())
    result = report(model)
    assert (result["source_bytes"], result["bytes"]) == (source.model_size(), model.model_size())
    assert sum(layer["kernel"].startswith("int8") for layer in result["layers"]) >= 10
    assert all(layer["reason"] for layer in result["layers"] if not layer["kernel"].startswith("int8"))
    assert torch.equal(sample(source), expected)


def test_default_layers_of_flux():
    model = quantize(build())
    assert {layer["kernel"] for layer in report(model)["layers"]} == {None, "host"}, "nothing has run yet"
    sample(model)
    layers = {layer["name"]: layer for layer in report(model)["layers"]}
    in_float = {name for name, layer in layers.items() if layer["weights_dtype"] == "float32"}
    assert in_float == {name for name in layers if "_blocks." not in name} | {"single_blocks.0.modulation.lin"}
    assert layers["double_blocks.0.img_mod.lin"]["kernel"].startswith("weight_only")


def test_bfloat16_is_halved():
    source = build(dtype=torch.bfloat16)
    model = quantize(source, overrides="*: int8")
    assert model.model_size() < 0.53 * source.model_size()
    assert error(sample(model), sample(source)) < 0.04


def test_a_siblings_loaded_lora_does_not_leak_in():
    source = build()
    expected = sample(quantize(source))
    sibling = with_lora(source, make_lora())
    with_effect = sample(sibling)
    assert torch.equal(sample(quantize(source)), expected)
    assert torch.equal(sample(sibling), with_effect)


def test_quantizing_again_replaces_the_setting():
    source = with_lora(build(), make_lora())
    later = make_lora(seed=2)
    for first in ("uint3", "int8"):
        twice = quantize(with_lora(quantize(source, first), later), "uint8")
        assert torch.equal(sample(twice), sample(quantize(with_lora(source, later), "uint8")))
        assert report(twice)["source_bytes"] == source.model_size() and not report(twice)["notes"]
        assert len(twice.get_all_wrappers(WrappersMP.APPLY_MODEL)) == 1


def test_quantizing_again_without_the_float_model_says_so():
    once = quantize(build())
    gc.collect()
    twice = quantize(once, "uint4")
    assert "errors add up" in report(twice)["notes"][0]
    assert error(sample(twice), sample(once)) < 0.2


@pytest.mark.parametrize("fail", [False, True])
def test_the_swap_lasts_for_one_call(fail):
    model = compiled(quantize(build()), backend=BACKEND)
    network, seen = model.model.diffusion_model, []
    layers = [module for module in network.modules() if isinstance(module, Storage)]
    blocks = [*network.double_blocks, *network.single_blocks]
    paths = list(model.model.named_modules())

    def swapped():
        return {layer.quench_kernel is not None for layer in layers} | {"forward" in vars(block) for block in blocks}

    def inside(executor, *args, **kwargs):
        seen.append((swapped(), list(model.model.named_modules()) == paths))
        if fail:
            raise OSError("from inside")
        return executor(*args, **kwargs)

    model.add_wrapper(WrappersMP.DIFFUSION_MODEL, inside)
    assert swapped() == {False}
    if fail:
        with pytest.raises(OSError, match="from inside"):
            sample(model)
    else:
        sample(model)
    assert seen and all(entry == ({True}, True) for entry in seen)
    assert swapped() == {False} and all(layer.quench_operands is None for layer in layers)
    assert list(model.model.named_modules()) == paths


def test_outside_the_call_a_layer_decodes():
    source = build()
    name, x = "double_blocks.1.img_attn.qkv", torch.randn(64, 128)
    layer = quantize(source).model.diffusion_model.get_submodule(name)
    assert isinstance(layer, type(source.model.diffusion_model.get_submodule(name)))
    assert error(layer(x), x @ layer.weight.dequantize().t() + layer.bias) < 1e-6


def test_progress_and_cancel(monkeypatch):
    source, updates = build(), []
    before = snapshot(source)

    def hook(value, total, *args, **kwargs):
        updates.append((value, total))
        management.interrupt_current_processing()

    monkeypatch.setattr(comfy.utils, "PROGRESS_BAR_HOOK", hook)
    with pytest.raises(management.InterruptProcessingException):
        quantize(source)
    assert updates == [(1, 38)]
    assert_unchanged(source, before)


def test_nan_weights_name_the_layer():
    source = build()
    source.model.diffusion_model.single_blocks[2].linear1.weight[3, 5] = float("nan")
    classes = snapshot(source)[1]
    with pytest.raises(QuenchError, match=r"single_blocks\.2\.linear1 holds NaN.*download it again"):
        quantize(source)
    assert snapshot(source)[1] == classes


def test_patterns_and_unmatched_ones():
    model = quantize(build(), skip="double_blocks.1, *_mlp\nnothing", overrides="qkv: uint4\n.img_in: int6\nnone: int2")
    result = report(model)
    types = {layer["name"]: layer["weights_dtype"] for layer in result["layers"]}
    assert types["double_blocks.1.img_attn.qkv"] == types["double_blocks.0.txt_mlp.2"] == "float32"
    assert (types["double_blocks.0.img_attn.qkv"], types["img_in"]) == ("uint4", "int6")
    assert [note.split(" matches")[0] for note in result["notes"]] == ["skip: 'nothing'", "overrides: 'none'"]


def test_the_stock_save_refuses_and_writes_nothing(tmp_path):
    model = quantize(build())
    with pytest.raises(QuenchError, match="quantized by Quench"):
        comfy.sd.save_checkpoint(str(tmp_path / "a.safetensors"), model)
    with pytest.raises(QuenchError, match="quantized by Quench"):
        comfy.utils.save_torch_file(model.model.state_dict(), str(tmp_path / "b.safetensors"))
    assert not list(tmp_path.iterdir())


def test_a_deep_clone_stays_quantized():
    model = with_lora(quantize(build(), "uint4"), make_lora())
    expected = sample(model)
    clone = model.deepclone_multigpu()
    assert clone.model is not model.model and clone.model_size() == model.model_size()
    assert torch.equal(sample(clone), expected)


def test_freed_models_die_without_a_collection():
    """A cycle would make the host log a leak; a strong link upstream would keep the float model."""
    gc.collect()
    gc.disable()
    try:
        for weights_dtype in ("int8", "uint4", "float8_e4m3fn"):
            source = build()
            model = with_lora(quantize(source, weights_dtype), make_lora())
            float_model, tree = weakref.ref(source.model), weakref.ref(model.model)
            del source
            assert float_model() is None
            sample(model)
            management.unload_all_models()
            layer = weakref.ref(model.model.diffusion_model.double_blocks[0].img_attn.qkv)
            del model
            assert tree() is None and layer() is None
    finally:
        gc.enable()


def test_an_old_host_is_named(monkeypatch):
    monkeypatch.setattr("comfyui_version.__version__", "0.3.64")
    for node in (quantize, compiled, report):
        with pytest.raises(QuenchError, match=r"needs ComfyUI 0\.33\.0 or newer, and this is 0\.3\.64\. Update"):
            node(None)


def test_quantizing_a_third_time_keeps_every_lora():
    source, later = with_lora(build(), make_lora(only="double")), make_lora(seed=2)
    thrice = quantize(quantize(with_lora(quantize(source), later)), "uint8")
    assert torch.equal(sample(thrice), sample(quantize(with_lora(source, later), "uint8")))


def test_the_side_branch_moves_with_its_layer():
    layer = quantize(build()).model.diffusion_model.single_blocks[1].linear1.to("meta")
    assert layer.weight._qdata.is_meta and layer.quench_branch.is_meta


def test_an_overflow_of_float16_names_the_remedy():
    def loud(dtype):
        model = build("qwen", dtype)
        block = model.model.diffusion_model.transformer_blocks[1]
        block.img_mlp.net[2].weight.mul_(20000)
        block.img_mod[1].bias[-128:] = 30
        return quantize(model)

    with pytest.raises(QuenchError, match=r"image would be black.*float16.*--bf16-unet"):
        sample(loud(torch.float16))
    assert sample(loud(torch.bfloat16)).isfinite().all()
    remedied = loud(torch.float16)
    remedied.set_model_compute_dtype(torch.bfloat16)
    assert sample(remedied).isfinite().all()
