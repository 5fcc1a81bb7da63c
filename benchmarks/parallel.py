"""Two workers against one process, with one thread each, on a Flux with one double and one single block of full width.

With --predict it runs nothing, and prints what the bytes that each mode moves would mean for 8 GPUs.
"""

import argparse
import functools
import multiprocessing
import operator
import statistics
import time
from typing import NamedTuple

import torch
from common import import_host
from compile_time import flux

from comfyui_quench.cli.bench.timing import relative_error, table

MODES = ("cfg", "dp", "ulysses", "ring", "tp", "fsdp")
ONE, APART = "one process", "two, unconnected"
ROTATION = 1024  # bytes of position embedding for each token


class Pass(NamedTuple):
    """One prompt through all blocks. `weights` are those that one token meets in a block."""

    tokens: int
    width: int
    blocks: int
    weights: float
    sums: int  # under tp, in all blocks
    block_bytes: float = 0  # of all blocks
    itemsize: int = 2

    @property
    def flops(self):
        return self.blocks * self.tokens * (2 * self.weights + 4 * self.tokens * self.width)

    @property
    def hidden(self):
        return self.tokens * self.width * self.itemsize

    @property
    def through_the_server(self):
        return 2 * self.hidden + self.tokens * ROTATION

    def exchanged(self, mode, ranks):
        """The bytes that each worker sends."""
        others = (ranks - 1) / ranks
        ulysses = 4 * self.blocks * self.hidden / ranks * others
        return {
            "ulysses": ulysses,
            "ring": 2 * self.blocks * self.hidden * others,
            "tp": 2 * self.sums * self.hidden * others,
            "fsdp": ulysses + self.block_bytes * others,
        }.get(mode, 0)


PASSES = {
    "Flux, 1024 px": Pass(4608, 3072, 57, 113e6, 2 * 19 + 38, 11.9e9),
    "Wan 14B, 720p, 81 frames": Pass(75600, 5120, 40, 299e6, 3 * 40, 14.1e9),
}
MACHINES = {"NVLink": (400e12, 200e9), "PCIe": (150e12, 15e9)}  # operations and bytes that a GPU manages in a second
SERVER_BYTES_PER_SECOND, ROUND_TRIP_SECONDS = 5e9, 0.03
EIGHT = {  # the passes of a step, the replicas, and the mode of the other devices
    "ulysses_size 8": (1, 1, "ulysses"),
    "ring_size 8": (1, 1, "ring"),
    "tp_size 8": (1, 1, "tp"),
    "fsdp_size 8": (1, 1, "fsdp"),
    "cfg_size 2, ulysses_size 4": (2, 2, "ulysses"),
    "dp_size 8, batch of 8": (8, 8, "dp"),
}


