"""The nodes in ComfyUI's real frontend."""

import json

import pytest

from support import ROOT
from support.browser import require_browser
from support.frontend import ALWAYS_SHOWN, NODES_2, start
from support.server import node

require_browser()
pytestmark = pytest.mark.slow

MARKUP = "<b id=bold>bold</b> **more**"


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
    assert ui.prompt()[str(added)]["inputs"] == {
        "goal": "balanced",
        "max_error": 0,
        "remeasure": 0,
        "pin": "",
        "model": [str(ids["m0"]), 0],
    }

    outputs = ui.run()
    chose, ran = (outputs[str(each)]["text"][0] for each in (added, ids["report"]))
    assert "weights: int8" in chose and " x int8 on int8" in ran and chose in ran
    assert (ui.text(added), ui.text(ids["report"])) == (chose, ran)
    shown = ui.page.locator(".quench-text", has_text="Size: ")
    assert shown.is_visible()
    ui.wait("panel => panel.scrollHeight <= panel.clientHeight + 1", shown.element_handle())

    ui.save("mine")
    saved = json.loads((ui.server.base / "user" / "default" / "workflows" / "mine.json").read_text())
    assert [each["widgets_values"] for each in saved["nodes"] if each["type"] == "QuenchOptimize"] == [
        ["balanced", 0, 0, ""]
    ]
    before = ui.prompt()
    ui.reload()
    ui.wait("id => app.graph.getNodeById(id)?.type == 'QuenchOptimize'", added)
    assert ui.prompt() == before
    assert ui.text(ids["report"]) == f"From an earlier run:\n{ran}"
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
    ui.page.get_by_role("button", name="Node Info").click()
    ui.page.get_by_role("cell", name="smallest", exact=True).wait_for()
    ui.page.get_by_role("button", name="Toggle properties panel").click()


def test_nodes_2_shows_the_text_and_folds_by_itself(ui):
    ui.set(NODES_2, True)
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


def height(ui, number):
    ui.draw()
    return ui.on(number, "node.size[1]")


def spare(ui, number):
    """The height that the node has beyond what its inputs need."""
    return height(ui, number) - ui.on(number, "node.computeSize()[1]")


def test_a_folded_node_keeps_the_height_that_it_was_given(ui):
    quantize = start(ui, node("QuenchQuantize"), places={"m1": (0, 0)})["m1"]
    folded = height(ui, quantize)
    ui.resize(quantize, 120)
    tall = height(ui, quantize)
    assert tall == pytest.approx(folded + 120, abs=5)

    ui.move(quantize)
    ui.undo()
    assert height(ui, quantize) == tall
    assert height(ui, ui.copy(quantize)) == tall
    with ui.in_another_tab():
        pass
    assert height(ui, quantize) == tall
    ui.look()
    ui.click_widget(quantize, "quench_fold")
    assert height(ui, quantize) > tall + 100
    ui.click_widget(quantize, "quench_fold")
    assert height(ui, quantize) == tall
    ui.save("tall")
    ui.reload()
    ui.wait("id => app.graph.getNodeById(id)?.type == 'QuenchQuantize'", quantize)
    assert height(ui, quantize) == tall


def test_a_node_saved_with_room_for_every_input_is_fitted(ui):
    ui.load(json.loads((ROOT / "tests" / "fixtures" / "released_flux_workflow.json").read_text()))
    assert spare(ui, ui.page.evaluate("app.graph.nodes.find(node => node.type == 'QuenchCompile').id")) == 0


def test_a_node_fits_its_inputs_as_the_setting_changes(ui):
    quantize = start(ui, node("QuenchQuantize"), places={"m1": (0, 0)})["m1"]
    folded, place = height(ui, quantize), ui.on(quantize, "[...node.pos]")
    ui.move(quantize)
    ui.set(ALWAYS_SHOWN, True)
    ui.wait("([id, folded]) => app.graph.getNodeById(id).size[1] > folded", [quantize, folded])  # with no nudge
    assert "svd_rank" in ui.visible(quantize) and spare(ui, quantize) == 0
    ui.undo()
    assert ui.on(quantize, "[...node.pos]") == place and spare(ui, quantize) == 0
    with ui.in_another_tab():
        ui.set(ALWAYS_SHOWN, False)
    assert height(ui, quantize) == folded
    for shown in (True, False):
        ui.set(ALWAYS_SHOWN, shown)
        assert spare(ui, quantize) == 0
    assert height(ui, quantize) == folded


def test_a_node_fits_an_input_that_is_changed_in_the_panel(ui):
    quantize = start(ui, node("QuenchQuantize"), places={"m1": (0, 0)})["m1"]
    folded = height(ui, quantize)
    ui.select(quantize)
    panel = ui.open_panel()
    panel.get_by_text("advanced inputs").click()
    rank = panel.locator(".widget-item", has_text="svd_rank").get_by_role("spinbutton")
    rank.fill("8")
    rank.press("Enter")
    ui.wait("([id, folded]) => app.graph.getNodeById(id).size[1] > folded", [quantize, folded])
    assert "svd_rank" in ui.visible(quantize) and spare(ui, quantize) == 0
    ui.undo()
    assert "svd_rank" not in ui.visible(quantize) and height(ui, quantize) == folded


@pytest.mark.parametrize("x", ["10", "40", "node.size[0] / 2"])
def test_a_link_dropped_on_the_fold_button_finds_no_hidden_input(ui, x):
    more = {"number": node("PrimitiveInt", value=8)}
    ids = start(ui, node("QuenchQuantize"), places={"number": (0, 0), "m1": (500, 0)}, more=more)
    quantize, before = ids["m1"], ui.prompt()
    button = ui.point(quantize, f"[node.pos[0] + {x}, node.pos[1] + node.widgets.at(-1).y + 10]")
    ui.drag(ui.point(ids["number"], "node.getOutputPos(0)"), button)
    assert ui.prompt() == before

    ui.click_widget(quantize, "quench_fold")
    ui.wire(ids["number"], 0, quantize, "svd_rank")
    ui.click_widget(quantize, "quench_fold")
    assert ui.prompt()[str(quantize)]["inputs"]["svd_rank"] == [str(ids["number"]), 0]
    assert "svd_rank" in ui.visible(quantize) and spare(ui, quantize) == 0


def test_a_subgraph_offers_only_inputs_as_parameters(either):
    ids = start(either, node("QuenchOptimize"), node("QuenchQuantize"), places={"m1": (0, 0), "m2": (480, 0)})
    subgraph = either.to_subgraph(ids["m1"], ids["m2"])
    either.select(subgraph)
    either.open_panel()
    either.command("Comfy.Graph.EditSubgraphWidgets")
    labels = either.page.get_by_test_id("subgraph-widget-label")
    labels.first.wait_for()
    offered = labels.all_inner_texts()
    assert {"goal", "weights_dtype", "svd_rank"} <= set(offered)
    assert not [label for label in offered if "advanced" in label or "quench" in label]
