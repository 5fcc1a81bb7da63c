"""What the frontend fetches from the pack, whatever its folder is called."""

import asyncio
import shutil

import pytest

from support import ROOT
from support.host import require_host

require_host()

from aiohttp import test_utils, web  # noqa: E402

from comfyui_quench.nodes import NODES  # noqa: E402
from comfyui_quench.nodes.host.server.web import add_route  # noqa: E402


def test_every_node_has_a_help_page_and_tooltips():
    schemas = {schema.node_id: schema for schema in (node.define_schema() for node in NODES)}
    assert {path.stem for path in (ROOT / "web" / "docs").iterdir()} == schemas.keys()
    for name, schema in schemas.items():
        page = (ROOT / "web" / "docs" / f"{name}.md").read_text(encoding="utf-8")
        assert page.startswith(f"# {schema.display_name}\n")
        assert schema.category == "Quench" and all(entry.tooltip for entry in schema.inputs)


@pytest.mark.parametrize(
    ("folder", "url", "file"),
    [
        ("quench (1)", "/extensions/quench (1)/quench.js", "web/quench.js"),
        ("кузня", "/workflow_templates/кузня/Quench SDXL.json", "example_workflows/Quench SDXL.json"),
        ("quench-0.1.0", "/extensions/quench-0/docs/QuenchReport.md", "web/docs/QuenchReport.md"),
        ("quench (1)", "/extensions/quench (1)/absent.js", None),
        ("quench", "/extensions/quench/quench.js", None),  # ComfyUI's own route serves this one
    ],
)
def test_a_folder_name_that_the_host_cannot_serve(tmp_path, folder, url, file):
    for part in ("web", "example_workflows"):
        shutil.copytree(ROOT / part, tmp_path / folder / part)
    app, routes = web.Application(), web.RouteTableDef()
    add_route(routes, tmp_path / folder)
    app.add_routes(routes)

    async def fetch():
        async with test_utils.TestClient(test_utils.TestServer(app)) as client, client.get(url) as answer:
            return await answer.read() if answer.ok else None

    assert asyncio.run(fetch()) == (file and (ROOT / file).read_bytes())
