"""QuenchCompile in process, with a backend that counts graphs. test_server.py has the real Inductor case."""

import pytest
import torch

from support import error
from support.models import FAMILIES, build, compiled, make_lora, quantize, report, sample, with_lora

# isort: split
import comfy.model_management as management
from comfy.patcher_extension import WrappersMP

from comfyui_quench import QuenchError
from support.graphs import BACKEND, calls, graphs, start_counting
from support.offload import limit_memory

# One for each block class, and one more where a block differs in what it holds or is given.
GRAPHS = {"flux": 3, "wan": 1, "sd15": 1, "sdxl": 1, "qwen": 2, "chroma": 2, "lumina2": 2, "zimage": 2}


@pytest.fixture(autouse=True)
def _fresh_compiler():
    start_counting()


def ours(model, **options):
    return compiled(model, **{"backend": BACKEND, "fullgraph": True} | options)


@pytest.mark.parametrize(
    ("family", "weights_dtype"),
    [("flux", "uint4"), ("wan", "int8")]
    + [pytest.param(f, "int8" if f != "wan" else "uint4", marks=pytest.mark.slow) for f in FAMILIES],
)
def test_seeds_loras_and_offload_compile_nothing(family, weights_dtype, monkeypatch):
    eager = quantize(build(family), weights_dtype)
    model = ours(eager)
    before = report(model)["graphs_compiled"]
    assert error(sample(model), sample(eager)) < 1e-5
    first = len(graphs)
    assert first == GRAPHS.get(family, first) == report(model)["graphs_compiled"] - before
    loras = [make_lora(family), make_lora(family, rank=1, only=".1."), make_lora(family, rank=16, only=".0.")]
    for share, lora, strength in zip((10, 10, 0.5, 0, 10), [*loras, *loras], (1, 0.5, -1, 1, 0), strict=False):
        limit_memory(monkeypatch, share)
        results = [sample(with_lora(each, lora, strength), seed=7) for each in (model, eager)]
        assert error(*results) < 1e-5
        management.unload_all_models()
        monkeypatch.undo()
    sample(ours(quantize(build(family), weights_dtype)), steps=3)
    result = report(model)
    assert len(graphs) == first and not result["recompiles"]
    assert result["blocks_compiled"] >= 3 and result["blocks_eager"] == []
    assert all(layer["kernel"] for layer in result["layers"])


@pytest.mark.parametrize("family", [f if f == "flux" else pytest.param(f, marks=pytest.mark.slow) for f in GRAPHS])
def test_prompts_cfg_and_sizes_compile_nothing(family):
    eager = quantize(build(family), matmul="off")
    model = ours(eager)
    sample(model, steps=1)
    changes = [{"tokens": n} for n in (2, 3, 7, 31, 32, 33, 64, 77, 128, 300)] + [{"cfg": 3.0}, {"batch": 3}]
    for change in changes + [{"size": size} for size in (12, 20, 24, 32, 40)]:
        assert error(sample(model, steps=1, **change), sample(eager, steps=1, **change)) < 1e-4, change
        assert len(graphs) == GRAPHS[family], (change, report(model)["recompiles"])


def test_a_float_model_with_offloaded_loras(monkeypatch):
    source, lora = build(), make_lora()
    model, expected = ours(source), sample(with_lora(source, lora))
    sample(model)
    management.unload_all_models()
    limit_memory(monkeypatch, 0.3)
    assert error(sample(with_lora(model, lora)), expected) < 1e-5
    assert len(graphs) == 2 and model.model.model_lowvram


def test_our_nodes_in_either_order():
    source = build()
    assert torch.equal(sample(ours(quantize(source))), sample(quantize(ours(source))))
    assert len(graphs) == 3


def test_projections_round_a_shared_input_once():
    sample(ours(quantize(build("wan"))))
    assert (calls(graphs[0], "quench.linear"), calls(graphs[0], "quench.quantize_rows")) == (10, 2)


@pytest.mark.parametrize("share", [10, 0.4])
def test_the_whole_model(share, monkeypatch):
    eager = with_lora(quantize(build(), "uint4"), make_lora())
    limit_memory(monkeypatch, share)
    model = ours(eager, scope="model")
    assert error(sample(model), sample(eager)) < 1e-5
    assert [calls(graph, "quench.linear") for graph in graphs] == [38]


