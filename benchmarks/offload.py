"""A quantized Flux of full width, resident and through Quench Offload, in one run. It needs a CUDA card."""

import argparse
import itertools
import statistics
import sys
import time

import torch
from common import import_host
from compile_time import flux

from comfyui_quench.cli.bench.timing import table


@torch.inference_mode()
def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, default=1024, help="of the image, in pixels")
    parser.add_argument("--depth", type=int, default=4, help="double blocks; there are twice as many single ones")
    parser.add_argument("--weights-dtype", default="int8")
    args = parser.parse_args()
    if not torch.cuda.is_available():
        sys.exit("There is no CUDA card here, and so nothing to stream to.")
    import_host(card := torch.device("cuda", 0))
    import comfy.sample

    from comfyui_quench.nodes import QuenchOffload, QuenchQuantize

    source = flux(3072, args.depth, 2 * args.depth, torch.bfloat16, card)
    model = QuenchQuantize.execute(source, weights_dtype=args.weights_dtype).result[0]
    latent = torch.zeros(1, 16, args.size // 8, args.size // 8)
    noise, prompt = torch.randn_like(latent), [[torch.randn(1, 256, 1024), {"pooled_output": torch.randn(1, 768)}]]
    found = {}
    for count in (3 * args.depth, args.depth, 1):
        times = []

        def on_step(*_, times=times):
            torch.cuda.synchronize()
            times.append(time.perf_counter())
            if len(times) == 1:
                torch.cuda.reset_peak_memory_stats()

        each = QuenchOffload.execute(model, resident_blocks=count).result[0] if found else model
        out = comfy.sample.sample(each, noise, 8, 1.0, "euler", "simple", prompt, prompt, latent, callback=on_step)
        step = statistics.median(after - before for before, after in itertools.pairwise(times))
        found[count] = step, torch.cuda.max_memory_allocated(), out
    resident, _, expected = found[3 * args.depth]
    rows = [
        [str(count), f"{step:.3f}", f"{resident / step:.2f}x", f"{peak / 1e9:.2f}", str(torch.equal(out, expected))]
        for count, (step, peak, out) in found.items()
    ]
    print(torch.cuda.get_device_name())
    print(table(["resident blocks", "step, s", "against resident", "peak, GB", "same output"], rows))


if __name__ == "__main__":
    main()
