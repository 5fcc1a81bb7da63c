"""The saved workflows: tidy, the same as their API twins in the real frontend, and able to run on small models."""

import itertools
import json
import urllib.parse

import pytest

from support import ROOT
from support.av_files import tracks
from support.browser import browsing, require_browser
from support.server import node
from support.small_files import loader, lora, serving_small_files, text, vae

EXAMPLES = ROOT / "example_workflows"
TEMPLATES = {  # its API twin, and the small model that stands in
    "Quench MiniMax H3": ("h3", "h3"),
    "Quench LTX-2": ("ltx2", "ltx2"),
    "Quench Z-Image": ("z_image", "zimage"),
    "Quench Wan 2.2": ("wan22", "wan"),
    "Quench Qwen-Image": ("qwen_image", "qwen"),
    "Quench SDXL": ("sdxl", "sdxl"),
    "Quench SDNQ with LoRA": ("sdnq_lora", "sdnq"),
    "Quench Quantize and Save": ("quantize_and_save", "flux"),
    "Quench Compare": ("compare", "flux"),
}
TITLE = 30  # the height of a node's title, which is above its position


def read(path):
    return json.loads(path.read_text(encoding="utf-8"))


def twin_of(name):
    return read(EXAMPLES / "api" / f"{TEMPLATES[name][0]}.json")


def test_each_template_has_a_twin_a_thumbnail_and_a_row_in_the_manual():
    for pattern in ("*.json", "*.jpg"):
        assert {path.stem for path in EXAMPLES.glob(pattern)} == TEMPLATES.keys()
    assert {path.stem for path in EXAMPLES.glob("api/*")} == {twin for twin, _ in TEMPLATES.values()}
    manual = (ROOT / "docs" / "optimize.md").read_text(encoding="utf-8")
    assert all(f"| {name} | `{twin}.json` |" in manual for name, (twin, _) in TEMPLATES.items())


@pytest.mark.parametrize("name", TEMPLATES)
def test_it_is_tidy_and_its_note_names_its_files(name):
    saved = read(EXAMPLES / f"{name}.json")
    (note,) = (each for each in saved["nodes"] if each["type"] == "MarkdownNote")
    boxes = {n["id"]: (n["pos"][0], n["pos"][1] - TITLE, n["size"][0], n["size"][1] + TITLE) for n in saved["nodes"]}
    groups = [group["bounding"] for group in saved["groups"]]

    def shared(a, b):
        width, height = (max(0, min(a[i] + a[i + 2], b[i] + b[i + 2]) - max(a[i], b[i])) for i in (0, 1))
        return width * height

    assert not any(shared(*pair) for each in (boxes.values(), groups) for pair in itertools.combinations(each, 2))
    del boxes[note["id"]]
    assert all(any(shared(box, group) == box[2] * box[3] for group in groups) for box in boxes.values())
    inputs = [pair for each in twin_of(name).values() for pair in each["inputs"].items()]
    assert all(value in note["widgets_values"][0] for key, value in inputs if "_name" in key and key != "sampler_name")


@pytest.fixture(scope="module")
def ui(tmp_path_factory):
    require_browser()
    with serving_small_files(tmp_path_factory.mktemp("workflows")) as server, browsing(server) as frontend:
        yield frontend


def assert_is(ui, twin):
    """An input that the twin leaves out must be at its default."""
    prompt = ui.prompt()
    assert {key: each["class_type"] for key, each in prompt.items()} == {k: v["class_type"] for k, v in twin.items()}
    for key, each in prompt.items():
        (info,) = ui.server.request(f"/object_info/{each['class_type']}").values()
        defaults = {}
        for name, (kind, *settings) in info["input"].get("optional", {}).items():
            settings = settings[0] if settings else {}
            options = kind if isinstance(kind, list) else settings.get("options")
            defaults[name] = settings.get("default", options and options[0])
            defaults[name] = defaults[name]["key"] if isinstance(defaults[name], dict) else defaults[name]
        given = twin[key]["inputs"]
        assert each["inputs"] == {name: defaults.get(name) for name in each["inputs"]} | given


