"""ComfyUI's real frontend in headless Chromium, against a test server."""

import contextlib
import itertools
import json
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
_WORKFLOW = "app.extensionManager.workflow.activeWorkflow"
_LOADING = f"{_WORKFLOW}.changeTracker.constructor.isLoadingGraph"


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
            page.set_default_timeout(30_000)
            yield Frontend(page, server)
        finally:
            browser.close()


class Frontend:
    """Nodes are named by their ID in the graph."""

    def __init__(self, page, server):
        self.page, self.server, self.errors = page, server, []
        self._free = itertools.cycle([(300, 860), (400, 860)])  # two clicks on one spot would open the search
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
        return self.page.evaluate(f"id => (node => {expression})(app.canvas.graph.getNodeById(id))", node)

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
        """All imported prompts have one ID, under which the frontend keeps their values. So this gets its own."""
        self.page.evaluate(
            f"""async prompt => {{
                const stores = document.querySelector('#vue-app').__vue_app__.config.globalProperties.$pinia._s
                await app.loadApiJson(prompt, 'test')
                const imported = JSON.parse(JSON.stringify(app.rootGraph.serialize()))
                await app.loadGraphData({{...imported, id: crypto.randomUUID()}}, true, true, {_WORKFLOW})
                stores.get('widgetValue').clearGraph(imported.id)
            }}""",
            prompt,
        )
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

    def drag(self, start, end):
        self.page.mouse.move(*start)
        self.page.mouse.down()
        self.page.mouse.move(*end, steps=4)
        self.page.mouse.up()
        self.draw()

    def wire(self, source, output, target, name):
        start = self.point(source, f"node.getOutputPos({output})")
        self.drag(start, self.point(target, f"node.getInputPos(node.findInputSlot({name!r}))"))

    def title(self, node):
        return self.point(node, "[node.pos[0] + 70, node.pos[1] - 15]")

    def select(self, node):
        self.page.mouse.click(*self.title(node))

    def move(self, node):
        x, y = self.title(node)
        self.drag((x, y), (x + 30, y + 30))

    def resize(self, node, taller):
        x, y = self.point(node, "[node.pos[0] + node.size[0] - 4, node.pos[1] + node.size[1] - 4]")
        self.drag((x, y), (x, y + taller))

    def click_canvas(self):
        """The frontend then makes a step of undo of whatever has changed."""
        self.draw()
        self.page.mouse.click(*next(self._free))
        self.page.wait_for_timeout(150)  # until then it would add the next change to that step

    def edit(self, node, **values):
        for name, value in values.items():
            self.on(node, f"void (node.widgets.find(widget => widget.name == {name!r}).value = {json.dumps(value)})")
        self.click_canvas()

    def undo(self, keys="Control+z"):
        self.click_canvas()
        self.page.evaluate("void (window.before = app.rootGraph.nodes[0])")
        self.page.keyboard.press(keys)
        self.wait(f"app.rootGraph.nodes[0] != before && !{_LOADING}")
        self.draw()

    def copy(self, node):
        """Copy and paste. Returns the new node."""
        count = self.page.evaluate("app.graph.nodes.length")
        self.select(node)
        self.page.keyboard.press("Control+c")
        self.page.mouse.move(600, 500)
        self.page.keyboard.press("Control+v")
        self.wait("count => app.graph.nodes.length > count", count)
        return self.page.evaluate("app.graph.nodes.at(-1).id")

    def command(self, name):
        self.page.evaluate("name => app.extensionManager.command.execute(name)", name)
        self.draw()

    def to_subgraph(self, *nodes):
        self.page.evaluate("ids => app.canvas.selectItems(ids.map(id => app.graph.getNodeById(id)))", nodes)
        self.command("Comfy.Graph.ConvertToSubgraph")
        self.click_canvas()
        return self.page.evaluate("app.graph.nodes.find(node => node.isSubgraphNode()).id")

    def open_panel(self):
        self.page.get_by_role("button", name="Toggle properties panel").click()
        return self.page.get_by_test_id("properties-panel")

    def close_panel(self):
        if self.page.get_by_test_id("properties-panel").count():
            self.open_panel()

    @contextlib.contextmanager
    def in_another_tab(self, command="Comfy.NewBlankWorkflow"):
        name = self.page.evaluate(f"{_WORKFLOW}.filename")
        self.command(command)
        self.wait(f"name => {_WORKFLOW}.filename != name && !{_LOADING}", name)
        yield
        self.page.locator(".workflow-tab").get_by_text(name, exact=True).click()
        self.wait(f"name => {_WORKFLOW}.filename == name && !{_LOADING}", name)
        self.click_canvas()  # which takes the keys again

    def save(self, name):
        self.page.evaluate("void app.extensionManager.command.execute('Comfy.SaveWorkflowAs')")
        self.page.get_by_role("dialog").get_by_role("textbox").fill(name)
        with self.page.expect_response(lambda answer: f"{name}.json" in answer.url and answer.request.method == "POST"):
            self.page.keyboard.press("Enter")
        self.wait(f"name => {_WORKFLOW}.filename == name", name)

    def click_widget(self, node, name):
        y = f"node.pos[1] + node.widgets.find(widget => widget.name == {name!r}).y + 10"
        self.page.mouse.click(*self.point(node, f"[node.pos[0] + node.size[0] / 2, {y}]"))
        self.draw()

    def visible(self, node):
        """Newer frontends draw only the row of an input that is connected."""
        shown = "node.isWidgetVisible(widget) || node.isWidgetRowVisible?.(widget)"
        return self.on(node, f"node.widgets.filter(widget => {shown}).map(widget => widget.name)")

    def text(self, node):
        lines = "node.widgets.find(widget => widget.name == 'quench_text').element.children"
        return self.on(node, f"[...{lines}].map(line => line.textContent).join('\\n')")

    @contextlib.contextmanager
    def running(self):
        """Wait, at the end, until the page has heard that a run is over."""
        self.page.evaluate(
            """() => {
                window.ended = null
                for (const end of ['execution_success', 'execution_error', 'execution_interrupted'])
                    app.api.addEventListener(end, ({detail}) => { window.ended = detail }, {once: true})
            }"""
        )
        yield
        self.wait("window.ended")
        self.draw()

    def press_run(self):
        self.page.get_by_test_id("queue-button").click()

    def outputs(self):
        return self.server.wait(self.page.evaluate("ended.prompt_id"))

    def run(self):
        with self.running():
            with self.page.expect_response("**/prompt") as answer:
                self.press_run()
            assert answer.value.ok, answer.value.text()
        return self.outputs()
