"""Quench Optimize's chart and table, after a real measurement on the server."""

import pytest

from comfyui_quench.tuning.settings import INPUT, Setting
from comfyui_quench.tuning.trials import TOO_ROUGH, Trial, table
from support.browser import require_browser
from support.frontend import start
from support.server import node

require_browser()
pytestmark = pytest.mark.slow

PALETTE = "Comfy.ColorPalette"
LOOK = """() => {
    const panel = [...document.querySelectorAll('.quench-text:has(svg)')].find(each => each.checkVisibility())
    if (!panel || panel.scrollHeight > panel.clientHeight + 1 || panel.scrollWidth > panel.clientWidth + 1) return false
    const labels = [...panel.querySelectorAll('svg text')], boxes = labels.map(each => each.getBoundingClientRect())
    const frame = panel.querySelector('svg').getBoundingClientRect()
    const apart = (a, b) => a.right <= b.left || b.right <= a.left || a.bottom - 3 <= b.top || b.bottom - 3 <= a.top
    const light = colour => colour.match(/[\\d.]+/g).slice(0, 3).reduce((sum, each) => sum + each / 765, 0)
    return {
        labels: labels.map(each => each.textContent),
        marks: panel.querySelectorAll('svg circle, svg rect').length,
        rows: [...panel.querySelectorAll('tr')].map(row => row.cells[1].textContent),
        legible: boxes.every((a, i) => a.right <= frame.right + 1 && boxes.slice(i + 1).every(b => apart(a, b))),
        contrast: Math.abs(light(getComputedStyle(labels[0]).fill) - light(getComputedStyle(panel).backgroundColor)),
    }
}"""


@pytest.mark.parametrize("palette", ["dark", "light"])
def test_the_trials_are_drawn_and_a_saved_workflow_keeps_them(either, palette):
    either.set(PALETTE, palette)
    optimize = node("QuenchOptimize", goal="fastest", conditioning=["text", 0], latent=["latent", 0])
    number = start(either, optimize, places={"m1": (0, 0)})["m1"]
    trials = either.run()[str(number)]["quench_chart"][0]["trials"]
    for reload in (False, True):
        if reload:
            either.load(either.workflow())
            either.look()
        found = either.page.wait_for_function(LOOK, polling=100, timeout=20_000).json_value()
        assert found["rows"][1:] == [row["name"] for row in trials] and len(trials) > 3
        assert found["marks"] == sum(row["ms"] is not None and row["error"] is not None for row in trials)
        assert all(any(word in label for label in found["labels"]) for word in ("input", "chosen", "max_error"))
        assert found["legible"] and found["contrast"] > 0.5


@pytest.mark.parametrize("palette", ["dark", "light"])
def test_crowded_points_keep_their_labels_apart_and_names_stay_text(either, palette):
    """The figures are made up."""
    either.set(PALETTE, palette)
    figures = {
        INPUT: (1.24, 0.0),
        Setting("int8", "auto", "blocks"): (0.61, 0.0112),
        Setting("int8", "auto", "blocks", "auto"): (0.55, 0.0121),
        Setting("int8", "auto", "blocks+graphs", "auto"): (0.56, 0.0121),
        Setting(compile="blocks", attention="auto"): (1.02, 0.004),
        Setting("<img src=x>", "auto", "blocks", "auto"): (0.6, 0.034),
        Setting("W4A4_SVD", "auto", "blocks", "auto"): (0.38, 0.19),
    }
    trials = [Trial(setting, [time], error, 41.0 * (setting != INPUT)) for setting, (time, error) in figures.items()]
    trials[-1].reason = TOO_ROUGH
    rows = [trial.row(trials[0], trials[2]) for trial in trials]
    number = start(either, node("QuenchOptimize"), places={"m1": (0, 0)})["m1"]
    shown = [f"Goal fastest\n{table(rows)}", False, {"max_error": 0.15, "trials": rows}]
    either.page.evaluate("([id, shown]) => app.canvas.graph.getNodeById(id).showQuenchText(...shown)", [number, shown])
    either.draw()
    found = either.page.wait_for_function(LOOK, polling=100, timeout=20_000).json_value()
    assert found["legible"] and found["marks"] == 7 and found["rows"][1:] == [row["name"] for row in rows]
