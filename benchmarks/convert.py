"""Convert a generated Flux-shaped diffusers model with Quench and with sdnq, and load the results.

Both get the same type, groups, fp32 scales and float layers, and round to nearest. Every run is a new process, and
its time and memory count from after the imports. Memory is read from /proc, so this needs Linux.
"""

import argparse
import concurrent.futures
import json
import multiprocessing
import os
import shutil
import sys
import tempfile
import threading
import time
from pathlib import Path

import torch
from common import reset_peak, resident

from comfyui_quench.cli.bench.timing import table
from comfyui_quench.quant.checkpoint import open_checkpoint
from comfyui_quench.quant.checkpoint.convert import convert_to_file, convert_to_folder
from comfyui_quench.quant.options import QuantOptions
from comfyui_quench.quant.storage.tensorfile import total_bytes, write_tensors

GROUPS = {"int8": -1, "int6": -1, "uint4": 64}


def generate(folder, size):
    """Flux.1 with as many blocks as reach `size` bytes in bf16; narrower if one pair of blocks would be too much."""
    from diffusers import FluxTransformer2DModel

    for blocks in range(2, 1000):
        with torch.device("meta"):
            model = FluxTransformer2DModel(
                num_layers=blocks // 2, num_single_layers=blocks, num_attention_heads=24 if size > 2e9 else 8
            )
        shapes = {key: (tuple(value.shape), torch.bfloat16) for key, value in model.state_dict().items()}
        if total_bytes(shapes) >= size:
            break
    model.save_config(folder)
    noise = (0.02 * torch.randn(max(value.numel() for value in model.state_dict().values()) + len(shapes))).bfloat16()
    tensors = (
        (key, noise[n:][: value.numel()].view(value.shape)) for n, (key, value) in enumerate(model.state_dict().items())
    )
    with open(folder / "diffusion_pytorch_model.safetensors", "wb") as file:
        write_tensors(file, shapes, {"format": "pt"}, tensors)
    return total_bytes(shapes)


def measure(work):
    """Seconds, CPU seconds, and the rise of private and of all resident memory. Only the last has a kernel's peak."""
    reset_peak()
    private, everything, done = [resident("RssAnon")], resident("VmRSS"), threading.Event()

    def watch():
        while not done.wait(0.01):
            private.append(resident("RssAnon"))

    threading.Thread(target=watch, daemon=True).start()
    start, cpu = time.perf_counter(), time.process_time()
    work()
    times = time.perf_counter() - start, time.process_time() - cpu
    done.set()
    return *times, max(private) - private[0], resident("VmHWM") - everything


def with_quench(source, target, dtype):
    options = QuantOptions.parse(weights_dtype=dtype, group_size=GROUPS[dtype], hadamard=False)  # as sdnq
    convert = convert_to_file if target.suffix else convert_to_folder
    return measure(lambda: convert(open_checkpoint(source), target, options))


def with_sdnq(source, target, dtype, floats):
    os.environ["SDNQ_USE_TORCH_COMPILE"] = "0"
    import sdnq
    from diffusers import FluxTransformer2DModel

    def work():
        config = sdnq.SDNQConfig(dtype, group_size=GROUPS[dtype], modules_to_not_convert=floats, add_skip_keys=False)
        model = FluxTransformer2DModel.from_pretrained(source, quantization_config=config, torch_dtype=torch.bfloat16)
        sdnq.save_sdnq_model(model, str(target))

    return measure(work)


def load(path):
    def work():
        checkpoint = open_checkpoint(path)
        return {key: checkpoint.read(key) for key in checkpoint.entries}

    return measure(work)


def alone(function, *args):
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *args).result()


def compare(source, scratch, dtype):
    ours, file, theirs = scratch / "quench", scratch / "quench.safetensors", scratch / "sdnq"
    runs = {"Quench, SDNQ folder": (ours, alone(with_quench, source, ours, dtype))}
    runs["Quench, own file"] = file, alone(with_quench, source, file, dtype)
    floats = json.loads((ours / "quantization_config.json").read_text())["modules_to_not_convert"]
    runs["sdnq"] = theirs, alone(with_sdnq, source, theirs, dtype, floats)
    for name, (path, (seconds, cpu, private, _)) in runs.items():
        size = sum(entry.stored_bytes for entry in open_checkpoint(path).entries.values())
        loading, _, _, peak = alone(load, path)
        speed = runs["sdnq"][1][0] / seconds
        converting = [f"{seconds:.1f}", f"{cpu:.1f}", f"{speed:.2f}x", f"{private / 1e9:.2f}", f"{size / 1e9:.2f}"]
        yield [dtype, name, *converting, f"{loading:.1f}", f"{peak / size:.2f}x"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size-gb", type=float, default=4.0, help="of the float model, at least")
    parser.add_argument("--types", nargs="+", choices=GROUPS, default=["int8", "uint4"])
    parser.add_argument("--folder", help="for the files, which take three times the size (default: the temporary one)")
    args = parser.parse_args()
    if sys.platform != "linux":
        sys.exit("This benchmark reads its memory figures from /proc, and needs Linux.")
    rows = []
    with tempfile.TemporaryDirectory(dir=args.folder) as scratch:
        source, results = Path(scratch) / "float", Path(scratch) / "results"
        size = alone(generate, source, args.size_gb * 1e9)
        for dtype in args.types:
            rows += compare(source, results, dtype)
            shutil.rmtree(results)
    print(f"\n{size / 1e9:.2f} GB of bf16, torch {torch.__version__}, {torch.get_num_threads()} threads\n")
    converting = ["Type", "Converted by", "seconds", "CPU seconds", "speed against sdnq", "private GB", "result GB"]
    print(table([*converting, "Quench loads it: seconds", "peak RAM / result"], rows))


if __name__ == "__main__":
    main()
