"""Small models for the step cache, and a reference for it that shares none of its code."""

import collections
import contextlib

import numpy as np
import torch

from .models import DIRECT, build, random_weights, sample, skeleton

# isort: split
import comfy.controlnet
import comfy.model_patcher
from comfy.patcher_extension import WrappersMP

from comfyui_quench.compile.blocks import find_blocks
from comfyui_quench.nodes import QuenchStepCache
from comfyui_quench.nodes.host.call.plan import plan_of

STEPS, ALWAYS = 8, 9.0  # at this threshold only the cap and the ends of the run make a step run
CAPPED = [1, 2, 3, 5, 6]
PARTS = {  # the first block, the head, and the first layer of the time embedding
    "flux": ("double_blocks.0", "final_layer", "time_in.in_layer"),
    "wan": ("blocks.0", "head", "time_embedding.0"),
    "qwen": ("transformer_blocks.0", "norm_out", "time_text_embed.timestep_embedder.linear_1"),
}


def smooth(family="flux", model=None):
    """Random weights follow the time embedding's fastest waves, which trained ones do not."""
    model = model or build(family)
    model.model.diffusion_model.get_submodule(PARTS[family][2]).weight.view(-1, 2, 128)[:, :, :90] = 0
    return model


def wan_variant(config, **changes):
    model = skeleton((config, DIRECT["wan"][1] | changes), torch.float32, "cpu").requires_grad_(False)
    model.diffusion_model.load_state_dict(random_weights(model.diffusion_model, torch.float32))
    return smooth("wan", comfy.model_patcher.ModelPatcher(model, torch.device("cpu"), torch.device("cpu")))


def cached(model, threshold=ALWAYS, **options):
    return QuenchStepCache.execute(model, threshold=threshold, **options).result[0]


def run(model, **options):
    """The picture and the prompt have 16 tokens each, so that a mix-up of the two raises no error."""
    return sample(model, **{"steps": STEPS, "size": 8, "tokens": 16} | options)


def last_run(model):
    return plan_of(model).features["step_cache"].report()


def skipped(model):
    return last_run(model)["skipped"]


@contextlib.contextmanager
def counting(model):
    """How often each block's own code runs."""
    counts = collections.Counter()
    with contextlib.ExitStack() as stack:
        for name, block in find_blocks(model.model.diffusion_model).items():

            def forward(*args, name=name, own=block.forward, **kwargs):
                counts[name] += 1
                return own(*args, **kwargs)

            block.forward = forward
            stack.callback(vars(block).pop, "forward")
        yield counts


class FixedControl(comfy.controlnet.ControlBase):
    """Adds the same residuals on every step, so that a stored one equals a fresh one."""

    def __init__(self, shapes):
        super().__init__()
        rng = torch.Generator().manual_seed(3)
        self.adds = {kind: [torch.randn(shape, generator=rng) for shape in each] for kind, each in shapes.items()}

    def get_control(self, x, t, *args):
        earlier = self.previous_controlnet and self.previous_controlnet.get_control(x, t, *args)
        if t[0] < self.timestep_range[1]:
            return earlier
        return self.control_merge({kind: list(adds) for kind, adds in self.adds.items()}, earlier, None)


def reference(model, family, threshold=ALWAYS, polynomial=None, projected=False, extrapolate=True, warm=1, **options):
    """The published methods on one conditioning: every block runs, and hooks swap the head's input on a skipped step.

    Returns the result and the steps skipped.
    """
    network, now, past, skips = model.model.diffusion_model, {}, [], []
    first, head = (network.get_submodule(name) for name in PARTS[family][:2])
    state = {"step": -1, "sum": 0.0, "streak": 0}

    def before_first(_, args, kwargs):
        now["input"] = (args[0] if args else kwargs.get("img", kwargs.get("hidden_states"))).clone()

    def after_first(_, args, out):
        now["output"] = (out if family == "wan" else out[family == "qwen"]).clone()

    def before_head(_, args):
        step = state["step"] = state["step"] + 1
        indicator = now["tea"] if polynomial else now["output"] - now["input"]
        anchor, skip = now["input" if polynomial else "output"], False
        if warm <= step < options.get("steps", STEPS) - 1 and state["streak"] < 3:
            change = float((indicator - state["indicator"]).abs().mean() / state["indicator"].abs().mean())
            state["sum"] = state["sum"] + max(np.polyval(polynomial, change), 0) if polynomial else change
            skip = state["sum"] < threshold
        if polynomial or not skip:
            state["indicator"] = indicator
        if not skip:
            state.update(sum=0.0, streak=0)
            past.append((now["sigma"], args[0] - anchor))
            return None
        state["streak"] += 1
        skips.append(step)
        sigma, residual = past[-1]
        if extrapolate and len(past) > 1:
            residual = residual + (residual - past[-2][1]) * min((now["sigma"] - sigma) / (sigma - past[-2][0]), 2)
        return anchor + residual, *args[1:]

    def note_sigma(executor, x, sigma, *args, **kwargs):
        now["sigma"] = float(sigma[0])
        return executor(x, sigma, *args, **kwargs)

    hooks = [
        first.register_forward_pre_hook(before_first, with_kwargs=True),
        first.register_forward_hook(after_first),
        head.register_forward_pre_hook(before_head),
    ]
    if family == "flux":
        hooks.append(first.img_attn.qkv.register_forward_pre_hook(lambda _, args: now.update(tea=args[0].clone())))
    elif family == "wan":
        embedding = network.time_projection if projected else network.time_embedding
        hooks.append(embedding.register_forward_hook(lambda _, args, out: now.update(tea=out)))
    model = model.clone()
    model.add_wrapper_with_key(WrappersMP.APPLY_MODEL, "reference", note_sigma)
    try:
        return run(model, **options), skips
    finally:
        for hook in hooks:
            hook.remove()