def made_small(prompt, model):
    """Small files in place of the real ones, random numbers for the text encoder, and a small, short run."""
    small = {"vae": vae(model)}
    for key, each in prompt.items():
        kind, inputs = each["class_type"], dict(each["inputs"])
        limits = {"width": 96, "height": 96, "length": 9, "frames_number": 9, "steps": 3}
        limits |= {"end_at_step": 2} if inputs.get("add_noise") == "enable" else {"start_at_step": 2}
        inputs |= {name: limit for name, limit in limits.items() if name in inputs}
        if "vae" in inputs and kind != "VAEDecodeAudio":
            inputs["vae"] = ["vae", 0]
        if "audio" in inputs.get("vae_name", ""):
            inputs["vae_name"] = f"tiny_{model}_audio.safetensors"
        if kind == "QuenchCompile":
            inputs["backend"] = "eager"
        if kind in ("QuenchLoadModel", "LoraLoaderModelOnly"):
            inputs |= (lora(model) if "lora_name" in inputs else loader(model))["inputs"]
        small[key] = node(kind, **inputs)
        if kind in ("UNETLoader", "CheckpointLoaderSimple"):
            small[key] = loader(model)
        elif kind == "CLIPTextEncode":
            small[key] = text(model, inputs["text"])
    return small


@pytest.mark.slow
@pytest.mark.parametrize("name", TEMPLATES)
def test_it_loads_as_its_twin_and_runs(ui, name):
    ((pack, names),) = ui.server.request("/workflow_templates").items()
    assert name in names
    ui.load(ui.server.request(urllib.parse.quote(f"/api/workflow_templates/{pack}/{name}.json")))
    assert ui.page.evaluate("app.graph.nodes.every(node => node.type in LiteGraph.registered_node_types)")
    assert_is(ui, twin := twin_of(name))

    model = TEMPLATES[name][1]
    outputs = ui.server.run(made_small(twin, model))
    by_kind = {twin[key]["class_type"]: output for key, output in outputs.items()}
    if "QuenchCompare" in by_kind:
        assert by_kind["QuenchCompare"]["images"] and "PSNR" in by_kind["QuenchCompare"]["text"][0]
    elif "QuenchSaveModel" in by_kind:
        (offered,) = ui.server.request("/object_info/QuenchLoadModel").values()
        assert "flux1-dev-int8_00001_.safetensors" in offered["input"]["required"]["model_name"][1]["options"]
    else:
        (saved,) = (by_kind.get("SaveVideo") or by_kind["SaveImage"])["images"]
        path = ui.server.base / "output" / saved["subfolder"] / saved["filename"]
        assert path.stat().st_size > 2000  # not black
        assert model not in ("h3", "ltx2") or tracks(path)[1].abs().max() > 0
        report = by_kind["QuenchReport"]["text"][0]
        assert f"x {'uint4' if model == 'sdnq' else 'int8'} on " in report and "has not run" not in report
        assert ("LoRA: 2 layers" in report) == (model == "sdnq")


@pytest.mark.slow
def test_the_first_released_workflow_still_loads(ui):
    ui.load(read(ROOT / "tests" / "fixtures" / "released_flux_workflow.json"))
    twin = read(ROOT / "tests" / "fixtures" / "flux_prompt.json")
    (quantize,) = (each for each in twin.values() if each["class_type"] == "QuenchQuantize")
    quantize["inputs"]["hadamard"] = False  # as it was saved
    assert_is(ui, twin | {"13": node("PreviewAny", source=["12", 1])})


@pytest.mark.slow
def test_the_template_browser_opens_one(ui):
    ui.page.evaluate("app.extensionManager.command.execute('Comfy.BrowseTemplates')")
    dialog = ui.page.get_by_role("dialog")
    dialog.get_by_text("any folder-name", exact=True).first.click()
    dialog.get_by_text("Quench SDXL", exact=True).first.click()
    ui.wait("app.graph.nodes.some(node => node.type == 'CheckpointLoaderSimple')")
    assert_is(ui, twin_of("Quench SDXL"))
