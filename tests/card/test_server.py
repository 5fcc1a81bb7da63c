"""A user's workflow on ComfyUI's own server, with a full-size Flux on the null card."""

import pytest

from support.null_card import Card, models
from support.server import node, workflow

pytestmark = pytest.mark.slow


def test_optimize_and_a_stock_lora(tmp_path):
    models.write_sparse(tmp_path / "models/diffusion_models/flux.safetensors", models.shapes("flux"))
    models.write_sparse(tmp_path / "models/loras/style.safetensors", models.lora_shapes("flux", rank=16))
    prompt = workflow(
        node("QuenchOptimize", goal="balanced"),
        node("LoraLoaderModelOnly", lora_name="style.safetensors", strength_model=0.8),
        loader=node("UNETLoader", unet_name="flux.safetensors", weight_dtype="default"),
        steps=4,
        size=1024,
    )
    prompt["text"] = node("RandomText", text="word " * 510, width=4096, pooled=768)
    with Card().server(tmp_path) as server:
        latent, report = server.results(server.run(prompt))
        log = server.log

    assert "DynamicVRAM support detected" in log and "cudaMallocAsync" in log and "Traceback" not in log
    assert latent.shape == (1, 16, 128, 128) and report["device"] == "cuda:0"
    assert report["source_bytes"] > 23e9 and report["bytes"] < 0.53 * report["source_bytes"]
    assert report["blocks_compiled"] == 19 + 38 and not report["blocks_eager"] and not report["recompiles"]
    packed = [layer for layer in report["layers"] if layer["kernel"] != "host"]
    assert len(packed) == 303 and all("lora" in layer for layer in packed)
    matmuls = [layer for layer in packed if "mod" not in layer["name"]]  # modulation has one row
    assert len(matmuls) == 228 and all("int8" in layer["kernel"] for layer in matmuls), report["kernels"]
    assert all("fused" in layer.get("fused", "") for layer in matmuls)
    assert {"fused_norm_modulation_quantize", "fused_gelu_quantize"} <= report["fused_kernels"].keys()
    assert report["cuda_graphs"]["without"] == {}
