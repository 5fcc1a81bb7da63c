"""ComfyUI's real frontend in headless Chromium, against a test server."""

import contextlib
import os
import shutil

import pytest

_QUIET = ["--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"]
_QUIET += ["--disable-component-update", "--disable-sync"]
_SETTINGS = {
    "Comfy.TutorialCompleted": True,
    "Comfy.Minimap.Visible": False,
    "Comfy.Graph.CanvasInfo": False,
    "LiteGraph.Canvas.MaximumFps": 10,  # there is no GPU to draw with
}


def require_browser():
    """Chromium's path. It skips the test, or the module if called at its top."""
    pytest.importorskip("playwright", reason="the browser tests need Playwright: pip install playwright")
    names = (os.environ.get("CHROMIUM", ""), "chromium", "chromium-browser", "google-chrome")
    if path := next(filter(None, map(shutil.which, names)), None):
        return path
    pytest.skip("the browser tests need chromium on PATH, or its path in CHROMIUM", allow_module_level=True)


@contextlib.contextmanager
def browsing(server, size=(1500, 900), scale=1):
    from playwright.sync_api import sync_playwright

    server.request("/settings", _SETTINGS)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=require_browser(), args=_QUIET)
        try:
            viewport = {"width": size[0], "height": size[1]}
            page = browser.new_page(viewport=viewport, device_scale_factor=scale, reduced_motion="reduce")
            page.set_default_timeout(120_000)
            yield Frontend(page, server)
        finally:
            browser.close()


class Frontend:
    """Nodes are named by their ID in the graph."""

    def __init__(self, page, server):
        self.page, self.server, self.errors = page, server, []
        page.on("pageerror", lambda error: self.errors.append(error.stack))
        page.on("dialog", lambda dialog: dialog.accept())  # "leave this page?"
        self.reload()

    def reload(self):
        self.page.goto(self.server.url)
        self.wait("window.app?.vueAppReady && app.extensionManager.workflow?.activeWorkflow")
        self.wait("!app.extensionManager.spinner && !document.querySelector('#splash-loader')")

    def wait(self, condition, argument=None):
        self.page.wait_for_function(condition, arg=argument, polling=200)

    def on(self, node, expression):
        """The value of a JavaScript expression about `node`."""
        return self.page.evaluate(f"id => (node => {expression})(app.graph.getNodeById(id))", node)

    def set(self, setting, value):
        self.page.evaluate("([name, value]) => app.extensionManager.setting.set(name, value)", [setting, value])

    def draw(self):
        self.page.evaluate("async () => { app.canvas.draw(true, true); await new Promise(requestAnimationFrame) }")

    def look(self, left=0, top=0, scale=1):
        """Put this point of the graph at the top left of the free part of the canvas."""
        view = [80 / scale - left, 130 / scale - top, scale]
        self.page.evaluate("([x, y, s]) => { app.canvas.ds.offset = [x, y]; app.canvas.ds.scale = s }", view)
        self.draw()

    def load(self, workflow):
        self.page.evaluate("workflow => app.loadGraphData(workflow)", workflow)
        self.draw()

    def load_prompt(self, prompt):
        self.page.evaluate("prompt => app.loadApiJson(prompt, 'test')", prompt)
        self.draw()

    def workflow(self):
        return self.page.evaluate("async () => JSON.parse(JSON.stringify((await app.graphToPrompt()).workflow))")

    def prompt(self):
        found = self.page.evaluate("async () => (await app.graphToPrompt()).output")
        return {key: {"class_type": node["class_type"], "inputs": node["inputs"]} for key, node in found.items()}

    def search(self, text, at=(700, 700)):
        """Double-click the canvas and type. Returns the results' locator."""
        self.page.mouse.dblclick(*at)
        self.page.get_by_role("dialog").get_by_role("combobox").fill(text)
        return self.page.get_by_test_id("result-item")

    def point(self, node, expression):
        """Where on the screen a position in the graph is."""
        self.draw()
        return self.on(node, f"[...app.canvasPosToClientPos({expression})]")

    def wire(self, source, output, target, name):
        """Drag a link with the mouse."""
        self.page.mouse.move(*self.point(source, f"node.getOutputPos({output})"))
        self.page.mouse.down()
        self.page.mouse.move(*self.point(target, f"node.getInputPos(node.findInputSlot({name!r}))"), steps=4)
        self.page.mouse.up()

    def click_widget(self, node, name):
        y = f"node.pos[1] + node.widgets.find(widget => widget.name == {name!r}).y + 10"
        self.page.mouse.click(*self.point(node, f"[node.pos[0] + node.size[0] / 2, {y}]"))
        self.draw()

    def visible(self, node):
        return self.on(node, "node.widgets.filter(widget => node.isWidgetVisible(widget)).map(widget => widget.name)")

    def text(self, node):
        lines = "node.widgets.find(widget => widget.name == 'quench_text').element.children"
        return self.on(node, f"[...{lines}].map(line => line.textContent).join('\\n')")

    def run(self):
        """Press Run, and wait until the page has heard of the end."""
        self.page.evaluate(
            """() => {
                window.ended = null
                for (const end of ['execution_success', 'execution_error'])
                    app.api.addEventListener(end, ({detail}) => { window.ended = detail }, {once: true})
            }"""
        )
        with self.page.expect_response("**/prompt") as answer:
            self.page.get_by_test_id("queue-button").click()
        assert answer.value.ok, answer.value.text()
        self.wait("window.ended")
        self.draw()
        return self.server.wait(answer.value.json()["prompt_id"])
