"""The error of trained transformers in Quench, and in ComfyUI's own layers that have read Quench's export.

It needs ComfyUI (COMFYUI_PATH, or ~/comfy/ComfyUI), and runs on the CPU.
"""

import argparse
import copy
import fnmatch
import tempfile
from pathlib import Path

import torch
from comfy_formats import Judge
from common import import_host
from safetensors.torch import load_file
from trained import TRANSFORMERS

from comfyui_quench import gather, quantize
from comfyui_quench.cli.bench.timing import table
from comfyui_quench.quant.checkpoint import Entry
from comfyui_quench.quant.checkpoint.export import Export
from comfyui_quench.quant.packed import PackedWeight

SETTINGS = {
    "int8": {"matmul": "int8"},
    "w4a8": {"matmul": "int8", "weights_dtype": "w4a8"},
    "w4a8, calibrated": {"matmul": "int8", "weights_dtype": "w4a8", "calibration": True},
    "FP8": {"algorithm": "FP8"},
    "NVFP4": {"algorithm": "NVFP4"},
}


def exported(model, names, path):
    """Its tensors, as they come from the file."""
    weights = {}
    for name in names:
        layer = model.get_submodule(name)
        planes = layer.quench_fetch(torch.device("cpu"), torch.float32)[0].planes
        weights[f"{name}.weight"] = PackedWeight.from_planes(layer.quench_specs, planes)
    Export({key: Entry.of(weight) for key, weight in weights.items()}, adapt=True).write(path, {}, weights.get)
    return load_file(path)


def in_comfyui(trained, tensors):
    import comfy.ops

    config = argparse.Namespace(quant_config={"mixed_ops": True})
    operations = comfy.ops.pick_operations(torch.float32, torch.float32, torch.device("cpu"), model_config=config)
    model = copy.deepcopy(trained.network, {id(tensor): tensor for tensor in trained.network.parameters()})
    for name, layer in trained.layers.items():
        theirs = operations.Linear(layer.in_features, layer.out_features, layer.bias is not None)
        parts = {key.removeprefix(f"{name}."): part for key, part in tensors.items() if key.startswith(f"{name}.")}
        theirs.load_state_dict(parts | ({} if layer.bias is None else {"bias": layer.bias}))
        model.set_submodule(name, theirs)
    return model


def row(judge, title, calibration=False, **options):
    trained = judge.trained
    if calibration:
        with gather(trained.network) as options["calibration"]:
            trained.run(False)
    model = quantize(trained.network, **options)
    with tempfile.TemporaryDirectory() as folder:
        tensors = exported(model, trained.layers, path := Path(folder, "export.safetensors"))
        ours, theirs = judge.error(model), judge.error(in_comfyui(trained, tensors))
        bits = 8 * path.stat().st_size / judge.weights
    return [title, f"{bits:.2f}", f"{ours:.2%}", f"{theirs:.2%}", f"{theirs / ours:.3f}"]


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=TRANSFORMERS, default=["Flan-T5", "SmolLM2"])
    parser.add_argument("--only", nargs="+", metavar="GLOB", default=["*"], help="rows such as 'w4a8*'")
    parser.add_argument("--inputs", type=int, default=6, help="how many of the held-out inputs are judged")
    args = parser.parse_args()
    import_host(torch.device("cpu"))
    titles = [title for title in SETTINGS if any(fnmatch.fnmatch(title, glob) for glob in args.only)]
    for name in args.models:
        judge = Judge(TRANSFORMERS[name](torch.device("cpu")))
        del judge.calls[args.inputs :]
        rows = [row(judge, title, **SETTINGS[title]) for title in titles]
        print(f"\n{table([name, 'Bits in the file', 'In Quench', 'In ComfyUI', 'Ratio'], rows)}", flush=True)


if __name__ == "__main__":
    main()
