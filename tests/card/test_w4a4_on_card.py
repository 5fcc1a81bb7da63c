"""W4A4_SVD at Flux's widths on null cards of each generation."""

import functools

import pytest

from support.null_card import Card, device, models, on_null_card

# isort: split
import folder_paths

from comfyui_quench.nodes import QuenchCompile, QuenchLoadModel, QuenchOffload, QuenchSaveModel, QuenchStepCache

pytestmark = pytest.mark.slow

DEPTH = 3
MATMUL = "kitchen_svdquant_scaled_mm_w4a4"


def count(run, kernel):
    return sum(layers for name, layers in run.report["kernels"].items() if name.startswith(kernel))


@functools.cache
@on_null_card(sm=89)
def runs():
    source = models.load("flux", DEPTH)
    eager = models.in_four_bits(source)
    found = {"stock": models.observe(models.load("flux", DEPTH, host_int8=True)), "eager": models.observe(eager)}
    found["compiled"] = models.observe(model := models.optimized(eager))
    found["lora"] = models.observe(models.with_lora(model))
    found["another size"] = models.observe(model, latent=(16, 96, 112), tokens=300)
    found["offload"] = models.observe(QuenchOffload.execute(models.with_lora(model), resident_blocks=1).result[0])
    found["step cache"] = models.observe(QuenchStepCache.execute(model).result[0])
    return found


@pytest.mark.parametrize("case", ["eager", "compiled", "lora", "another size", "offload"])
def test_ada_runs_comfy_kitchens_matmul_after_one_step_of_ours(case):
    run, stock = runs()[case], runs()["stock"]
    layers, share = count(run, "int4_kitchen"), run.report["four_bits"]
    assert run.steady.count(MATMUL) == run.steady.count("int4_quantize_kernel") == layers >= 8 * DEPTH
    assert share["share"] > 0.9 and not share["emulated"] and count(run, "int8")
    assert run.steady.waits == 0 and not run.report["blocks_eager"]
    assert run.report["bytes"] < 0.65 * stock.report["bytes"]


def test_a_lora_needs_no_new_graph_and_cuda_graphs_serve_it():
    plain, lora = runs()["compiled"], runs()["lora"]
    assert lora.report["graphs_compiled"] == plain.report["graphs_compiled"] <= 3
    assert {layer["lora"] for layer in lora.report["layers"] if "lora" in layer} == {"side_branch"}
    assert plain.steady.graph_launches == lora.steady.graph_launches == 2 * DEPTH


def test_offload_streams_and_the_step_cache_runs():
    assert runs()["offload"].steady.uploaded_bytes > 1e8
    assert runs()["step cache"].steps[0].count(MATMUL) and runs()["step cache"].report["step_cache"]


def one_pair(**options):
    return models.observe(models.in_four_bits(models.load("flux", 1), **options))


@pytest.mark.parametrize(
    ("sm", "matmul", "kernel"),
    [(86, "auto", "int4_kitchen"), (120, "auto", "nvfp4_"), (90, "auto", None), (90, "int4", "int4_torch")],
)
def test_each_card_gets_its_best(sm, matmul, kernel):
    run = Card(sm=sm).run(one_pair, matmul=matmul)
    found = run.report["four_bits"]
    assert found["emulated"] == (matmul == "int4") and run.steady.waits == 0
    assert found["share"] > 0.9 and count(run, kernel) >= 8 if kernel else found["share"] == 0
    assert kernel or count(run, "int8") == 10


def without_triton():
    from comfyui_quench.kernels import gpu

    gpu.triton_problem = lambda device: gpu.probe.Problem("Triton is not installed", "Install it")
    return one_pair()


def test_without_triton_comfy_kitchen_quantizes_too():
    run = Card(sm=86).run(without_triton)
    assert run.steady.count(MATMUL) == run.steady.count("kitchen_svdquant_quantize") == count(run, "int4") >= 8


def saved_and_packaged(folder, first):
    folder_paths.user_directory = folder_paths.output_directory = str(folder)
    folder_paths.add_model_folder_path("diffusion_models", str(folder))
    if first:
        QuenchSaveModel.execute(models.in_four_bits(zeroed(models.load("flux", 1))), filename_prefix="w4a4")
    model = QuenchLoadModel.execute(next(folder.glob("w4a4*")).name).result[0]
    model.set_attachments(models.__name__, ("flux", 1))
    model = QuenchCompile.execute(model, save_packages=True, strict_packages=True).result[0]
    with device.busy():
        return models.observe(model if first else models.with_lora(model))


def zeroed(model):
    for tensor in model.model.parameters():
        tensor.data.zero_()
    return model


def test_a_saved_model_runs_from_saved_packages_after_a_restart(tmp_path):
    card = Card(sm=89, env={"QUENCH_CACHE_DIR": tmp_path / "cache"})
    first, second = (card.run(saved_and_packaged, tmp_path, first) for first in (True, False))
    assert first.report["packages_built"] == second.report["packages_loaded"] == 2
    assert second.report["graphs_compiled"] == 0 and second.steady.count(MATMUL) == first.steady.count(MATMUL) >= 8
