"""The nodes in ComfyUI's real frontend. QUENCH_SCREENSHOTS names a folder to keep pictures in."""

import json
import os
from pathlib import Path

import pytest

from support.browser import browsing, require_browser
from support.server import node, workflow

require_browser()
pytestmark = pytest.mark.slow

MARKUP = "<b id=bold>bold</b> **more**"


@pytest.fixture(scope="module")
def session(server):
    with browsing(server) as frontend:
        yield frontend


@pytest.fixture
def ui(session, request):
    yield session
    if folder := os.environ.get("QUENCH_SCREENSHOTS"):
        session.page.screenshot(path=Path(folder) / f"{request.node.name}.png")
    session.page.keyboard.press("Escape")
    session.set("Comfy.VueNodes.Enabled", False)
    assert not [error for error in session.errors if "/extensions/" in error]


def numbered(prompt):
    """The frontend's IDs are numbers. Returns the prompt with such, and the number for each name."""
    ids = {name: index + 1 for index, name in enumerate(prompt)}

    def inputs(entry):
        return {k: [str(ids[v[0]]), v[1]] if isinstance(v, list) else v for k, v in entry["inputs"].items()}

    return {str(ids[name]): node(entry["class_type"], **inputs(entry)) for name, entry in prompt.items()}, ids


def start(ui, *chain, places):
    """A sampling workflow with the nodes of `places` in view, and the others below."""
    prompt = workflow(*chain)
    del prompt["show"]
    prompt, ids = numbered(prompt)
    ui.load_prompt(prompt)
    for name, number in ids.items():
        ui.on(number, f"void node.setPos(...{list(places.get(name, (400 * number, 2000)))})")
    ui.look()
    return ids


@pytest.mark.parametrize(
    ("word", "found"),
    [
        ("SDNQ", ["Quench Load Model", "Quench Optimize", "Quench Quantize"]),
        ("int8", ["Quench Optimize", "Quench Quantize"]),
        ("compile", ["Quench Compile", "Quench Optimize"]),
        ("TeaCache", ["Quench Step Cache"]),
    ],
)
def test_search_finds_our_nodes(ui, word, found):
    ui.load({"nodes": [], "links": [], "version": 0.4})
    results = ui.search(word)
    for name in found:
        results.get_by_text(name, exact=True).wait_for()


def test_add_wire_run_save_and_reload(ui):
    ids = start(ui, places={"m0": (0, 0), "sampler": (900, 0), "report": (900, 330)})
    ui.search("Quench Optimize", at=(500, 400)).get_by_text("Quench Optimize", exact=True).click()
    ui.page.mouse.move(680, 300, steps=3)
    ui.page.mouse.click(690, 300)  # the new node follows the mouse until then
    added = ui.page.evaluate("app.graph.nodes.find(node => node.type == 'QuenchOptimize').id")
    assert ui.text(added).startswith("Run the workflow")
    ui.wire(ids["m0"], 0, added, "model")
    ui.wire(added, 0, ids["sampler"], "model")
    ui.wire(added, 0, ids["report"], "model")
    assert ui.prompt()[str(added)]["inputs"] == {"goal": "balanced", "model": [str(ids["m0"]), 0]}

    outputs = ui.run()
    chose, ran = (outputs[str(each)]["text"][0] for each in (added, ids["report"]))
    assert "weights: int8" in chose and " x int8 on int8" in ran and chose in ran
    assert (ui.text(added), ui.text(ids["report"])) == (chose, ran)
    shown = ui.page.locator(".quench-text", has_text="Size: ")
    assert shown.is_visible()
    ui.wait("panel => panel.scrollHeight <= panel.clientHeight + 1", shown.element_handle())

    ui.page.keyboard.press("Control+s")
    ui.page.get_by_role("dialog").get_by_role("textbox").fill("mine")
    with ui.page.expect_response(lambda answer: "mine.json" in answer.url and answer.request.method == "POST"):
        ui.page.keyboard.press("Enter")
    saved = json.loads((ui.server.base / "user" / "default" / "workflows" / "mine.json").read_text())
    assert [each["widgets_values"] for each in saved["nodes"] if each["type"] == "QuenchOptimize"] == [["balanced"]]
    before = ui.prompt()
    ui.wait("app.extensionManager.workflow.activeWorkflow.filename == 'mine'")
    ui.reload()
    ui.wait("id => app.graph.getNodeById(id)?.type == 'QuenchOptimize'", added)
    assert ui.prompt() == before
    assert ui.text(ids["report"]) == f"From the last run:\n{ran}"
    ui.run()
    assert ui.text(added) == chose  # from ComfyUI's cache this time


