"""200 mixed prompts on one server. ComfyUI's classic cache keeps only the last prompt, so repeats really run."""

import collections
import json
import random
import re
import time

import pytest
import torch

from support.server import Refused, node, outputs
from support.small_files import loader, lora, serving_small_files, text

pytestmark = pytest.mark.slow

PROMPTS, WARM_UP, ENDLESS = 200, 20, 9999
LORA = "lora"  # a place in a chain for the model's LoRA, at the prompt's strength
SAVED = node("QuenchLoadModel", model_name="soak_00001_.safetensors")
CALIBRATED = ["calibrate", 0]


def quench(name, **inputs):
    return node(f"Quench{name}", **inputs)


TRACED = quench("Compile", backend="eager")

# model, the nodes after its loader
RECIPES = [
    ("flux", [quench("Quantize", weights_dtype="int6"), quench("SaveModel", filename_prefix="diffusion_models/soak")]),
    ("flux", [LORA]),
    ("flux", [quench("Optimize"), LORA]),
    ("flux", [LORA, quench("Quantize"), TRACED]),
    ("flux", [quench("Quantize", weights_dtype="uint4", svd_rank=4), LORA, quench("StepCache", threshold=2.0)]),
    ("flux", [quench("Quantize", weights_dtype="int4", calibration=CALIBRATED), quench("Attention")]),
    ("flux", [quench("Optimize", goal="fastest"), LORA]),  # the one that goes through Inductor
    ("saved", [LORA, quench("Offload", resident_blocks=2), quench("Warmup", sizes="64x64")]),
    ("wan", [quench("Optimize", goal="smallest"), LORA, quench("StepCache", method="first_block", threshold=2.0)]),
    ("wan", [quench("Compile", backend="eager", fuse_qkv=True), quench("Optimize", goal="fastest"), LORA]),
    ("wan", [quench("Quantize", algorithm="FP8"), LORA]),
    ("sdnq", [LORA, quench("Optimize", goal="closest")]),
    ("qwen", [quench("Quantize", budget_gb=0.0006), quench("Offload")]),
    ("sdxl", [quench("Optimize"), quench("Attention", backend="sdpa")]),
    ("compare", [quench("Optimize"), LORA]),
]
MISTAKES = [
    (quench("Optimize", goal="quick"), "goal"),
    (quench("Quantize", overrides="qkv = int4"), "overrides: cannot read"),
    (quench("Compile", keys="blocks.77"), "keys: 'blocks.77' names no module"),
    (quench("Attention", backend="sage"), "sage cannot run"),
    (quench("Warmup", sizes="big"), "sizes"),
    (None, "cannot be multiplied"),  # text for another model: it fails inside the sampler
]

Job = collections.namedtuple("Job", "recipe seed size cfg strength words")


def prompt_of(job, steps=4, last=(), wrong_text=False):
    kind, chain = RECIPES[job.recipe]
    name = "flux" if kind in ("saved", "compare") else kind
    prompt = {"m0": SAVED if kind == "saved" else loader(name)}
    for index, link in enumerate((*chain, *last)):
        link = lora(name, job.strength) if link == LORA else link
        prompt[f"m{index + 1}"] = node(link["class_type"], model=[f"m{index}", 0], **link["inputs"])
    model, words = [f"m{len(prompt) - 1}", 0], "word " * job.words
    prompt["text"] = text(("sdnq" if name in ("flux", "wan") else "wan") if wrong_text else name, words)
    prompt["latent"] = node("EmptyLatentImage", width=job.size, height=job.size, batch_size=1)
    given = dict(positive=["text", 0], negative=["text", 0], latent_image=["latent", 0], seed=job.seed, cfg=job.cfg)
    prompt["sampler"] = node(
        "KSampler", model=model, steps=steps, sampler_name="euler", scheduler="simple", denoise=1.0, **given
    )
    prompt["small"] = node("EmptyLatentImage", width=96, height=96, batch_size=1)
    prompt["calibrate"] = quench("Calibrate", model=["m0", 0], conditioning=["text", 0], latent=["small", 0], steps=2)
    if kind == "compare":
        prompt["compare"] = quench("Compare", model_a=["m0", 0], model_b=model, steps=2, **given)
    return prompt | outputs(model, ["sampler", 0])


