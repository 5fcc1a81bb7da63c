"""The other int8 libraries as contenders, and the command line and report that the scripts share."""

import argparse
import copy
import fnmatch
import functools
import importlib.util
import os
import sys
import time

import torch
from torch import nn

from comfyui_quench.cli.bench import positive
from comfyui_quench.cli.bench.device import ceilings, find_device, half_dtype, hardware, version
from comfyui_quench.cli.bench.timing import Contender, TimingLimits, race, race_table, summarize, table
from comfyui_quench.cli.bench.work import NAMES, lineup

PACKAGES = ("sdnq", "openvino", "torchao", "comfy-kitchen")

# sdnq imports OpenVINO, which reports each import to an analytics service unless this package is missing.
sys.modules["openvino_telemetry"] = None


def parser(description):
    made = argparse.ArgumentParser(description=description)
    made.add_argument("--device", help="default: the GPU if there is one")
    made.add_argument("--rounds", type=positive, default=7)
    made.add_argument("--seconds", type=positive, default=30, help="of timed calls for each contender, at most")
    made.add_argument("--only", nargs="+", metavar="GLOB", help="contenders beside the baseline, such as 'Quench*'")
    made.add_argument(
        "--cpu-time",
        dest="clock",
        action="store_const",
        const=time.process_time,
        default=time.perf_counter,
        help="for a CPU that other programs use too: count this process's CPU time. Set OMP_NUM_THREADS=1",
    )
    return made


def start(args):
    """Print the hardware. Returns the device and its 16-bit type."""
    device = find_device(args.device)
    installed = ", ".join(f"{name} {version(name) or 'is not installed'}" for name in PACKAGES)
    print(table(["Hardware", ""], (hardware(device) | {"peers": installed}).items()), flush=True)
    return device, half_dtype(device)


def import_sdnq(device):
    os.environ["SDNQ_DEVICE"] = str(device)
    import sdnq.kernel_wrappers

    sdnq.common.logger.setLevel("ERROR")  # it repeats its advice for every layer

    return sdnq


def sdnq_module(work, dtype, openvino=False, matmul=True, **options):
    sdnq = import_sdnq(work.inputs[0].device)
    kernel = importlib.import_module("sdnq.kernels.openvino_mm").openvino_int_mm if openvino else None
    module = sdnq.sdnq_post_load_quant(
        copy.deepcopy(work.module),
        weights_dtype=dtype,
        quant_conv=True,
        use_quantized_matmul=matmul,
        use_quantized_matmul_conv=matmul,
        add_skip_keys=False,
        torch_dtype=work.dtype,
        **options,
    )
    # sdnq reads its OpenVINO switch once, into this variable, which it looks at in each call.
    module.register_forward_pre_hook(lambda *_: setattr(sdnq.kernel_wrappers, "openvino_int_mm", kernel))
    return module


def torchao_module(work):
    from torchao.quantization import Int8DynamicActivationInt8WeightConfig, quantize_

    module = copy.deepcopy(work.module)
    quantize_(module, Int8DynamicActivationInt8WeightConfig(set_inductor_config=False))  # that would touch everyone
    return module


class KitchenLinear(nn.Module):
    """The op that ComfyUI runs for its own int8 checkpoints."""

    def __init__(self, layer):
        import comfy_kitchen

        super().__init__()
        codes, scale = comfy_kitchen.quantize_int8_rowwise(layer.weight)
        self.codes, self.scale, self.bias = nn.Buffer(codes), nn.Buffer(scale), layer.bias
        self.multiply = comfy_kitchen.int8_linear

    def forward(self, x):
        return self.multiply(x, self.codes, self.scale, self.bias, x.dtype)


def kitchen_module(work):
    module = copy.deepcopy(work.module)
    for name, layer in list(module.named_modules()):
        if isinstance(layer, nn.Linear):
            module.set_submodule(name, KitchenLinear(layer))
    return module


def _compiled(make):
    """Block by block, as Quench is, but with static shapes, which suit the compiler best."""
    module = make()
    for members in module.children():
        for block in members if isinstance(members, nn.ModuleList) else ():
            block.compile(dynamic=False)
    return module


def peers(work, rates, linear=True):
    """Each installed peer in its fastest form. All but OpenVINO multiply with `torch._int_mm` on a CPU."""
    cpu = work.inputs[0].is_cpu
    int_mm = work.operations / rates["int8"] if cpu and "int8" in rates else 0
    found = []

    def add(package, name, make, compiled=True, estimate=int_mm):
        if all(importlib.util.find_spec(needed) for needed in package.split()):
            make, name = (functools.partial(_compiled, make), f"{name}, compiled") if compiled else (make, name)
            found.append(Contender(name, make, work.dtype, compiled, estimate))

    for dtype in ("int8", "uint4"):
        add("sdnq", f"sdnq {dtype}", functools.partial(sdnq_module, work, dtype))
        if cpu:
            add(
                "sdnq openvino", f"sdnq {dtype} OpenVINO", functools.partial(sdnq_module, work, dtype, True), estimate=0
            )
    if linear:
        add("torchao", "torchao int8", functools.partial(torchao_module, work))
        add("comfy_kitchen", "comfy-kitchen int8", functools.partial(kitchen_module, work), compiled=False)
    return found


@functools.cache
def _rates(device, dtype, clock):
    return ceilings(device, NAMES[dtype], 2048 if device.type == "cpu" else 8192, clock)


def compare(work, args, compiled=False, linear=True):
    """Race the baselines, Quench and the peers on `work`, and print the table."""
    if args.clock is time.process_time and not work.inputs[0].is_cpu:
        sys.exit("--cpu-time cannot time a GPU. Leave it out, or add --device cpu.")
    rates = _rates(work.inputs[0].device, work.dtype, args.clock)
    base, *rest = lineup(work, [("int8", "int8"), ("uint4", "int8")], rates, compiled) + peers(work, rates, linear)
    chosen = [one for one in rest if any(fnmatch.fnmatch(one.name, glob) for glob in args.only or ["*"])]
    if not chosen:
        sys.exit(f"--only matches none of: {'; '.join(one.name for one in rest)}")
    limits = TimingLimits(args.rounds, args.seconds, clock=args.clock)
    # Baselines share one function among many layers and settings, and past its limit torch would run them eagerly.
    with torch._dynamo.config.patch(recompile_limit=256):
        entries = race([base, *chosen], work.inputs, work.expected(), limits)
    print(f"\n{work.title}\n\n{race_table(summarize(entries, work.layers))}", flush=True)
