"""The time that Python takes to issue a step, on the tests' null card. No real card runs a step faster than this.

It needs no GPU, and says nothing of a kernel's speed. comfy-kitchen's and cuDNN's C calls cost nothing here.
"""

import argparse
import contextlib
import json
import math
import statistics
import sys
import time
import timeit
from pathlib import Path

import torch

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))

import support.checkout  # noqa: F401
from comfyui_quench.cli.bench import positive
from comfyui_quench.cli.bench.timing import table
from comfyui_quench.kernels import ops
from comfyui_quench.kernels.joined import load_group
from comfyui_quench.kernels.layer import FEW_ROWS
from support.null_card import Card, build, device

MODELS = ("sdxl", "zimage", "flux", "wan")
WARM_STEPS, TIMED_STEPS = 3, 5  # of each turn
NO_GRAPHS = "optimize_no_graphs"  # Optimize captures none while the card is busy
MATMULS = "matmul|weight_only|cublas|cutlass|int8_linear|flash|sdpa|attention_kernel"


def step_times(name, depth, rounds, without_graphs, w4a4):
    """Median milliseconds a step, for each variant."""
    from support.null_card import models

    source = models.load(name, depth)
    variants = {"float": source, "host_int8": models.load(name, depth, host_int8=True)}
    variants["optimize"] = models.optimized(source)
    variants["optimize_lora"] = models.with_lora(variants["optimize"])
    if w4a4:
        variants["w4a4_eager"] = models.in_four_bits(source)
        variants["w4a4_optimize"] = models.optimized(variants["w4a4_eager"])
    if without_graphs:
        variants[NO_GRAPHS] = variants["optimize"]
    seconds = {variant: [] for variant in variants}
    for _ in range(rounds):
        for variant, model in variants.items():
            with device.busy() if variant == NO_GRAPHS else contextlib.nullcontext():
                seconds[variant] += models.step_seconds(model, WARM_STEPS + TIMED_STEPS)[-TIMED_STEPS:]
    return {variant: round(1e3 * statistics.median(times), 2) for variant, times in seconds.items()}


def layer_times():
    """Median microseconds for one of SDXL's 1280 x 1280 projections on 2048 rows, with its weight on the card."""
    import comfy.model_management

    from comfyui_quench import quantize
    from support.null_card import models

    x, plain = torch.empty(2, 1024, 1280, dtype=torch.float16, device="cuda"), torch.nn.Linear(1280, 1280)
    plain.to(x)
    ours = quantize(torch.nn.Sequential(torch.nn.Linear(1280, 1280).to(x)), weights_dtype="int8")[0]
    model = models.load("sdxl", 1, host_int8=True)
    comfy.model_management.load_models_gpu([model], force_full_load=True)
    theirs = model.get_model_object("diffusion_model.middle_block.1.transformer_blocks.0.attn1.to_out.0")
    (specs, planes, bias, *_), _ = ours.quench_fetch(x.device, x.dtype)
    calls = {
        "F.linear": lambda: torch.nn.functional.linear(x, plain.weight, plain.bias),
        "ComfyUI's int8 layer": lambda: theirs(x),
        "Quench's int8 layer": lambda: ours(x),
        "Its op alone, as F.linear is": lambda: ops.call_linear(x, [], planes, bias, None, specs, "auto", ""),
    }
    seconds = {name: [] for name in calls}
    for _ in range(9):
        for name, call in calls.items():
            seconds[name].append(timeit.timeit(call, timer=time.thread_time, number=300) / 300)
    return {name: 1e6 * statistics.median(times) for name, times in seconds.items()}


def double_block():
    """Its launches, those outside matmuls and attention, and the bytes that those read and write."""
    from support.null_card import models

    graphs, logs = [], []

    def count_bytes(nodes):
        graphs.append(sum(map(_bytes_outside_matmuls, nodes)))
        return nodes

    def record(arguments, extra):
        with device.recording() as log:
            result = extra["original_block"](arguments)
        logs.append(log)
        return result

    model = models.optimized(models.load("flux", 1))
    model.set_model_patch_replace(record, "dit", "double_block", 0)
    with torch._inductor.config.patch(_post_fusion_custom_pass=count_bytes, fx_graph_cache=False):
        models.sample(model, WARM_STEPS)
    return logs[-1].count(), logs[-1].count() - logs[-1].count(f"^(?!triton_).*({MATMULS})"), graphs[0]


