"""Peak RAM and time of Quench Load Model on a generated Flux, against the packed size and against the stock loader.

Each load runs in a new process, and counts resident memory above the level after the imports. That needs Linux, and
ComfyUI (COMFYUI_PATH, or ~/comfy/ComfyUI). The files are deleted afterwards.
"""

import argparse
import json
import math
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

from comfyui_quench.cli.bench_timing import table
from comfyui_quench.quant.checkpoint.tensorfile import write_tensors

BOUND = 1.2
CASES = {
    "SDNQ folder, int8": ("sdnq", {}),
    "Quench file, int8": ("saved.safetensors", {}),
    "bf16 folder, quantized to int8 while it is read": ("float", {"weights_dtype": "int8"}),
}
STOCK = "bf16 folder, Load Diffusion Model and then Quench Quantize"


def flux_layers(width, blocks):
    """The linear layers of a diffusers Flux with half as many double blocks as single ones, and its norms."""
    layers = {"x_embedder": (1, 64), "context_embedder": (1, 4096), "norm_out.linear": (2, width)}
    for name, inputs in (("timestep_embedder", 256), ("text_embedder", 768)):
        layers |= {f"time_text_embed.{name}.linear_1": (1, inputs), f"time_text_embed.{name}.linear_2": (1, width)}
    double = dict.fromkeys(("to_q", "to_k", "to_v", "to_out.0", "to_add_out", *(f"add_{x}_proj" for x in "qkv")), 1)
    double = {f"attn.{name}": (1, width) for name in double}
    for side in ("", "_context"):
        double |= {
            f"norm1{side}.linear": (6, width),
            f"ff{side}.net.0.proj": (4, width),
            f"ff{side}.net.2": (1, 4 * width),
        }
    single = {f"attn.to_{x}": (1, width) for x in "qkv"}
    single |= {"norm.linear": (3, width), "proj_mlp": (4, width), "proj_out": (1, 5 * width)}
    norms = []
    for path, count, block, extra in (
        ("transformer_blocks", blocks, double, ("added_q", "added_k")),
        ("single_transformer_blocks", 2 * blocks, single, ()),
    ):
        layers |= {f"{path}.{n}.{name}": shape for n in range(count) for name, shape in block.items()}
        norms += [f"{path}.{n}.attn.norm_{name}.weight" for n in range(count) for name in ("q", "k", *extra)]
    return {name: (rows * width, inputs) for name, (rows, inputs) in layers.items()} | {"proj_out": (64, width)}, norms


def write_flux(folder, gigabytes, packed):
    """Random weights, one tensor at a time. `packed` writes the blocks as SDNQ's row-wise int8."""
    width = 3072 if gigabytes >= 2 else 1024
    layers, norms = flux_layers(width, math.ceil(gigabytes * 1e9 / (66 * width**2)))
    shapes = dict.fromkeys(norms, ((128,), torch.bfloat16))
    for name, shape in layers.items():
        codes = packed and "blocks" in name
        shapes |= {f"{name}.weight": (shape, torch.int8 if codes else torch.bfloat16)}
        shapes |= {f"{name}.bias": (shape[:1], torch.bfloat16)}
        shapes |= {f"{name}.scale": ((shape[0], 1), torch.float32)} if codes else {}
    noise = torch.randn(max(map(math.prod, layers.values()))).mul_(30).clamp_(-127, 127)
    pools = {dtype: noise.to(dtype) for dtype in (torch.int8, torch.bfloat16)} | {torch.float32: noise / 1e6}
    tensors = ((name, pools[dtype][: math.prod(shape)].view(shape)) for name, (shape, dtype) in shapes.items())
    folder.mkdir()
    with open(folder / "diffusion_pytorch_model.safetensors", "wb") as file:
        write_tensors(file, shapes, {}, tensors)
    config = {"_class_name": "FluxTransformer2DModel"}
    config |= {"quantization_config": {"quant_method": "sdnq", "sdnq_version": "0.3.0"}} if packed else {}
    (folder / "config.json").write_text(json.dumps(config))


def resident(field):
    return 1024 * int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1])


@torch.inference_mode()
def measure(host, folder, case):
    sys.path.insert(0, str(host))
    import comfy.cli_args

    comfy.cli_args.args.cpu = not torch.cuda.is_available()
    comfy.cli_args.args.bf16_unet = True  # as on a GPU; a CPU would widen the float layers
    import comfy.sd
    import folder_paths

    import comfyui_quench.nodes.host.files.save  # noqa: F401
    from comfyui_quench.nodes import QuenchLoadModel, QuenchQuantize, QuenchSaveModel

    folder_paths.add_model_folder_path("diffusion_models", str(folder), is_default=True)
    folder_paths.set_output_directory(str(folder))
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before, start = resident("VmRSS"), time.perf_counter()
    if case == STOCK:
        floats = comfy.sd.load_diffusion_model(str(folder / "float" / "diffusion_pytorch_model.safetensors"))
        model = QuenchQuantize.execute(floats).result[0]
    else:
        model = QuenchLoadModel.execute(CASES[case][0], **CASES[case][1]).result[0]
    print(json.dumps([model.model_size(), resident("VmHWM") - before, time.perf_counter() - start]))
    if case == next(iter(CASES)):
        QuenchSaveModel.execute(model, "saved")
        (folder / "saved_00001_.safetensors").rename(folder / "saved.safetensors")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size-gb", type=float, default=4.0, help="the least size of the packed file")
    parser.add_argument(
        "--folder", help="where to write, with four times that size free; default: the temporary folder"
    )
    parser.add_argument("--stock", action="store_true", help="also the stock loader, which needs the float model's RAM")
    parser.add_argument("--case", help=argparse.SUPPRESS)
    args = parser.parse_args()
    host = Path(os.environ.get("COMFYUI_PATH") or Path.home() / "comfy" / "ComfyUI")
    if sys.platform != "linux" or not (host / "comfy" / "sd.py").is_file():
        sys.exit("This needs Linux and ComfyUI: set COMFYUI_PATH, or install it at ~/comfy/ComfyUI.")
    if not args.size_gb > 0:
        parser.error("--size-gb must be above 0")
    if args.case:
        return measure(host, Path(args.folder), args.case)
    rows, worst = [], 0.0
    with tempfile.TemporaryDirectory(prefix="quench-load-", dir=args.folder) as folder:
        for name in ("sdnq", "float"):
            write_flux(Path(folder, name), args.size_gb, packed=name == "sdnq")
        for case in [*CASES, *[STOCK] * args.stock]:
            run = subprocess.run([sys.executable, __file__, "--case", case, "--folder", folder], capture_output=True)
            if run.returncode:
                sys.exit(f"{case} failed with code {run.returncode}:\n{run.stderr.decode(errors='replace')}")
            size, peak, seconds = json.loads(run.stdout.splitlines()[-1])
            rows.append([case, f"{size / 1e9:.2f}", f"{peak / 1e9:.2f}", f"{peak / size:.2f}x", f"{seconds:.1f}"])
            worst = max(worst, 0.0 if case == STOCK else peak / size)
    print(table(["Source", "Packed GB", "Peak GB", "Peak / packed", "Seconds"], rows))
    print(f"\nQuench Load Model peaks at {worst:.2f}x the packed size. The bound, from 4 GB up, is {BOUND}x.")
    sys.exit(args.size_gb >= 4 and worst >= BOUND)


if __name__ == "__main__":
    main()
