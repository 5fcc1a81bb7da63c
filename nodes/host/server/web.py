"""Serve the extension, help pages and templates from a folder whose name ComfyUI's own routes trip over."""

from __future__ import annotations

import re
import sys
import urllib.parse
from pathlib import Path

from aiohttp import web


def serve_from(path: str) -> None:
    server = getattr(sys.modules.get("server"), "PromptServer", None)
    if instance := getattr(server, "instance", None):  # the nodes can be loaded without a server
        add_route(instance.routes, Path(path))


def add_route(routes: web.RouteTableDef, folder: Path) -> None:
    name = folder.name
    files: dict[str, Path] = {}
    if urllib.parse.quote(name) != name:  # aiohttp never matches a static route with a space in it
        files |= _listed("extensions", name, folder / "web", "**/*.*")
        files |= _listed("workflow_templates", name, folder / "example_workflows", "*.*")
    if (stem := name.partition(".")[0]) != name:  # the frontend asks for help under the name up to its first dot
        files |= _listed("extensions", stem, folder / "web", "docs/*.md")

    async def send(request: web.Request) -> web.FileResponse:
        return web.FileResponse(files[request.match_info["file"]])

    if files and not {"{", "}", "%"} & set(name):  # a route cannot spell these
        routes.get(f"/{{file:{'|'.join(map(re.escape, files))}}}")(send)


def _listed(route: str, name: str, root: Path, pattern: str) -> dict[str, Path]:
    return {f"{route}/{name}/{path.relative_to(root).as_posix()}": path for path in root.glob(pattern)}
