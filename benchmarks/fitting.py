"""What fitting and calibration gain over sdnq on trained weights and held-out inputs, and how long they take."""

import argparse
import collections
import copy
import fnmatch
import os
import time
from statistics import fmean
from typing import NamedTuple

import peers
import torch
import torch.nn.functional as F
from torch import nn
from trained import MODELS

from comfyui_quench import gather
from comfyui_quench.cli.bench import positive
from comfyui_quench.cli.bench.timing import table
from comfyui_quench.quant.fit import fit
from comfyui_quench.quant.formats import make_spec
from comfyui_quench.quant.layers import layer_kind

FLUX_BYTES_PER_COLUMN = 2e9 / 1.75e6  # what the default memory_gb comes to on Flux
HELD_OUT_ROWS = 1024


class Setting(NamedTuple):
    dtype: str
    effort: str
    equal_size: bool = False  # sdnq's scales take twice our bytes, so at its size our groups are half as large
    rank: int = 0
    calibration: str = ""

    def __str__(self):
        extras = self.rank and f"SVD {self.rank}", self.calibration, "equal size" if self.equal_size else "same groups"
        return ", ".join(filter(None, (self.dtype, self.effort, *extras)))


SETTINGS = (
    Setting("uint4", "fast"),
    *(Setting(dtype, *way) for dtype in ("uint4", "uint3") for way in (("auto",), ("best",), ("best", True))),
    Setting("int4", "auto"),
    Setting("int6", "best"),
    *(Setting("uint4", "best", equal, 32) for equal in (False, True)),
    *(Setting("uint4", "auto", equal, 0, "calibrated") for equal in (False, True)),
    Setting("uint4", "auto", False, 0, "calibrated in Flux's memory"),
    Setting("uint4", "auto", False, 32, "calibrated"),
)


