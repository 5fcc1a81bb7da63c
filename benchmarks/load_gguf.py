"""Peak RAM and CPU time of Quench Load Model on a generated Flux in each GGUF type, beside the gguf package's decoding.

Each load runs in a new process, and counts resident memory above the level after the imports. That needs Linux, and
ComfyUI (COMFYUI_PATH, or ~/comfy/ComfyUI). The file is in the page cache, and is deleted afterwards.
"""

import argparse
import json
import math
import sys
import tempfile
import time
from pathlib import Path

import gguf
import numpy as np
import torch
from common import import_host, in_a_new_process, reset_peak, resident
from load import flux_layers

from comfyui_quench.cli.bench.timing import table

TYPES = ("Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K")
WIDTH = 1024


def write_flux(path, kind, gigabytes):
    """Random blocks, whose bytes are small enough to be finite as scales."""
    block, size = gguf.GGML_QUANT_SIZES[kind]
    layers, norms = flux_layers(WIDTH, math.ceil(gigabytes * 1e9 * block / size / (66 * WIDTH**2)))
    noise = np.random.default_rng(0).integers(0, 32, 2 * max(map(math.prod, layers.values())), np.uint8)
    writer = gguf.GGUFWriter(path, "flux")
    for name in norms:
        writer.add_tensor(name, np.ones(128, np.float32))
    for name, (rows, columns) in layers.items():
        stored = kind if "blocks" in name else gguf.GGMLQuantizationType.BF16
        shape = gguf.quants.quant_shape_to_byte_shape((rows, columns), stored)
        writer.add_tensor(f"{name}.weight", noise[: math.prod(shape)].reshape(shape), raw_dtype=stored)
        writer.add_tensor(f"{name}.bias", np.zeros(rows, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


@torch.inference_mode()
def measure(path):
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    import_host(device, bf16_unet=True)  # as on a GPU; a CPU would widen the float layers
    import folder_paths

    import comfyui_quench.nodes.host.files.load  # noqa: F401
    from comfyui_quench.nodes import QuenchLoadModel

    folder_paths.add_model_folder_path("diffusion_models", str(path.parent), is_default=True)
    reset_peak()
    before, start = resident("VmRSS"), time.process_time()
    size = QuenchLoadModel.execute(path.name).result[0].model_size()
    peak, loaded = resident("VmHWM") - before, time.process_time()
    for tensor in gguf.GGUFReader(path).tensors:
        gguf.quants.dequantize(tensor.data, tensor.tensor_type)
    print(json.dumps([size, peak, loaded - start, time.process_time() - loaded]))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("types", nargs="*", metavar="TYPE", default=["Q8_0", "Q4_0", "Q4_K", "Q5_K", "Q6_K"])
    parser.add_argument("--size-gb", type=float, default=0.5, help="the least size of each file")
    parser.add_argument("--file", type=Path, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if sys.platform != "linux":
        sys.exit("This needs Linux.")
    if not args.size_gb > 0 or set(args.types) - set(TYPES):
        parser.error(f"--size-gb must be above 0, and the types among {', '.join(TYPES)}")
    if args.file:
        return measure(args.file)
    rows = []
    for name in args.types:
        with tempfile.TemporaryDirectory(prefix="quench-gguf-") as folder:
            write_flux(path := Path(folder, "flux.gguf"), gguf.GGMLQuantizationType[name], args.size_gb)
            size, peak, *seconds = in_a_new_process(name, __file__, "--file", path)
            sizes = [f"{value / 1e6:.0f}" for value in (path.stat().st_size, size)]
            rows.append([name, *sizes, f"{peak / size:.2f}x", *(f"{value:.1f}" for value in seconds)])
    print(table(["Type", "File MB", "Model MB", "Peak / model", "Load, CPU s", "gguf decoding, CPU s"], rows))


if __name__ == "__main__":
    main()