def test_keys_and_applying_again():
    eager = quantize(build())
    model = ours(ours(eager, scope="model"), keys="single_blocks.[12], diffusion_model.final_layer", dynamic="false")
    assert error(sample(model), sample(eager)) < 1e-5
    assert (len(graphs), report(model)["blocks_compiled"]) == (2, 3)
    assert len(model.get_all_wrappers(WrappersMP.APPLY_MODEL)) == 1
    settings = {"backend": BACKEND, "options": None, "mode": None, "fullgraph": True, "dynamic": False}
    assert model.model_options["torch_compile_kwargs"] == settings
    assert "torch_compile_kwargs" not in eager.model_options


def test_the_report_names_the_guard_behind_a_recompile():
    model = ours(build(), keys="double_blocks", dynamic="false")
    sample(model)
    sample(model, tokens=41)
    [recompile] = report(model)["recompiles"]
    assert recompile["block"] == "double_blocks.0" and "size mismatch" in recompile["guard"]


def test_an_unknown_keyword_passes_through():
    source, seen = build(), []
    model = ours(quantize(source))
    block = model.model.diffusion_model.single_blocks[0]

    class Newer(type(block)):
        def forward(self, x, *args, novel=0.0, **kwargs):
            return super().forward(x, *args, **kwargs) + novel

    def call(args, extra):
        seen.append([block(args["img"].clone(), vec=args["vec"], pe=args["pe"], novel=n) for n in (0.0, 2.0)])
        return extra["original_block"](args)

    block.__class__ = Newer
    model.set_model_patch_replace(call, "dit", "single_block", 0)
    sample(model, steps=1)
    assert error(seen[0][1], seen[0][0] + 2) < 1e-6


def test_cancel_is_noticed_between_compiled_blocks():
    model, reached = ours(quantize(build())), []

    def cancel(args, extra):
        management.interrupt_current_processing()
        return args

    model.set_model_patch_replace(cancel, "dit", "double_block", 1)
    model.set_model_patch_replace(lambda args, extra: reached.append(1) or args, "dit", "single_block", 0)
    with pytest.raises(management.InterruptProcessingException):
        sample(model)
    assert not reached


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"keys": "double_block"}, "keys: 'double_block' names no module.*double_blocks"),
        ({"options": "{'a': 1}"}, "options: not valid JSON.*such as"),
        ({"options": '{"no_such": 1}'}, "options: .*no_such.*Remove or correct"),
        ({"backend": "nope"}, "backend: unknown value 'nope'.*inductor"),
    ],
)
def test_bad_input_names_the_field(options, message):
    with pytest.raises(QuenchError, match=message):
        compiled(build(), **options)


def test_a_missing_compiler_is_named_up_front(monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    with pytest.raises(QuenchError, match=r"needs a C\+\+ compiler, and no-such-compiler was not found\. Install"):
        compiled(build())


def test_a_missing_triton_leaves_blocks_eager_and_says_why(monkeypatch):
    """The device is simulated: only its backend's verdict on Triton."""
    monkeypatch.setattr("comfyui_quench.nodes.host.features.compile.check_device", lambda *_: "Triton is not installed")
    eager = quantize(build())
    model = compiled(eager)
    assert torch.equal(sample(model), sample(eager))
    assert [block["reason"] for block in report(model)["blocks_eager"]] == ["Triton is not installed"] * 6


def test_optional_compiling_falls_back_and_says_why():
    from comfyui_quench.compile.options import CompileOptions
    from comfyui_quench.nodes.host.features.compile import compile_model

    tries = []

    def broken(module, inputs):
        tries.append(module)
        raise OSError("Python.h is missing")

    source = build()
    model = compile_model(source, CompileOptions.parse(backend=broken), optional=True)
    for _ in range(2):
        assert torch.equal(sample(model), sample(source))
    reasons = [block["reason"] for block in report(model)["blocks_eager"]]
    assert len(tries) == 2 and len(reasons) == 6 and all("Python.h is missing" in reason for reason in reasons)
    with pytest.raises(QuenchError, match=r"Could not compile double_blocks\.0.*"):
        sample(compile_model(source, CompileOptions.parse(backend=broken)))


def test_a_patch_around_blocks_keeps_the_samplers_state_inside_a_whole_model():
    def scaled(args, extra):
        out = extra["original_block"](args)
        return out | {"img": out["img"] * (1 + args["transformer_options"].get("sigmas", 0))}

    source = build()
    source.set_model_patch_replace(scaled, "dit", "double_block", 1)
    assert error(sample(compiled(source, backend=BACKEND, scope="model")), sample(source)) < 1e-5
