"""Each algorithm's output error on the linear layers of a trained model, with inputs that calibration did not see.

Activations are rounded as on a card that has the algorithm's instruction: the reference kernels do that on any device.
"""

import argparse
import statistics

import peers
import torch
from trained import MODELS

from comfyui_quench.cli.bench.timing import relative_error, table
from comfyui_quench.kernels import ops
from comfyui_quench.kernels.algorithms import TABLE
from comfyui_quench.kernels.spec import dump_specs
from comfyui_quench.quant.algorithms import algorithm_spec
from comfyui_quench.quant.calibration import MEMORY_GB, gather
from comfyui_quench.quant.fit import fit
from comfyui_quench.quant.formats import make_spec
from comfyui_quench.quant.layers import layer_kind

PLAIN = {"int8, no smoothing": ("int8", -1), "uint4 in groups of 128, no AWQ": ("uint4", 128)}


def errors(name, effort, weight, stats, x):
    """Bits per weight, and the error with each kind of activations."""
    shape = tuple(weight.shape)
    if name in PLAIN:
        packed, kinds = fit(weight, [make_spec(shape, "linear", *PLAIN[name])]), ("int8",)
    else:
        packed = fit(weight, [algorithm_spec(name, shape, "linear")[0]], effort=effort, stats=stats)
        kinds = TABLE[name].activations
    expected, specs = x @ weight.t(), dump_specs(packed.specs)
    outputs = {kind: ops.linear(x, [], packed.planes, None, None, specs, kind, "") for kind in ("float", *kinds)}
    return packed.nbytes, {kind: relative_error(out, expected) for kind, out in outputs.items()}


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--model", choices=("ViT", "T5"), default="ViT")
    parser.add_argument("--rows", type=int, help="calibrate in the memory that keeps so many; Flux's default keeps 34")
    arguments = parser.parse_args()
    model = MODELS[arguments.model](peers.start(arguments)[0])
    columns = sum(layer.weight[0].numel() for layer in model.network.modules() if layer_kind(layer))
    memory_gb = columns * 4 * (8 * arguments.rows + 8.5) / 1e9 if arguments.rows else MEMORY_GB
    with gather(model.network, memory_gb) as seen:
        model.run(False)
    with gather(model.network) as held_out:
        model.run(True)
    count, rows = sum(layer.weight.numel() for layer in model.layers.values()), []
    cases = [(name, "fast") for name in (*TABLE, *PLAIN) if name != "W4A4_SVD"] + [
        ("W4A8_AWQ", "auto"),
        ("W8A8_SQ_PER_CHANNEL", "auto"),
    ]
    for name, effort in cases:
        sizes, found = zip(
            *(
                errors(name, effort, layer.weight, seen[key], held_out[key].rows.to(layer.weight.device))
                for key, layer in model.layers.items()
            ),
            strict=True,
        )
        for kind in found[0]:
            each = [layer[kind] for layer in found]
            figures = f"{8 * sum(sizes) / count:.2f}", f"{statistics.mean(each):.2%}", f"{max(each):.2%}"
            rows.append([name, effort, kind, *figures])
    print(f"{arguments.model}, {len(model.layers)} layers\n")
    print(table(["Weights", "fit", "Activations", "Bits per weight", "Mean error", "Worst layer"], rows))


if __name__ == "__main__":
    main()
