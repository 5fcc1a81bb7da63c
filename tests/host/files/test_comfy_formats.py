"""Models in ComfyUI's quantized formats, from Quench's loaders and from the stock ones."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from support import error
from support.comfy_files import FORMATS, NEWER, USUAL, comfy_tensors, note
from support.models import build, compiled, make_lora, quantize, report, sample, with_lora
from support.shelves import load, use_folders

# isort: split
import comfy.hooks
import comfy.memory_management
import comfy.model_management as management
import comfy.sd
from comfy_extras.nodes_model_merging import ModelMergeSimple

from comfyui_quench.errors import QuenchError
from comfyui_quench.nodes import QuenchOffload, QuenchOptimize
from comfyui_quench.nodes.host.patcher.weights import is_packed, unwrap
from support.graphs import BACKEND
from support.offload import CARD, SimulatedPaging, limit_memory

LAYER = "double_blocks.1.img_mlp.0"
FAST = ("int8_convrot", "w4a8", "nvfp4")


@pytest.fixture
def write(monkeypatch, tmp_path):
    folder = use_folders(monkeypatch, tmp_path)

    def write_file(tensors, metadata=None):
        path = folder / f"{len(list(folder.iterdir()))}.safetensors"
        save_file({key: value.contiguous().clone() for key, value in tensors.items()}, path, metadata)
        return path

    return write_file


def floats():
    return build().model.diffusion_model.state_dict()


def stock(path):
    return comfy.sd.load_diffusion_model(str(path))


def from_floats(tensors):
    return comfy.sd.load_diffusion_model_state_dict(dict(tensors))


def optimize(model, goal="balanced"):
    return QuenchOptimize.execute(model, goal=goal).result[0]


def packed(model):
    layers = model.model.diffusion_model.named_modules()
    return {f"{name}.weight": unwrap(m.weight) for name, m in layers if is_packed(getattr(m, "weight", None))}


def assert_same_codes(model, tensors, meant):
    found = packed(model)
    assert found.keys() == {key.replace("comfy_quant", "weight") for key in tensors if key.endswith(".comfy_quant")}
    assert max(error(weight.decode(), meant[key]) for key, weight in found.items()) < 1e-6


@pytest.mark.parametrize("name", [pytest.param(n, marks=[pytest.mark.slow] * (n not in FAST)) for n in FORMATS])
def test_no_way_in_is_larger_or_less_exact_than_the_stock_loader(name, write):
    tensors, meant = comfy_tensors(floats(), name)
    source, want = stock(path := write(tensors)), sample(build())
    before = sample(source)
    for model in (load(path.name), optimize(source), quantize(source)):
        assert_same_codes(model, tensors, meant)
        assert error(sample(model), want) < 1.1 * error(before, want)
        rows = sum(weight.shape[0] for weight in packed(model).values())
        spread = 4 * rows if name in ("int8_by_tensor", "fp8", "fp8_e5m2", "nvfp4") else 0  # a scale for each row
        assert model.model_size() <= source.model_size() + spread
    assert torch.equal(sample(source), before) and not packed(source)


@pytest.mark.parametrize("name", NEWER)
def test_formats_that_are_newer_than_the_host(name, write):
    tensors, meant = comfy_tensors(floats(), name)
    assert error(sample(load(write(tensors).name, matmul="off")), sample(from_floats(meant))) < 1e-4


def test_a_mixed_file_keeps_its_floats_and_its_requests(write):
    tensors, meant = comfy_tensors(floats(), USUAL, lambda key, _: "single_blocks" in key or LAYER in key)
    fields = json.loads(tensors[f"{LAYER}.comfy_quant"].numpy().tobytes())
    tensors[f"{LAYER}.comfy_quant"] = note(**fields, full_precision_matrix_mult=True)
    path = write(tensors)
    for model in (load(path.name), optimize(stock(path)), optimize(load(path.name))):
        assert_same_codes(model, tensors, meant)
        assert "asks for float" in next(each for each in report(model)["layers"] if each["name"] == LAYER)["reason"]
    assert error(sample(optimize(stock(path), "closest")), sample(from_floats(meant))) < 1e-4


def test_only_fewer_bits_round_again(write):
    tensors, meant = comfy_tensors(floats(), ["int8_convrot", "w4a8"])
    source = stock(path := write(tensors))
    for model in (quantize(source, "uint4", fit="fast"), load(path.name, weights_dtype="uint4", fit="fast")):
        for key, weight in packed(model).items():
            if "double_blocks" not in key:
                continue
            narrow = f"{key}_codebook" in tensors
            assert weight.specs[0].dtype == ("w4a8" if narrow else "uint4")
            assert (error(weight.decode(), meant[key]) < 1e-6) == narrow
        assert any("quantized already" in text for text in report(model)["notes"])
    assert_same_codes(load(path.name, weights_dtype="int8", hadamard=False), tensors, meant)


def test_only_the_goal_smallest_rounds_again(write):
    tensors, meant = comfy_tensors(floats(), "int8_convrot", lambda key, _: "single_blocks.0" in key)
    source = stock(write(tensors))
    smallest = optimize(source, "smallest")
    assert packed(smallest).keys() == packed(optimize(source)).keys() and smallest.model_size() < source.model_size()
    assert_same_codes(optimize(smallest, "closest"), tensors, meant)
    assert torch.equal(sample(optimize(optimize(source, "closest"))), sample(optimize(source)))


def test_pre_quant_scale_from_the_stock_loader(write):
    tensors, _ = comfy_tensors(floats(), "nvfp4")
    source = stock(path := write(tensors | {f"{LAYER}.pre_quant_scale": torch.rand(128) * 3 + 0.1}))
    for model in (load(path.name, matmul="off"), optimize(source, "closest")):
        assert error(sample(model), sample(source)) < 1e-4


@pytest.fixture
def mixed(write):
    """Under the stock loader, and as the floats that it stands for."""
    tensors, meant = comfy_tensors(floats(), USUAL)
    return write(tensors), from_floats(meant)


def test_a_lora_costs_no_codes(mixed, monkeypatch):
    (path, meant), lora = mixed, make_lora()
    want, exact = sample(with_lora(meant, lora)), {"matmul": "off"}
    before, after = quantize(with_lora(stock(path), lora), **exact), with_lora(optimize(stock(path), "closest"), lora)
    for model in (before, after, with_lora(load(path.name, **exact), lora)):
        assert error(sample(model), want) < 1e-4
    management.unload_all_models()
    assert error(sample(QuenchOffload.execute(after)[0]), want) < 1e-4
    management.unload_all_models()
    limit_memory(monkeypatch, 0.3)
    assert error(sample(after), want) < 1e-4 and after.model.model_lowvram


def test_hooks_and_merges(mixed):
    path, meant = mixed
    model, hooks = optimize(stock(path), "closest"), comfy.hooks.create_hook_lora(make_lora(), 1.0, 0.0)
    want = sample(meant, positive={"hooks": hooks})
    assert error(sample(model, positive={"hooks": hooks}), want) < 1e-4 < 0.1 < error(sample(model), want)
    other = with_lora(build(), make_lora(size=0.5))
    merged = [sample(ModelMergeSimple().merge(each, other, 0.5)[0]) for each in (meant, model, stock(path))]
    assert error(merged[1], merged[0]) < 1.1 * error(merged[2], merged[0])


@pytest.mark.slow
def test_blocks_compile_whole(mixed):
    source, loaded = stock(mixed[0]), load(mixed[0].name)
    for model, eager in ((optimize(source), optimize(source)), (source, optimize(source)), (loaded, loaded)):
        whole = compiled(model, backend=BACKEND, fullgraph=True)
        assert error(sample(whole), sample(eager)) < 1e-5 and report(whole)["blocks_compiled"] == 6


def test_optimize_leaves_the_layers_that_an_earlier_node_has_moved(mixed):
    source = stock(mixed[0])
    block = source.model.diffusion_model.double_blocks[0]
    source.add_object_patch("diffusion_model.double_blocks.0", torch.nn.Sequential(block))
    model = optimize(source)
    assert model.model is source.model and "Move that node" in report(model)["optimize"]["choices"]["matmul"]["reason"]


def test_dynamic_vram(mixed, monkeypatch):
    """comfy-aimdo's native library and the card are simulated."""
    (path, meant), lora = mixed, make_lora()
    want, paging = sample(with_lora(meant, lora)), SimulatedPaging(monkeypatch)
    with monkeypatch.context() as loading:
        loading.setattr(comfy.memory_management, "aimdo_enabled", True)
        loading.setattr(management, "get_torch_device", lambda: CARD)
        loading.setattr(management, "unet_dtype", lambda **_: torch.float32)
        loading.setattr(management, "free_memory", lambda *_: None)
        models = load(path.name, matmul="off"), quantize(from_floats(load_file(path)), matmul="off")
    for model in models:
        paging.faults = 0
        assert model.is_dynamic() and error(sample(with_lora(model, lora)), want) < 1e-4 and paging.faults
        management.unload_all_models()


