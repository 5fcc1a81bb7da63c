"""Fixtures for tests of the nodes in the frontend. QUENCH_SCREENSHOTS names a folder to keep pictures in."""

import os
from pathlib import Path

import pytest

from .browser import browsing
from .server import node, workflow

NODES_2 = "Comfy.VueNodes.Enabled"
ALWAYS_SHOWN = "Comfy.Node.AlwaysShowAdvancedWidgets"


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
    session.set(NODES_2, False)
    session.set(ALWAYS_SHOWN, False)
    session.close_panel()
    assert not [error for error in session.errors if "/extensions/" in error]


@pytest.fixture(params=["classic", "nodes 2.0"])
def either(ui, request):
    """`ui`, with each of the two ways to draw nodes."""
    ui.set(NODES_2, request.param != "classic")
    return ui


def numbered(prompt):
    """The frontend's IDs are numbers. Returns the prompt with such, and the number for each name."""
    ids = {name: index + 1 for index, name in enumerate(prompt)}

    def inputs(entry):
        return {k: [str(ids[v[0]]), v[1]] if isinstance(v, list) else v for k, v in entry["inputs"].items()}

    return {str(ids[name]): node(entry["class_type"], **inputs(entry)) for name, entry in prompt.items()}, ids


def start(ui, *chain, places, more=None):
    """A sampling workflow with the nodes of `places` in view, and the others below."""
    prompt = workflow(*chain) | (more or {})
    del prompt["show"]
    prompt, ids = numbered(prompt)
    ui.load_prompt(prompt)
    for name, number in ids.items():
        ui.on(number, f"void node.setPos(...{list(places.get(name, (400 * number, 2000)))})")
    ui.look()
    ui.click_canvas()
    return ids
