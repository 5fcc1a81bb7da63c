"""Files and inputs of nodes that are beyond the limits of docs/limits.md, or not finite."""

import json
import math

import pytest
import torch
from safetensors.torch import save_file

from support import ROOT
from support.caps import capped
from support.checkpoints import join_file, split_file
from support.models import build
from support.shelves import load, use_folders

# isort: split
import comfy.supported_models

from comfyui_quench.errors import QuenchError
from comfyui_quench.nodes import QuenchLoadConditioning, QuenchSaveConditioning, QuenchWarmup
from comfyui_quench.nodes.host.files.settings import check_settings


@pytest.fixture
def models(monkeypatch, tmp_path):
    return use_folders(monkeypatch, tmp_path)


@pytest.mark.parametrize(
    ("part", "name", "value"),
    [
        ("sampling_settings", "timesteps", 10**9),
        ("sampling_settings", "shift", math.nan),
        ("sampling_settings", "shift", -1.0),
        ("unet_config", "theta", math.nan),
        ("unet_config", "theta", 0),
        ("unet_config", "patch_size", -2),
        ("unet_config", "axes_dim", [16, 2**40, 56]),
    ],
)
def test_a_number_in_a_saved_architecture(part, name, value, models):
    header, body = split_file(ROOT / "tests" / "fixtures" / "format1_model.safetensors")
    settings = json.loads(header["__metadata__"]["quench.settings"])
    settings["architecture"][part][name] = value
    header["__metadata__"]["quench.settings"] = json.dumps(settings)
    join_file(models / "odd.safetensors", header, body)
    with capped(), pytest.raises(QuenchError, match=rf"odd\.safetensors.*{name} = .*where it must be"):
        load("odd.safetensors")


def test_the_hosts_own_settings_are_within_the_limits():
    assert len(comfy.supported_models.models) > 50
    for family in comfy.supported_models.models:
        for settings in (family.unet_config, family.unet_extra_config, family.sampling_settings):
            check_settings(settings)


def _conditioning_file(models, positive, tensors):
    (folder := models.parent / "output" / "conditioning").mkdir(parents=True)
    record = {"format_version": 1, "positive": positive}
    save_file(tensors, folder / "odd.safetensors", {"quench.conditioning": json.dumps(record)})
    return "conditioning/odd.safetensors"


def test_a_conditioning_that_names_one_tensor_many_times(models):
    name = _conditioning_file(models, [[{"tensor": "0"}, {"dict": {}}]] * 3000, {"0": torch.ones(1, 1024, 1024)})
    with capped(), pytest.raises(QuenchError, match="names each tensor once"):
        QuenchLoadConditioning.execute(name)


def test_a_conditioning_that_is_not_finite(models):
    text, pooled = torch.ones(1, 2, 4), torch.full((1, 4), math.nan)
    with pytest.raises(QuenchError, match=r"positive\.pooled_output has NaN"):
        QuenchSaveConditioning.execute([[text, {"pooled_output": pooled}]])
    positive = [[{"tensor": "0"}, {"dict": {"pooled_output": {"tensor": "1"}}}]]
    with pytest.raises(QuenchError, match=r"NaN or infinite values in positive\.pooled_output"):
        QuenchLoadConditioning.execute(_conditioning_file(models, positive, {"0": text, "1": pooled}))
    mask = torch.tensor([[0, -math.inf]])
    name = QuenchSaveConditioning.execute([[text, {"attention_mask": mask}]] * 2).result[0]
    assert torch.equal(QuenchLoadConditioning.execute(name).result[0][1][1]["attention_mask"], mask)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (dict(sizes="10240x10240", frames="81"), "beyond the limits"),
        (dict(sizes="4096x4096", frames="1001"), "beyond the limits"),
        (dict(sizes=",".join(f"{n}x64" for n in range(64, 5064)), frames="1, 5, 9", steps=0), "limit of 1,024 runs"),
        (dict(steps=10**9), "steps"),
        (dict(cfg=math.nan), "cfg"),
    ],
)
def test_warmup(options, message):
    model = build("wan")
    with capped(), pytest.raises(QuenchError, match=message):
        QuenchWarmup.execute(model, **options)
