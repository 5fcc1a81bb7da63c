"""Others' formats on the null card, where a launch or a wait that they add would show."""

import pytest
import torch

from support.null_card import Card, device, on_null_card

pytestmark = pytest.mark.slow


@on_null_card()
def test_optimize_takes_over_comfyuis_int8():
    from support.null_card import models

    source = models.load("flux", depth=5, host_int8=True)
    stock, run = models.observe(source), models.observe(model := models.optimized(source))
    lora = models.observe(models.with_lora(model))
    assert run.report["optimize"]["choices"]["weights"]["value"] == "kept"
    assert run.report["bytes"] <= stock.report["bytes"] and run.paged_bytes <= stock.paged_bytes
    assert sum(run.report["fused_kernels"].values()) == 50
    for each in (run, lora):
        assert each.steady.graph_launches == 10 and each.steady.waits == 0 and not each.report["blocks_eager"]
    assert lora.report["graphs_compiled"] == run.report["graphs_compiled"]
    assert models.observe(source).steady.launches == stock.steady.launches


@on_null_card(host=False)
def test_coded_scales_and_grids_run_on_our_kernels_alone():
    from comfyui_quench.kernels import ops
    from comfyui_quench.kernels.spec import dump_specs
    from support.formats import random_weight

    for name, decodes in {"w4a8": 0, "w6a8": 0, "Q6_K": 1, "Q4_K": 2}.items():
        weight = random_weight(name, (512, 1024)).to("cuda")
        for rows in (1, 1024):
            x = torch.empty(rows, 1024, dtype=torch.bfloat16, device="cuda")
            for _ in range(4):
                with device.recording() as log, torch.inference_mode():
                    ops.call_linear(x, [], weight.planes, None, None, dump_specs(weight.specs), "int8", "")
            assert log.count("decode_kernel") == decodes and log.count("matmul_kernel|weight_only_kernel") == 1
            assert log.waits == log.count("aten") == 0, (name, log.launches)


@pytest.mark.parametrize(("sm", "kernel"), [(89, "int4_kitchen_linear"), (90, "int8_")])
def test_optimize_runs_w4a4_on_comfyuis_kernel_where_the_card_multiplies_in_4_bits(sm, kernel):
    stock, run = Card(sm=sm).run(with_a_w4a4_layer)
    (found,) = run.report["kernels"].keys() - {"host"}
    assert found.startswith(kernel) and not run.report["blocks_eager"] and run.steady.waits == 0
    if sm == 89:
        assert run.steady.count("kitchen.*int4") == stock.steady.count("kitchen.*int4") > 0


def with_a_w4a4_layer():
    import comfy.sd

    from comfyui_quench.quant.checkpoint.comfy.read import note_tensor
    from support.null_card import models

    tensors = {key: torch.empty(shape, dtype=torch.bfloat16) for key, shape in models.shapes("flux", 1).items()}
    tensors |= {
        "single_blocks.0.linear1.weight": torch.empty(21504, 1536, dtype=torch.int8),
        "single_blocks.0.linear1.weight_scale": torch.ones(21504),
        "single_blocks.0.linear1.comfy_quant": note_tensor({"format": "convrot_w4a4"}),
    }
    source = comfy.sd.load_diffusion_model_state_dict(tensors)
    source.set_attachments(models.__name__, ("flux", 1))
    return models.observe(source), models.observe(models.optimized(source))
