"""Time to the first result, and steady steps, beside the stock TorchCompileModel.

The model is ComfyUI's Flux at full depth (19 + 38 blocks) and small width, in float32 with random weights. Each first
result is from a new process. Steady steps are taken in turns in one process, as processes differ by more than they do.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from common import import_host

from comfyui_quench.cli.bench.timing import relative_error, table

# name: how it is compiled, the Inductor cache that it starts with, and whether a C++ compiler is at hand
ROWS = {
    "eager": ("eager", "eager", True),
    "stock, cold": ("stock", "stock", True),
    "stock, warm cache": ("stock", "stock", True),
    "Quench, cold": ("blocks", "blocks", True),
    "Quench, warm cache": ("blocks", "blocks", True),
    "Quench, building packages": ("packages", "building", True),
    "Quench, from packages": ("packages", "empty", False),
    "steady": ("steady", "stock", True),
}
RESTARTS = ("eager", "stock, warm cache", "Quench, from packages")  # short, and so noisy: each is the median of three
WAYS = {"eager": "eager", "stock": "stock", "blocks": "Quench", "packages": "Quench, from packages"}


def flux(width, doubles=19, singles=38, dtype=torch.float32, device="cpu"):
    import comfy.model_patcher
    import comfy.supported_models

    config = comfy.supported_models.Flux(
        dict(image_model="flux", in_channels=16, out_channels=16, patch_size=2, hidden_size=width, mlp_ratio=4.0)
        | dict(num_heads=width // 128, context_in_dim=1024, vec_in_dim=768, depth=doubles, depth_single_blocks=singles)
        | dict(axes_dim=[16, 56, 56], theta=10000, qkv_bias=True, guidance_embed=True, txt_ids_dims=[])
    )
    config.set_inference_dtype(dtype, None)
    model = config.get_model({}, device=torch.device("cpu"))
    for parameter in model.parameters():
        parameter.normal_(std=0.3 * parameter[0].numel() ** -0.5 if parameter.ndim > 1 else 0.1)
    return comfy.model_patcher.ModelPatcher(model, torch.device(device), torch.device("cpu"))


@torch.inference_mode()
def measure(way, args):
    import_host(torch.device("cpu"))
    import comfy.sample
    import folder_paths
    from comfy_extras.nodes_torch_compile import TorchCompileModel

    from comfyui_quench.nodes import QuenchCompile

    folder_paths.set_user_directory(str(args.folder / "user"))
    torch.manual_seed(0)
    model, latent = flux(args.width), torch.zeros(1, 16, args.size // 8, args.size // 8)
    noise, prompt = torch.randn_like(latent), [[torch.randn(1, 256, 1024), {"pooled_output": torch.randn(1, 768)}]]

    def prepare(way):
        if way in ("eager", "stock"):
            return model if way == "eager" else TorchCompileModel.execute(model, "inductor").result[0]
        packages = way == "packages"
        return QuenchCompile.execute(model, save_packages=packages, strict_packages=packages).result[0]

    def step(make):
        start = time.perf_counter()
        result = comfy.sample.sample(
            make(), noise, 1, 1.0, "euler", "simple", prompt, prompt, latent, disable_pbar=True
        )
        return time.perf_counter() - start, (result - noise).flatten()[:4096].tolist()

    if way == "steady":
        models = {way: prepare(way) for way in WAYS}
        rounds = [{way: step(lambda way=way: models[way])[0] for way in WAYS} for _ in range(args.rounds + 1)]
        found = {way: statistics.median(times[way] for times in rounds[1:]) for way in WAYS}
    else:
        found = step(lambda: prepare(way))
    (args.folder / "result.json").write_text(json.dumps(found))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--width", type=int, default=256)
    parser.add_argument("--size", type=int, default=512, help="of the image, in pixels")
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--way", help=argparse.SUPPRESS)
    parser.add_argument("--folder", type=Path, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.way:
        return measure(args.way, args)
    runs = {name: [] for name in ROWS}
    with tempfile.TemporaryDirectory() as folder:
        for name in (*ROWS, *RESTARTS, *RESTARTS):
            way, cache, compiler = ROWS[name]
            # Inductor keeps its precompiled headers in the temporary folder, whatever its cache folder is.
            (scratch := Path(folder, cache)).mkdir(exist_ok=True)
            env = {"TORCHINDUCTOR_CACHE_DIR": str(scratch / "inductor"), "TMPDIR": str(scratch)}
            env |= {} if compiler else {"CXX": "no-compiler"}
            command = [sys.executable, __file__, *sys.argv[1:], "--way", way, "--folder", folder]
            subprocess.run(command, env=os.environ | env, check=True)
            runs[name].append(json.loads(Path(folder, "result.json").read_text()))
            print(f"{name}: done", file=sys.stderr)
    (steady,), exact = runs.pop("steady"), torch.tensor(runs["eager"][0][1])
    results = {name: statistics.median_low(found) for name, found in runs.items()}
    rows = [
        [name, f"{first:.1f}", f"{relative_error(torch.tensor(out), exact):.0e}"]
        for name, (first, out) in results.items()
    ]
    print(table(["", "first result, s", "error"], rows), end="\n\n")
    rows = [[WAYS[way], f"{seconds:.3f}", f"{steady['stock'] / seconds:.2f}x"] for way, seconds in steady.items()]
    print(table(["", "steady step, s", "against stock"], rows))


if __name__ == "__main__":
    main()