def test_advanced_inputs_fold_and_keep_their_places(ui):
    ids = start(ui, node("QuenchQuantize", svd_rank=8), places={"m1": (0, 0)})
    quantize, inputs = (
        ids["m1"],
        ui.server.request("/object_info/QuenchQuantize")["QuenchQuantize"]["input"]["optional"],
    )
    widgets = {name: settings for name, (_, settings) in inputs.items() if "default" in settings}
    basic = [name for name, settings in widgets.items() if not settings["advanced"] or name == "svd_rank"]
    assert ui.visible(quantize) == [*basic, "quench_fold"]
    height = ui.on(quantize, "node.size[1]")
    assert not ui.page.get_by_placeholder("skip").is_visible()

    ui.click_widget(quantize, "quench_fold")
    assert ui.visible(quantize) == [*widgets, "quench_fold"]
    ui.page.get_by_placeholder("skip").fill("img_mlp")
    ui.click_widget(quantize, "quench_fold")
    assert set(ui.visible(quantize)) == {*basic, "skip", "quench_fold"}

    values = {name: settings["default"] for name, settings in widgets.items()} | {"svd_rank": 8, "skip": "img_mlp"}
    saved = ui.workflow()
    entry = next(each for each in saved["nodes"] if each["type"] == "QuenchQuantize")
    assert entry["widgets_values"] == list(values.values())
    ui.load(saved)
    assert ui.prompt()[str(quantize)]["inputs"] == values | {"model": [str(ids["m0"]), 0]}
    assert height < ui.on(quantize, "node.size[1]") < height + 100


def test_names_and_errors_stay_text(ui):
    ids = start(ui, node("QuenchQuantize", skip=MARKUP), places={"report": (0, 0)})
    ui.run()
    assert MARKUP in ui.text(ids["report"])
    ui.load(ui.workflow())
    assert MARKUP in ui.text(ids["report"]) and not ui.page.locator("#bold").count()

    ui.on(ids["m1"], f"void (node.widgets.find(widget => widget.name == 'overrides').value = {MARKUP!r})")
    with pytest.raises(Exception, match="overrides: cannot read"):
        ui.run()
    assert not ui.page.locator("#bold").count()


def test_the_help_page_opens(ui):
    ids = start(ui, node("QuenchOptimize"), places={"m1": (100, 100)})
    ui.page.mouse.click(*ui.point(ids["m1"], "[node.pos[0] + 200, node.pos[1] - 15]"))
    ui.page.get_by_test_id("info-button").click()
    ui.page.get_by_role("cell", name="smallest", exact=True).wait_for()
    ui.page.get_by_role("button", name="Toggle properties panel").click()


def test_nodes_2_shows_the_text_and_folds_by_itself(ui):
    ui.set("Comfy.VueNodes.Enabled", True)
    chain = node("QuenchOptimize"), node("QuenchQuantize", weights_dtype="uint4")
    ids = start(ui, *chain, places={"m1": (0, 0), "m2": (480, 0), "report": (920, 0)})
    ui.run()
    quantize, report = (ui.page.locator(f"[data-node-id='{ids[name]}']") for name in ("m2", "report"))
    report.get_by_text("weights: a later node set it").wait_for()
    assert not quantize.get_by_text("svd_rank").count()
    assert quantize.get_by_text("Show advanced inputs").count() == 1
    quantize.get_by_text("Show advanced inputs").click()
    quantize.get_by_text("hadamard").wait_for()
    quantize.get_by_role("textbox", name="skip").wait_for()
