"""What four LoRAs add to a step of an int8 Flux with one double and one single block of full width."""

import argparse
import statistics
import time

import torch
from common import import_host
from compile_time import flux

from comfyui_quench.cli.bench.timing import table


@torch.inference_mode()
def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rank", type=int, default=16, help="of each LoRA")
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    import_host(torch.device("cpu"))
    import comfy.sample
    import comfy.sd

    from comfyui_quench.nodes import QuenchQuantize

    source, lora = flux(3072, 1, 1), {}
    for name, weight in source.model.named_parameters():
        if weight.ndim == 2 and "_blocks." in name:
            lora[name.replace(".weight", ".lora_up.weight")] = torch.randn(len(weight), args.rank) * 0.01
            lora[name.replace(".weight", ".lora_down.weight")] = torch.randn(args.rank, weight.shape[1]) * 0.01
    models = {}
    for name, mode, count in (("no LoRA", "auto", 0), ("merged", "merge", 4), ("side branch", "side_branch", 4)):
        models[name] = QuenchQuantize.execute(source, lora=mode).result[0]
        for _ in range(count):
            models[name] = comfy.sd.load_lora_for_models(models[name], None, lora, 1.0, 0)[0]
    noise, prompt = torch.randn(1, 16, 64, 64), [[torch.randn(1, 256, 1024), {"pooled_output": torch.randn(1, 768)}]]

    def step(model):
        start = time.perf_counter()
        comfy.sample.sample(model, noise, 1, 1.0, "euler", "simple", prompt, prompt, noise * 0, disable_pbar=True)
        return time.perf_counter() - start

    rounds = [{name: step(model) for name, model in models.items()} for _ in range(args.rounds + 1)][1:]
    times = {name: statistics.median(each[name] for each in rounds) for name in models}
    rows = [[name, f"{seconds:.2f}", f"{seconds / times['no LoRA'] - 1:+.0%}"] for name, seconds in times.items()]
    print(table(["", "step, s", "added"], rows))


if __name__ == "__main__":
    main()