def held_out_rows(model, layers):
    """For each layer, a sample of the rows that it multiplies by `weight.flatten(1)`."""
    seen, rng = collections.defaultdict(list), torch.Generator().manual_seed(0)

    def keep(layer, args):
        x = args[0]
        if isinstance(layer, nn.Conv2d):
            x = F.unfold(x, layer.kernel_size, layer.dilation, layer.padding, layer.stride).mT
        x = x.flatten(0, -2)
        seen[layer].append(x[torch.randperm(len(x), generator=rng)[: HELD_OUT_ROWS // 4]])

    hooks = [layer.register_forward_pre_hook(keep) for layer in layers]
    model.run(True)
    for hook in hooks:
        hook.remove()
    rows = (torch.cat(seen.pop(layer)) for layer in layers)
    return [x[torch.randperm(len(x), generator=rng)[:HELD_OUT_ROWS]] for x in rows]


def calibrations(model, layers):
    columns = sum(layer.weight[0].numel() for layer in layers)
    with gather(layers, 64.0) as roomy, gather(layers, columns * FLUX_BYTES_PER_COLUMN / 1e9) as tight:
        model.run(False)
    return {"calibrated": roomy, "calibrated in Flux's memory": tight}


def by_sdnq(layer, dtype, rank):
    """Its decoded weight, group size and bytes at its defaults. Its factors count as 16 bits, as in a 16-bit model."""
    sdnq = peers.import_sdnq(layer.weight.device)
    torch.manual_seed(0)
    options = dict(use_svd=rank > 0, svd_rank=rank or 32, quant_conv=True, add_skip_keys=False)
    module = sdnq.sdnq_post_load_quant(nn.Sequential(copy.deepcopy(layer)), weights_dtype=dtype, **options)
    parts = {name: part for name, part in module[0].state_dict().items() if name != "bias"}
    size = sum(2 * part.numel() if name.startswith("svd") else part.nbytes for name, part in parts.items())
    group = layer.weight.numel() // parts["scale"].numel()
    return sdnq.dequantizer.dequantize_sdnq_model(module)[0].weight, group, size


def errors(decoded, layer, x):
    miss = (decoded - layer.weight).flatten(1)
    return torch.stack([miss.norm(), (x @ miss.t()).norm()])


def compare(model, settings, every):
    """For each setting, each layer's name, the ratios of our errors to sdnq's, and both sizes."""
    names = list(model.layers)[::every]
    layers, results = nn.ModuleList(model.layers[name] for name in names), collections.defaultdict(list)
    stats = calibrations(model, layers) if any(setting.calibration for setting in settings) else {}
    for index, (layer, x) in enumerate(zip(layers, held_out_rows(model, layers), strict=True)):
        theirs = {}
        for key in dict.fromkeys((setting.dtype, setting.rank) for setting in settings):
            decoded, group, size = by_sdnq(layer, *key)
            theirs[key] = errors(decoded, layer, x), group, size
        for setting in settings:
            baseline, group, size = theirs[setting.dtype, setting.rank]
            group //= 1 + setting.equal_size
            spec = make_spec(tuple(layer.weight.shape), layer_kind(layer), setting.dtype, group, setting.rank)
            given = stats[setting.calibration][str(index)] if setting.calibration else None
            ours = fit(layer.weight, [spec], effort=setting.effort, stats=given)
            ratios = (errors(ours.decode(), layer, x) / baseline).tolist()
            results[setting].append((names[index], *ratios, ours.nbytes, size))
    return results


def row(setting, by_model):
    every = [layer for results in by_model for layer in results[setting]]
    cells = [str(setting), f"{sum(layer[3] for layer in every) / sum(layer[4] for layer in every):.2f}"]
    for column in (1, 2):
        means = [fmean(layer[column] for layer in results[setting]) - 1 for results in by_model]
        cells.append(f"{fmean(means):+.1%} ({', '.join(f'{100 * mean:+.0f}' for mean in means)})")
    return [*cells, f"{max(layer[2] for layer in every) - 1:+.0%}"]


def times():
    """CPU seconds for a million weights of a Flux-sized layer on one thread: the least of three runs."""
    torch.set_num_threads(1)
    layer = nn.Linear(3072, 3072, dtype=torch.bfloat16)
    nn.init.normal_(layer.weight)
    with gather(layer, 3072 * FLUX_BYTES_PER_COLUMN / 1e9) as calibration:
        layer(torch.randn(64, 3072, dtype=torch.bfloat16))

    def seconds(dtype, rank, effort, stats=None):
        spec, found = make_spec((3072, 3072), "linear", dtype, svd_rank=rank), []
        while len(found) < 3 and sum(found) < 2:
            start = time.process_time()
            fit(layer.weight, [spec], effort=effort, stats=stats)
            found.append(time.process_time() - start)
        return f"{min(found) / 3072**2 * 1e6:.3f}"

    ways = ("fast",), ("auto",), ("best",), ("auto", calibration[""])
    types = ("int8", 0), ("uint4", 0), ("uint3", 0), ("uint4", 32)
    rows = [
        [dtype + f", SVD {rank}" * bool(rank), *(seconds(dtype, rank, *way) for way in ways)] for dtype, rank in types
    ]
    return table(["CPU seconds per million weights", "fast", "auto", "best", "auto, calibrated"], rows)


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", help="default: the GPU if there is one")
    parser.add_argument("--every", type=positive, default=5, help="judge every Nth layer; 1 judges all")
    parser.add_argument("--only", nargs="+", metavar="GLOB", default=["*"], help="rows such as 'int6*', or 'times'")
    os.environ.setdefault("SDNQ_USE_TORCH_COMPILE", "0")  # sdnq is not timed
    args = parser.parse_args()
    device, _ = peers.start(args)

    def wanted(name):
        return any(fnmatch.fnmatch(str(name), pattern) for pattern in args.only)

    if settings := list(filter(wanted, SETTINGS)):
        by_model = [compare(load(device), settings, args.every) for load in MODELS.values()]
        counts = ", ".join(f"{name} ({len(r[settings[0]])} layers)" for name, r in zip(MODELS, by_model, strict=True))
        heads = ["Against sdnq", "Size", "Weight error", "Output error", "Worst layer's output"]
        print(f"\nThe mean of {counts}, and each in %\n\n{table(heads, [row(s, by_model) for s in settings])}")
    if wanted("times"):
        print(f"\n{times()}")


if __name__ == "__main__":
    main()
