"""Saving and loading an encoded prompt."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from support.shelves import offered, use_folders

# isort: split
import folder_paths

from comfyui_quench.errors import QuenchError
from comfyui_quench.nodes import QuenchLoadConditioning, QuenchSaveConditioning


@pytest.fixture(autouse=True)
def folders(monkeypatch, tmp_path):
    use_folders(monkeypatch, tmp_path)
    monkeypatch.setattr(folder_paths, "input_directory", str(tmp_path / "input"))


def save(*sides, **options):
    return QuenchSaveConditioning.execute(*sides, **options).result[0]


def load(name):
    return QuenchLoadConditioning.execute(name).result


def prompt(**extras):
    text = torch.randn(1, 8, 5, dtype=torch.bfloat16).transpose(1, 2)
    return [[text, {"pooled_output": text[:, 0], "attention_mask": torch.ones(1, 5, dtype=torch.bool), **extras}]]


def test_everything_comes_back_exactly():
    positive, negative = prompt(guidance=3.5, area=(1, 2), latents=[torch.randn(2)], unset=None) * 2, prompt()
    name = save(positive, negative)
    assert offered(QuenchLoadConditioning, "conditioning_name") == [name] == ["conditioning/Quench_00001_.safetensors"]
    torch.testing.assert_close(list(load(name)), [positive, negative], rtol=0, atol=0)
    assert load(name)[0][0][1]["area"] == (1, 2)


def test_without_a_negative_it_is_zeroed_as_the_host_does():
    import nodes

    positive = prompt()
    torch.testing.assert_close(load(save(positive))[1], nodes.ConditioningZeroOut().zero_out(positive)[0])


def test_bad_input(tmp_path):
    with pytest.raises(QuenchError, match=r"positive\.control is a object.*after loading"):
        save(prompt(control=object()))
    with pytest.raises(QuenchError, match="not a name inside"):
        save(prompt(), filename_prefix="../out")
    assert not list(tmp_path.rglob("*.safetensors"))
    path = tmp_path / "output" / save(prompt())
    for name in (str(path), "../output/" + path.name):
        assert "not a name inside" in QuenchLoadConditioning.validate_inputs(name)
    tensors, sound = load_file(path), {"format_version": 1, "positive": [[{"tensor": "0"}, {"dict": {}}]]}
    for record, more, message in (
        (None, {}, "holds no conditioning"),
        (sound | {"format_version": 2}, {}, "format 2.*Update Quench"),
        (sound | {"positive": [[{"tensor": "9"}, {"dict": {}}]]}, {}, "is damaged"),
        (sound | {"negative": 3}, {}, "is damaged"),
        (sound, {"0": torch.full((1, 2, 2), torch.nan)}, "NaN or infinite"),
    ):
        save_file(tensors | more, path.with_name("bad"), record and {"quench.conditioning": json.dumps(record)})
        with pytest.raises(QuenchError, match=message):
            load("conditioning/bad")
