"""The text on a node is that of the latest run, or is marked as old."""

import pytest

from support.browser import require_browser
from support.frontend import NODES_2, start
from support.server import Refused, node

require_browser()
pytestmark = pytest.mark.slow

OLD = "From an earlier run:\n"
PLACES = {"m1": (0, 0), "report": (480, 0)}


def seen(ui, number):
    """The text that the page shows on a node. It fails unless all of it is in view."""
    find = """id => {
        const node = app.canvas.graph.getNodeById(id)
        const panel = LiteGraph.vueNodesMode ? document.querySelector(`[data-node-id='${id}'] .quench-text`)
            : node.widgets.find(widget => widget.name == 'quench_text')?.element
        const fits = panel?.checkVisibility() && panel.scrollHeight <= panel.clientHeight + 1
        return fits && [...panel.children].map(line => line.textContent).join('\\n')
    }"""
    ui.draw()
    return ui.page.wait_for_function(find, arg=number, polling=100, timeout=20_000).json_value()


def texts(outputs):
    return {key.split(":")[-1]: output["text"][0] for key, output in outputs.items() if "text" in output}


def assert_shown(ui, outputs, *numbers, mark=""):
    assert [seen(ui, each) for each in numbers] == [mark + texts(outputs)[str(each)] for each in numbers]


def optimized(ui):
    ids = start(ui, node("QuenchOptimize"), places=PLACES)
    return ids["m1"], ids["report"], ids


def goal(ui, optimize):
    return ui.prompt()[str(optimize)]["inputs"]["goal"]


def test_a_run_after_an_undo_shows_its_text(either):
    optimize, report, _ = optimized(either)
    first = either.run()
    either.move(optimize)
    either.undo()
    assert_shown(either, first, optimize, report)
    either.edit(optimize, goal="smallest")
    second = either.run()
    assert texts(second)[str(optimize)] != texts(first)[str(optimize)]
    assert_shown(either, second, optimize, report)
    either.set(NODES_2, not either.page.evaluate("LiteGraph.vueNodesMode"))
    assert either.text(report) == texts(second)[str(report)]
    either.page.locator(".quench-text", has_text="Size: ").wait_for()


def test_undo_takes_back_the_edit_and_leaves_the_text(either):
    more = {"file": node("QuenchSaveModel", model=["m1", 0], filename_prefix="undo")}
    ids = start(either, node("QuenchOptimize"), places=PLACES | {"file": (950, 0)}, more=more)
    optimize, shown = ids["m1"], (ids["m1"], ids["report"], ids["file"])
    either.edit(ids["sampler"], control_after_generate="fixed")  # a new seed is an edit of its own
    either.run()
    either.edit(optimize, goal="smallest")
    outputs = either.run()
    assert_shown(either, outputs, *shown)
    for keys, expected in [("Control+z", "balanced"), ("Control+y", "smallest"), ("Control+z", "balanced")]:
        either.undo(keys)
        assert goal(either, optimize) == expected
        assert_shown(either, outputs, *shown)


def test_a_run_that_ends_in_another_tab(either):
    optimize, report, _ = optimized(either)
    first = either.run()
    either.edit(optimize, goal="smallest")
    held = []
    either.page.route("**/prompt", lambda route: held.append(route), times=1)
    with either.page.expect_request("**/prompt"):
        either.press_run()
    with either.in_another_tab("Comfy.DuplicateWorkflow"):  # whose nodes have the same IDs
        with either.running():
            held[0].continue_()
        either.look()
        assert_shown(either, first, optimize, report, mark=OLD)
    assert_shown(either, either.outputs(), optimize, report)


def test_a_failed_run_marks_what_it_did_not_reach(either):
    optimize, report, ids = optimized(either)
    first = either.run()

    def fail():
        with pytest.raises(Refused, match="outside the output folder"):
            either.run()
        either.close_panel()

    either.edit(ids["save"], filename_prefix="../outside")
    either.on(ids["save"], f"void node.connect(0, app.graph.getNodeById({report}), 'after')")
    either.edit(optimize, goal="smallest")
    fail()
    chose = seen(either, optimize)
    assert "4" in chose and not chose.startswith(OLD) and chose != texts(first)[str(optimize)]
    assert_shown(either, first, report, mark=OLD)
    fail()
    assert seen(either, optimize) == chose  # from ComfyUI's cache, so it still holds
    either.move(report)
    either.undo()
    assert_shown(either, first, report, mark=OLD)
    either.edit(optimize, goal="balanced")  # which may be in the cache too, and then sends no text
    fail()
    assert seen(either, optimize) in (OLD + chose, texts(first)[str(optimize)])


def test_cancel_bypass_and_copy_mark_the_text(ui):
    optimize, report, ids = optimized(ui)
    first = ui.run()
    ui.edit(ids["sampler"], steps=10000)
    with ui.running():
        ui.press_run()
        ui.wait("id => app.graph.getNodeById(id).progress > 0", ids["sampler"])
        assert_shown(ui, first, report, mark=OLD)
        ui.server.request("/interrupt", {})
    assert_shown(ui, first, optimize)
    assert_shown(ui, first, report, mark=OLD)

    ui.edit(ids["sampler"], steps=2)
    ui.select(optimize)
    ui.page.keyboard.press("Control+b")
    assert_shown(ui, bypassed := ui.run(), report)
    assert_shown(ui, first, optimize, mark=OLD)
    assert seen(ui, ui.copy(report)) == OLD + texts(bypassed)[str(report)]


def test_the_text_fits_a_node_that_was_collapsed(either):
    _, report, _ = optimized(either)
    either.select(report)
    either.page.keyboard.press("Alt+c")
    assert either.on(report, "node.collapsed")
    outputs = either.run()
    with either.in_another_tab():
        pass
    either.select(report)
    either.page.keyboard.press("Alt+c")
    assert_shown(either, outputs, report)


def test_the_text_fits_inside_a_subgraph(either):
    _, report, _ = optimized(either)
    subgraph = either.to_subgraph(report)
    outputs = either.run()
    either.on(subgraph, "void app.canvas.openSubgraph(node.subgraph, node)")
    either.draw()
    either.look()
    assert_shown(either, outputs, report)
    either.move(report)
    outputs = either.run()
    either.undo()
    assert_shown(either, outputs, report)


def test_a_node_that_was_made_smaller_stays_so_until_its_text_changes(ui):
    optimize, report, _ = optimized(ui)
    assert_shown(ui, ui.run(), report)
    fitted = ui.on(report, "node.size[1]")
    ui.resize(report, -60)
    ui.move(optimize)
    ui.undo()
    assert ui.on(report, "node.size[1]") == pytest.approx(fitted - 60, abs=5)
    ui.edit(optimize, goal="smallest")
    assert_shown(ui, ui.run(), report)


def test_calibrate_and_compare_show_their_text(either):
    given = {"positive": ["text", 0], "negative": ["text", 0], "latent_image": ["latent", 0], "steps": 2}
    more = {
        "measure": node("QuenchCalibrate", model=["m0", 0], conditioning=["text", 0], latent=["latent", 0], steps=1),
        "compare": node("QuenchCompare", model_a=["m0", 0], model_b=["m1", 0], **given),
    }
    quantize = node("QuenchQuantize", calibration=["measure", 0])
    ids = start(either, quantize, places={"measure": (0, 0), "compare": (480, 0)}, more=more)
    assert_shown(either, outputs := either.run(), ids["measure"], ids["compare"])
    either.load(either.workflow())
    either.run()  # from ComfyUI's cache
    assert_shown(either, outputs, ids["measure"], ids["compare"])
