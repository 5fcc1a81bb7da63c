"""Peak RAM and time of Quench Load Model on a generated Flux, against the packed size and against the stock loader.

Each load runs in a new process, and counts resident memory above the level after the imports. That needs Linux, and
ComfyUI (COMFYUI_PATH, or ~/comfy/ComfyUI). The files are deleted afterwards.

Times are CPU seconds, with the file in the page cache. The stock loader only maps a file, and reads the weights when
it copies them to the device. So it is timed with one such copy, to RAM; its time before that is shown too.
"""

import argparse
import json
import math
import sys
import tempfile
import time
from pathlib import Path

import torch
from common import import_host, in_a_new_process, reset_peak, resident

from comfyui_quench.cli.bench.timing import table
from comfyui_quench.quant.storage.tensorfile import write_tensors

BOUND, TIME_BOUND = 1.1, 1.5
CASES = {
    "SDNQ folder, int8": ("sdnq", {}),
    "Quench file, int8": ("saved.safetensors", {}),
    "bf16 folder, quantized to int8 while it is read": ("float", {"weights_dtype": "int8"}),
    "ComfyUI's int8": ("int8.safetensors", {}),
    "ComfyUI's W4A8": ("w4a8.safetensors", {}),
}
PEERS = {f"{case}, Load Diffusion Model": case for case in CASES if case.startswith("ComfyUI")}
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


