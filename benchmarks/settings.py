"""The error of a whole model's output for each setting, and `budget_gb` beside the best single type that fits."""

import argparse
import functools

import peers
import torch
from trained import MODELS

from comfyui_quench import gather, quantize
from comfyui_quench.cli.bench.timing import table
from comfyui_quench.quant.api import size_of
from comfyui_quench.quant.budget import GB, TYPES
from comfyui_quench.quant.formats import GRID_TYPES

BUDGETS = (3.9, 5.5, 6.5)  # bits for each weight in the blocks
NEAR = 1.3  # bits. A type that is smaller than the budget by more has no chance against those between
SETTINGS = (
    {"matmul": "off"},
    {},
    {"hadamard": False},
    {"calibration": True},
    {"weights_dtype": "w6a8"},
    {"weights_dtype": "uint4"},
    {"weights_dtype": "w4a8"},
    {"budget_gb": "w4a8"},
    {"weights_dtype": "w4a8", "calibration": True},
    {"budget_gb": "w4a8", "calibration": True},
    {"weights_dtype": "uint3"},
)


class Judge:
    """Replays the float model's held-out inputs."""

    def __init__(self, trained):
        self.trained, self.calls = trained, []
        with trained.network.register_forward_hook(lambda _, *call: self.calls.append(call), with_kwargs=True):
            trained.run(True)
        self.weights = sum(layer.weight.numel() for layer in trained.layers.values())
        self.rest = size_of(trained.network) - sum(layer.weight.nbytes for layer in trained.layers.values())
        self.measure = functools.cache(self._measure)

    @functools.cached_property
    def calibration(self):
        with gather(self.trained.network) as gathered:
            self.trained.run(False)
        return gathered

    def bits(self, weights_dtype):
        return (size_of(quantize(self.trained.network, weights_dtype, fit="fast")) - self.rest) * 8 / self.weights

    def _measure(self, calibration=False, budget_gb=0, **options):
        """The error and the bits for each weight. A budget is given in bits, or as the type whose size it has."""
        bits = self.bits(budget_gb) if isinstance(budget_gb, str) else budget_gb
        budget = bits and (self.rest + bits * self.weights / 8) / GB
        model = quantize(
            self.trained.network, calibration=self.calibration if calibration else None, budget_gb=budget, **options
        )
        assert not budget or size_of(model) <= round(budget * GB)
        noise = sum((model(*args, **kwargs)[0] - out[0]).square().sum() for args, kwargs, out in self.calls)
        signal = sum(out[0].square().sum() for *_, out in self.calls)
        return (noise / signal).sqrt().item(), (size_of(model) - self.rest) * 8 / self.weights


def cell(error, bits):
    return f"{error:.2%} at {bits:.2f}"


def budget_rows(name, judge):
    sizes = {dtype: judge.bits(dtype) for dtype in (*TYPES, *GRID_TYPES)}
    for bits in BUDGETS:
        rivals = [dtype for dtype, size in sizes.items() if bits - NEAR < size <= bits]
        best = min(rivals, key=lambda dtype: judge.measure(weights_dtype=dtype))
        yield [
            name,
            str(bits),
            f"{best}: {cell(*judge.measure(weights_dtype=best))}",
            cell(*judge.measure(budget_gb=bits)),
        ]


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", help="default: the GPU if there is one")
    parser.add_argument("--models", nargs="+", choices=MODELS, default=["T5"])
    args = parser.parse_args()
    device, _ = peers.start(args)
    for name in args.models:
        judge = Judge(MODELS[name](device))
        rows = [
            [
                ", ".join(f"{key}={value}" for key, value in setting.items()) or "default",
                cell(*judge.measure(**setting)),
            ]
            for setting in SETTINGS
        ]
        print(f"\n{table(['Setting', f'{name}: error at bits per weight'], rows)}", flush=True)
        print(
            f"\n{table(['Model', 'Budget, bits', 'Best single type', 'budget_gb'], budget_rows(name, judge))}",
            flush=True,
        )


if __name__ == "__main__":
    main()
