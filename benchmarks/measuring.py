"""Quench Optimize's search beside an exhaustive one, on small models of several families with random weights.

Each source is a float MODEL, or the same in ComfyUI's rotated int8. Every setting of the exhaustive search is then
timed again in turns with the others, and the ratios come from those times.
"""

import argparse
import itertools
import logging
import statistics
import sys
import time
from pathlib import Path
from unittest import mock

import torch

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))

import support.checkout  # noqa: F401
from support import zoo
from support.comfy_files import comfy_tensors
from support.models import report

# isort: split
import comfy.model_patcher
import comfy.ops
import comfy.sample

from comfyui_quench.cli.bench import positive
from comfyui_quench.cli.bench.timing import table
from comfyui_quench.goals import GOALS
from comfyui_quench.nodes import QuenchOptimize
from comfyui_quench.nodes.host.measuring.tuning.candidates import Candidates
from comfyui_quench.nodes.host.measuring.tuning.trajectory import Trajectory
from comfyui_quench.tuning.search import STEPS
from comfyui_quench.tuning.settings import INPUT, Setting
from comfyui_quench.tuning.trials import prediction_error

SIDES = {"flux": 48, "wan": 32, "zimage": 48, "qwen_edit": 48, "ltx2": 16}  # of the latents
GENERATION = 20  # steps


def in_host_int8(family):
    """As the stock loader builds it, which does not detect these small sizes."""
    with mock.patch.object(
        comfy.ops, "pick_operations", lambda *_, **__: comfy.ops.mixed_precision_ops({}, torch.float32)
    ):
        model = zoo.skeleton(family).requires_grad_(False)
    model.diffusion_model.load_state_dict(comfy_tensors(zoo.weights(family), ["int8_convrot"])[0], strict=False)
    model.zoo_family = family
    return comfy.model_patcher.ModelPatcher(model, torch.device("cpu"), torch.device("cpu"))


def steps(trajectory, model, count=STEPS):
    """The seconds and the predictions."""
    found = []
    trajectory.run(model, lambda *step: found.append(step) or len(found) < count)
    return tuple(zip(*found, strict=True))


def exhaustive(source, given, max_error, args):
    """The trajectory, and the MODEL of each setting that is within the error."""
    trajectory, models = Trajectory(source, **given), {}
    _, expected = steps(trajectory, source)
    packed = Candidates(source, None).model.packed
    storages = [("kept", "kept"), *itertools.product(("kept" if packed else "int8", "w6a8", "w4a8"), ("auto", "off"))]
    for storage, *rest in itertools.product(storages, ("off", "blocks")[: 1 + args.compile], ("kept", "auto")):
        model = Candidates(source, None).make(setting := Setting(*storage, *rest))
        if prediction_error(steps(trajectory, model)[1], expected) <= max_error:
            models[setting] = model
    return trajectory, models


def measure(source, family, args):
    given = {"conditioning": zoo.prompt(source, 1, SIDES[family], 64), "latent": zoo.latent(source, SIDES[family])}
    zoo.sample(source, side=SIDES[family], tokens=64)
    start = time.perf_counter()
    zoo.sample(source, side=SIDES[family], tokens=64, steps=GENERATION)
    generation = time.perf_counter() - start
    chosen = QuenchOptimize.execute(source, goal=args.goal, remeasure=int(time.time()) % 10**6, **given).result[0]
    found = report(chosen)["optimize"]
    trajectory, models = exhaustive(source, given, found["max_error"], args)
    models[ours := Setting.parse(found["pin"])] = chosen
    seconds = {setting: [] for setting in models}
    for _, (setting, model) in itertools.product(range(args.rounds), models.items()):
        seconds[setting] += steps(trajectory, model, 3)[0][1:]
    times = {setting: statistics.median(each) for setting, each in seconds.items()}
    with mock.patch(
        "comfyui_quench.nodes.host.measuring.tuning.trajectory.noise_for",
        lambda start, _: comfy.sample.prepare_noise(start, 7),
    ):
        other = Trajectory(source, zoo.prompt(source, 5, SIDES[family], 40), given["latent"])
        expected, predicted = (steps(other, model)[1] for model in (source, chosen))
    best = min(times, key=times.get)
    ratios = (
        times[ours] / times[INPUT],
        times[ours] / times[best],
        prediction_error(predicted, expected) / found["max_error"],
        found["seconds"] / generation,
    )
    return [f"{1000 * times[INPUT]:.0f}", ours, best, *(f"{ratio:.2f}" for ratio in ratios)]


@torch.inference_mode()
def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("families", nargs="*", metavar="FAMILY", help=f"any of {', '.join(SIDES)}")
    parser.add_argument("--goal", choices=GOALS, default="balanced")
    parser.add_argument("--rounds", type=positive, default=5)
    parser.add_argument("--no-compile", dest="compile", action="store_false", help="as on a machine with no compiler")
    logging.disable(logging.WARNING)
    args, rows = parser.parse_args(), []
    with mock.patch.dict("os.environ", {} if args.compile else {"CXX": "no-such-compiler"}):
        for family, (kind, make) in itertools.product(
            args.families or SIDES, {"float": zoo.build, "int8": in_host_int8}.items()
        ):
            rows.append([f"{family}, {kind}", *map(str, measure(make(family), family, args))])
            print(" | ".join(rows[-1]), flush=True)
    heads = [
        "Source",
        "Its ms",
        "Chosen",
        "Best",
        "Time / input's",
        "Time / best's",
        "Unseen error / max_error",
        "Cost in generations",
    ]
    print(f"\n{table(heads, rows)}")


if __name__ == "__main__":
    main()