def write_comfy_flux(path, gigabytes, grid):
    """With ComfyUI's keys, and the blocks in its rotated int8 or, with `grid`, its W4A8."""
    width = 3072 if gigabytes >= 2 else 1024
    blocks = math.ceil(gigabytes * 1e9 / (66 * width**2 * (9 / 16 if grid else 1)))
    layers = {"img_in": (width, 64), "txt_in": (width, 4096), "final_layer.linear": (64, width)}
    layers["final_layer.adaLN_modulation.1"] = (2 * width, width)
    for name, inputs in (("time_in", 256), ("vector_in", 768)):
        layers |= {f"{name}.in_layer": (width, inputs), f"{name}.out_layer": (width, width)}
    double = {"mod.lin": (6, 1), "attn.qkv": (3, 1), "attn.proj": (1, 1), "mlp.0": (4, 1), "mlp.2": (1, 4)}
    single = {"modulation.lin": (3, 1), "linear1": (7, 1), "linear2": (1, 5)}
    stems = {f"double_blocks.{n}.{side}_": (double, "attn.norm") for n in range(blocks) for side in ("img", "txt")}
    stems |= {f"single_blocks.{n}.": (single, "norm") for n in range(2 * blocks)}
    note = json.dumps({"format": "asym_w4a8_int8" if grid else "int8_tensorwise", "convrot": True}).encode()
    shapes = {f"{name}.weight": (shape, torch.bfloat16) for name, shape in layers.items()}
    for stem, (block, norm) in stems.items():
        shapes |= {f"{stem}{norm}.{name}_norm.weight": ((128,), torch.bfloat16) for name in ("query", "key")}
        for name, sides in block.items():
            rows, columns = layers[stem + name] = sides[0] * width, sides[1] * width
            parts = {"weight": ((rows, columns // (1 + grid)), torch.int8), "comfy_quant": ((len(note),), torch.uint8)}
            if grid:
                parts["weight_s_rel"] = (rows, columns // 16), torch.float8_e4m3fn
                parts |= {"weight_s_channel": ((rows,), torch.float32), "weight_codebook": ((16,), torch.float32)}
            else:
                parts["weight_scale"] = (rows, 1), torch.float32
            shapes |= {f"{stem}{name}.{part}": shape for part, shape in parts.items()}
    shapes |= {f"{name}.bias": (shape[:1], torch.bfloat16) for name, shape in layers.items()}
    noise = torch.randn(max(map(math.prod, layers.values()))).mul_(30).clamp_(-127, 127)
    pools = {dtype: noise.to(dtype) for dtype in (torch.int8, torch.bfloat16, torch.float8_e4m3fn)}
    pools |= {torch.float32: noise / 1e6, torch.uint8: torch.tensor(list(note), dtype=torch.uint8)}
    tensors = ((name, pools[dtype][: math.prod(shape)].view(shape)) for name, (shape, dtype) in shapes.items())
    with open(path, "wb") as file:
        write_tensors(file, shapes, {}, tensors)


@torch.inference_mode()
def measure(folder, case):
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    import_host(device, bf16_unet=True)  # as on a GPU; a CPU would widen the float layers
    import comfy.sd
    import folder_paths

    import comfyui_quench.nodes.host.files.save  # noqa: F401
    from comfyui_quench.nodes import QuenchLoadModel, QuenchQuantize, QuenchSaveModel

    folder_paths.add_model_folder_path("diffusion_models", str(folder), is_default=True)
    folder_paths.set_output_directory(str(folder))
    reset_peak()
    before, start, mapped = resident("VmRSS"), time.process_time(), None
    if case in PEERS:
        model = comfy.sd.load_diffusion_model(str(folder / CASES[PEERS[case]][0]))
        mapped = time.process_time() - start
        for weight in model.model.parameters():
            if hasattr(weight, "_qdata"):
                weight._qdata, weight._params = weight._qdata.clone(), weight._params.clone()
    elif case == STOCK:
        floats = comfy.sd.load_diffusion_model(str(folder / "float" / "diffusion_pytorch_model.safetensors"))
        model = QuenchQuantize.execute(floats).result[0]
    else:
        model = QuenchLoadModel.execute(CASES[case][0], **CASES[case][1]).result[0]
    seconds = time.process_time() - start
    print(json.dumps([model.model_size(), resident("VmHWM") - before, seconds, mapped]))
    if case == next(iter(CASES)):
        QuenchSaveModel.execute(model, "saved")
        (folder / "saved_00001_.safetensors").rename(folder / "saved.safetensors")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size-gb", type=float, default=4.0, help="the least size of the packed file")
    parser.add_argument("--folder", help="where to write, with six times that size free; default: the temporary folder")
    parser.add_argument("--stock", action="store_true", help="also the stock loader, which needs the float model's RAM")
    parser.add_argument("--comfy-only", action="store_true", help="only the files in ComfyUI's formats")
    parser.add_argument("--repeats", type=int, default=3, help="loads of each ComfyUI file; the fastest counts")
    parser.add_argument("--case", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if sys.platform != "linux":
        sys.exit("This needs Linux.")
    if not args.size_gb > 0 or args.repeats < 1:
        parser.error("--size-gb and --repeats must be above 0")
    if args.case:
        return measure(Path(args.folder), args.case)
    results = {}
    with tempfile.TemporaryDirectory(prefix="quench-load-", dir=args.folder) as folder:
        for name in ("sdnq", "float") if not args.comfy_only else ():
            write_flux(Path(folder, name), args.size_gb, packed=name == "sdnq")
        for name in ("int8", "w4a8"):
            write_comfy_flux(Path(folder, f"{name}.safetensors"), args.size_gb, grid=name == "w4a8")
        others = (
            [] if args.comfy_only else [*(case for case in CASES if case not in PEERS.values()), *[STOCK] * args.stock]
        )
        for case in others + [case for peer, ours in PEERS.items() for case in (ours, peer) * args.repeats]:
            run = in_a_new_process(case, __file__, "--case", case, "--folder", folder)
            results[case] = min(run, results.get(case, run), key=lambda each: each[2])
    rows = [
        [case, f"{size / 1e9:.2f}", f"{peak / size:.2f}x", f"{seconds:.2f}", f"{mapped:.2f}" if mapped else ""]
        for case, (size, peak, seconds, mapped) in results.items()
    ]
    print(table(["Source", "Packed GB", "Peak / packed", "Seconds", "Before the copy"], rows))
    worst = max(peak / size for case, (size, peak, *_) in results.items() if case in CASES)
    slowest = max(results[ours][2] / results[peer][2] for peer, ours in PEERS.items())
    print(f"\nQuench Load Model peaks at {worst:.2f}x the packed size. The bound, from 4 GB up, is {BOUND}x.")
    print(f"It takes at most {slowest:.2f}x the stock loader's time. The bound is {TIME_BOUND}x.")
    sys.exit(args.size_gb >= 4 and (worst >= BOUND or slowest > TIME_BOUND))


if __name__ == "__main__":
    main()