def schedule():
    """Each recipe once, and then a seeded mix. A cancel or a mistake is followed by its job, on the cached MODELs."""
    rng = random.Random(0)

    def draw(recipe):
        size, cfg, strength = rng.choice((96, 128)), rng.choice((1.0, 1.0, 2.0)), rng.choice((0.5, 1.0))
        return Job(recipe, rng.randrange(1000), size, cfg, strength, rng.randrange(3, 60))

    jobs = [draw(recipe) for recipe in range(len(RECIPES))]
    plan = [("run", job) for job in jobs]
    while len(plan) < PROMPTS:
        action = rng.choices(("new", "repeat", "cancel", "mistake"), (4, 4, 1, 1))[0]
        if action == "new":
            jobs.append(draw(rng.randrange(len(RECIPES))))
        job = jobs[-1] if action == "new" else rng.choice(jobs)
        if action in ("cancel", "mistake"):
            plan.append((action, job))
        if plan[-1] != ("run", job):
            plan.append(("run", job))
    return plan[:PROMPTS]


def cancel(server, prompt, while_sampling):
    start, job = len(server.log), server.queue(prompt)
    while while_sampling and not re.search(rf" [1-9]\d*/{ENDLESS}", server.log[start:]):
        assert not server.request(f"/history/{job}"), server.log[start:]
        time.sleep(0.05)
    while not server.request(f"/history/{job}"):
        server.request("/interrupt", {"prompt_id": job})
        time.sleep(0.1)
    with pytest.raises(Refused, match="execution_interrupted"):
        server.wait(job)


def memory(server, turn, holding=None):
    server.request("/history", {"clear": True})
    prompt = {"memory": node("Memory", turn=turn, model=["m0", 0]), "m0": holding} if holding else None
    return json.loads(server.run(prompt or {"memory": node("Memory", turn=turn)})["memory"]["text"][0])


def test_soak(tmp_path):
    latents, counts, held = {}, collections.Counter(), {}
    with serving_small_files(tmp_path, "--cache-classic") as server:
        for turn, (action, job) in enumerate(schedule(), 1):
            if action == "cancel":
                cancel(server, prompt_of(job, steps=ENDLESS), while_sampling=counts[action] % 3)
            elif action == "mistake":
                link, message = MISTAKES[counts[action] % len(MISTAKES)]
                with pytest.raises(Refused, match=message):
                    server.run(prompt_of(job, last=[link] if link else [], wrong_text=not link))
            else:
                prompt = prompt_of(job)
                prompt["sampler"]["inputs"]["turn"] = turn  # the host ignores it, but misses its cache
                latent, _ = server.results(server.run(prompt))
                action = "repeat" if job in latents else "new"
                assert latent.isfinite().all() and torch.equal(latents.setdefault(job, latent), latent), (turn, job)
            counts[action] += 1
            if turn in (WARM_UP, 80, 140, PROMPTS):
                held[turn] = memory(server, turn)
        print(dict(counts), *(f"after {turn}: {figures}" for turn, figures in held.items()), sep="\n")
        assert "memory leak" not in server.log.lower()
        seen = memory(server, 0, holding=loader("wan"))
        assert seen["models"] == 1 and seen["tensor_bytes"] > 2_000_000  # so one leaked model would show
    assert counts["repeat"] > 60 and min(counts["cancel"], counts["mistake"]) >= 2 * len(MISTAKES)
    first = held.pop(WARM_UP)
    for later in held.values():
        assert later["models"] == first["models"] == 0
        assert later["threads"] <= first["threads"] and later["files"] <= first["files"]
        assert later["tensor_bytes"] < first["tensor_bytes"] + 200_000  # a tenth of the smallest model
        assert later["objects"] < 1.01 * first["objects"] and later["resident"] < 1.05 * first["resident"]
