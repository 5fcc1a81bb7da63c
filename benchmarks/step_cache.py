"""The step cache against fewer steps and ComfyUI's EasyCache, on the model of shapes.py, in CPU time on one thread."""

import argparse
import collections
import math
import statistics
import time

import shapes
import torch

from comfyui_quench.cli.bench import positive
from comfyui_quench.cli.bench.timing import table

FIRST_SEED = 1000  # the node's defaults were chosen on seeds below 10


def easy_cache(model, threshold):
    from comfy.patcher_extension import WrappersMP
    from comfy_extras.nodes_easycache import EasyCacheNode

    # EasyCache writes into the network's input. In fp32 that is the sampler's own tensor, which ruins the picture.
    model = model.clone()
    model.add_wrapper_with_key(WrappersMP.DIFFUSION_MODEL, "copy", lambda run, x, *a, **k: run(x.clone(), *a, **k))
    return EasyCacheNode.execute(model, threshold, 0.15, 0.95, False).result[0]


def psnr(pictures, expected):
    """Of each picture."""
    return 10 * torch.log10(4 / (pictures.clamp(-1, 1) - expected.clamp(-1, 1)).square().flatten(1).mean(1))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=positive, default=50)
    parser.add_argument("--sampler", default="euler")
    parser.add_argument("--seeds", type=positive, default=6)
    parser.add_argument("--batch", type=positive, default=4)
    args = parser.parse_args()
    torch.set_num_threads(1)
    source = shapes.trained_model()
    import comfy.sample

    from comfyui_quench.nodes import QuenchStepCache

    def cached(**options):
        return QuenchStepCache.execute(source, **options).result[0], args.steps

    @torch.inference_mode()
    def sample(model, steps, seed):
        rng = torch.Generator().manual_seed(seed)
        prompt = shapes.prompts(args.batch, rng)
        noise = torch.randn(args.batch, 3, 1, shapes.SIZE, shapes.SIZE, generator=rng)
        conds, start = ([[prompt, {}]], [[prompt * 0, {}]]), time.process_time()
        out = comfy.sample.sample(
            model, noise, steps, 3.0, args.sampler, "simple", *conds, noise * 0, disable_pbar=True, seed=seed
        )
        return out, time.process_time() - start

    sample(source, 2, 0)
    shares = [sample(*cached(), seed)[1] / sample(source, args.steps, seed)[1] for seed in range(3)]
    as_long = math.ceil(args.steps * statistics.median(shares))
    runs = {
        "no cache": (source, args.steps),
        "defaults (first_block, 0.2)": cached(),
        "extrapolate off": cached(extrapolate=False),
        "threshold 0.1": cached(threshold=0.1),
        "teacache, 0.2": cached(method="teacache"),
        f"{as_long} steps": (source, as_long),
        **{f"EasyCache, {threshold}": (easy_cache(source, threshold), args.steps) for threshold in (0.1, 0.2, 0.4)},
    }
    pictures, seconds = collections.defaultdict(list), collections.Counter()
    for seed in range(FIRST_SEED, FIRST_SEED + args.seeds):  # in turns, so that a change of load falls on all alike
        for name, run in runs.items():
            out, spent = sample(*run, seed)
            pictures[name].append(out)
            seconds[name] += spent
    rows = []
    for name in list(runs)[1:]:
        scores = psnr(torch.cat(pictures[name]), torch.cat(pictures["no cache"]))
        speed = seconds["no cache"] / seconds[name]
        rows.append([name, f"{speed:.2f}x", f"{scores.mean():.1f}", f"{scores.min():.1f}"])
    print(f"{args.seeds * args.batch} pictures, {args.steps} steps of {args.sampler}, CFG 3")
    print(table(["", "speed", "mean PSNR, dB", "worst"], rows))


if __name__ == "__main__":
    main()