def predict():
    for name, one in PASSES.items():
        rows = []
        for label, (passes, replicas, mode) in EIGHT.items():
            sent = one.exchanged(mode, 8 // replicas)
            server = passes * one.through_the_server / SERVER_BYTES_PER_SECOND + ROUND_TRIP_SECONDS
            alone = {link: passes * one.flops / flops for flops, link in MACHINES.values()}
            gains = [f"{seconds / (seconds / 8 + sent / link + server):.1f}x" for link, seconds in alone.items()]
            rows.append([label, f"{sent / 1e9:.1f}", *gains])
        print(f"{name}: {one.through_the_server / 1e9:.2f} GB through the server for each pass")
        print(table(["predicted", "GB sent by each", *MACHINES], rows))


@torch.inference_mode()
def measure(args):
    torch.set_num_threads(1)
    import_host(torch.device("cpu"))
    import comfy.model_management
    import comfy.sample
    from comfy.patcher_extension import WrappersMP

    from comfyui_quench.nodes import QuenchParallel, QuenchQuantize
    from comfyui_quench.nodes.host.measuring.report import build_report

    source = flux(3072, 1, 1)
    if args.weights_dtype != "float32":
        source = QuenchQuantize.execute(source, weights_dtype=args.weights_dtype).result[0]
    network = source.model.diffusion_model
    whole = sum(map(comfy.model_management.module_size, (network.double_blocks, network.single_blocks)))
    noise = torch.randn(1, 16, args.side // 8, args.side // 8)
    prompts = [[[torch.randn(1, args.text_tokens, 1024), {"pooled_output": torch.randn(1, 768)}]] for _ in range(2)]
    one = Pass((args.side // 16) ** 2 + args.text_tokens, 3072, 2, 113e6, 3, whole, 4)

    seconds = []

    def timed(executor, *given, **named):
        """The steps alone, without loading the model or sending it to the workers."""
        start = time.perf_counter()
        out = executor(*given, **named)
        seconds.append((time.perf_counter() - start) / args.steps)
        return out

    def run(model, cfg=3.0):
        out = comfy.sample.sample(
            model, noise, args.steps, cfg, "euler", "simple", *prompts, noise * 0, disable_pbar=True
        )
        return out, seconds.pop()

    source.add_wrapper(WrappersMP.SAMPLER_SAMPLE, timed)
    run(source, cfg=1.0)  # whatever is built or timed once
    contenders = {ONE: functools.partial(run, source), APART: twice_at_once(lambda: run(source, cfg=1.0)[1])}
    models = {mode: QuenchParallel.execute(source, **{f"{mode}_size": 2}).result[0] for mode in args.modes}
    contenders |= {mode: functools.partial(run, model) for mode, model in models.items()}
    # In turns, as machines drift. The first round warms up.
    _, *rounds = ({name: each() for name, each in contenders.items()} for _ in range(args.rounds + 1))

    rows, alone = [], [each[ONE][1] for each in rounds]
    for name in contenders:
        own = [each[name][1] for each in rounds]
        low, median, high = statistics.quantiles(map(operator.truediv, alone, own), method="inclusive")
        speeds = f"{median:.2f}x", f"{low:.2f} to {high:.2f}", f"{min(alone) / min(own):.2f}x"
        rows.append([name, f"{statistics.median(own):.2f}", *speeds])
        if name not in models:
            rows[-1] += [""] * 4
            continue
        workers = build_report(models[name])["parallel"]["workers"]
        held, sent = (max(worker[fact] for worker in workers) for fact in ("weight_bytes", "bytes_exchanged"))
        formula = 2 * one.exchanged(name, 2) - (whole / 2 if name == "fsdp" else 0)  # one gather serves a batch
        rows[-1] += [f"{held / whole:.2f}x", f"{sent / args.steps / 1e6:.1f}", f"{formula / 1e6:.1f}"]
        rows[-1].append(f"{relative_error(rounds[0][name][0], rounds[0][ONE][0]):.1e}")
    print(table(["", "step, s", "speed", "quartiles", "best to best", "weights", "MB sent", "formula", "error"], rows))


def twice_at_once(timed):
    """The most that this machine gives: two processes that share nothing do a pass each, and the slower one counts."""
    context = multiprocessing.get_context("fork")
    here, there = context.Pipe()

    def serve():
        while there.recv():
            there.send(timed())

    def both():
        here.send(True)
        return None, max(timed(), here.recv())

    context.Process(target=serve, daemon=True).start()
    return both


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--modes", nargs="+", choices=MODES, default=MODES)
    parser.add_argument("--weights-dtype", default="int8", help="or float32")
    parser.add_argument("--side", type=int, default=512, help="of the image, in pixels; these tokens are block.py's")
    parser.add_argument("--text-tokens", type=int, default=256)
    parser.add_argument("--steps", type=int, default=1, help="that are timed in each round")
    parser.add_argument("--rounds", type=int, default=17, help="at least 2")
    parser.add_argument("--predict", action="store_true")
    args = parser.parse_args()
    predict() if args.predict else measure(args)


if __name__ == "__main__":
    main()