def _bytes_outside_matmuls(node):
    from torch._inductor.dependencies import MemoryDep
    from torch._inductor.virtualized import V

    op = str(getattr(node.node, "op_overload", None) or "") if node.is_extern() else ""
    if op.startswith("quench.joined_linear"):  # it reads its inputs, and writes the codes and what it keeps
        inputs, _, text, _ = node.node.fx_node.args
        sizes = [V.graph.sizevars.optimization_hint(given.get_numel()) for given in node.node.inputs[: len(inputs)]]
        read = sum(size * given.meta["val"].itemsize for size, given in zip(sizes, inputs, strict=True))
        if (prologue := load_group(text).prologue) is None:
            return read + sizes[0]
        rows = V.graph.sizevars.optimization_hint(
            math.prod(node.node.inputs[prologue.like].get_size()[: prologue.lead])
        )
        return read + rows * prologue.columns * (1 + sum(getattr(torch, dtype).itemsize for _, dtype in prologue.kept))
    if op.startswith("quench.linear"):
        x, prequantized = node.node.fx_node.args[:2]
        *rows, columns = (V.graph.sizevars.optimization_hint(size) for size in node.node.inputs[0].get_size())
        quantizes_inside = not prequantized and (count := torch.Size(rows).numel()) >= FEW_ROWS
        return count * columns * (x.meta["val"].itemsize + 1) if quantizes_inside else 0
    if op:
        return 0 if "mm" in op or "attention" in op else node.get_read_write_buffers_sizes()
    # Inductor's own estimate counts a whole buffer where a kernel reads a slice of it, as of q, k and v.
    touched = [dep.numbytes_hint() for dep in node.read_writes.reads_and_writes() if isinstance(dep, MemoryDep)]
    return min(sum(touched), node.get_read_write_buffers_sizes())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", metavar="MODEL", help=f"any of {', '.join(MODELS)}")
    parser.add_argument("--json", type=Path, metavar="FILE", help="write the milliseconds a step here")
    parser.add_argument("--rounds", type=positive, default=3, help="turns that each variant takes")
    parser.add_argument("--depth", type=positive, help="shorten each list of blocks to this")
    parser.add_argument("--without-graphs", action="store_true", help="also time Optimize without CUDA graphs")
    parser.add_argument("--w4a4", action="store_true", help="also time W4A4_SVD, alone and with Optimize after it")
    parser.add_argument("--steps-only", action="store_true", help="leave out the layer call and the Flux block")
    args = parser.parse_args()
    if unknown := set(args.models) - set(MODELS):
        parser.error(f"unknown model {unknown.pop()}: choose from {', '.join(MODELS)}")
    if reason := build.missing():
        sys.exit(f"Cannot measure: {reason}.")

    card = Card(gb=96)  # all variants fit at once, so none streams its weights
    settings = args.depth, args.rounds, args.without_graphs, args.w4a4
    steps = {name: card.run(step_times, name, *settings) for name in args.models}
    if steps:
        rows = [[name, *(f"{ms:.1f}" for ms in times.values())] for name, times in steps.items()]
        print(table(["Host ms a step", *steps[args.models[0]]], rows), end="\n\n", flush=True)
    if args.json:
        args.json.write_text(json.dumps(steps, indent=2), encoding="utf-8")
    if not args.steps_only:
        layers = Card(flags=("--disable-dynamic-vram",)).run(layer_times)
        print(table(["One layer call", "Host µs"], [[name, f"{us:.1f}"] for name, us in layers.items()]), end="\n\n")
        launches, outside, moved = card.run(double_block)
        print(f"A Flux double block makes {launches} launches.")
        print(f"Of these, {outside} are neither matmul nor attention, and move {moved / 1e9:.2f} GB.")


if __name__ == "__main__":
    main()