@pytest.mark.parametrize("prefix", ["", "model.diffusion_model.", "net."])
def test_what_the_stock_loader_ignores_is_no_fault(prefix, write):
    tensors, meant = comfy_tensors(floats(), "int8_convrot")
    strays = {
        "global_step": torch.tensor(5),
        "ema.weight": torch.ones(4, 4, dtype=torch.int64),
        "mtp.fc.weight": torch.ones(4, 4, dtype=torch.uint8),
        "mtp.fc.comfy_quant": note(format="int3_magic"),
        "img_in.weight_scale": torch.tensor(3.0),
        f"{LAYER}.weight_histogram": torch.ones(3),
    }
    halves = {key: tensors[key].half() for key in ("img_in.weight", "txt_in.bias")}
    path = write({prefix + key: value for key, value in (tensors | halves | strays).items()})
    stock(path)
    model = load(path.name)
    assert_same_codes(model, tensors, meant)
    assert "does not use" in report(model)["notes"][0]


@pytest.mark.parametrize("layer", [LAYER, "img_in", "guidance_in.in_layer"])
@pytest.mark.parametrize("columns", [1, 2])
def test_a_layer_in_an_unknown_format_is_refused_by_name(layer, columns, write):
    tensors = floats()
    codes = torch.ones(tensors[f"{layer}.weight"][:, ::columns].shape, dtype=torch.int8)
    path = write(tensors | {f"{layer}.weight": codes, f"{layer}.comfy_quant": note(format="int3_magic")})
    with pytest.raises(QuenchError, match=rf"{path.name}: {layer}\.weight has ComfyUI's format 'int3_magic'"):
        load(path.name)
