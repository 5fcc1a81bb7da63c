"""Two read-only routes, through which `quench run` learns which models the server has and what they are."""

from __future__ import annotations

import asyncio
import importlib
import sys
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING

from ....errors import QuenchError

if TYPE_CHECKING:
    from aiohttp import web

_QUESTIONS = {"/quench/catalog": ("catalog", ()), "/quench/describe": ("describe", ("shelf", "name"))}


def add_routes() -> None:
    server = getattr(sys.modules.get("server"), "PromptServer", None)
    table = getattr(getattr(server, "instance", None), "routes", None)
    if table is None:  # the nodes are being loaded without a server
        return
    taken = {getattr(route, "path", None) for route in table}  # by a second clone; aiohttp refuses a route twice
    for path, (function, fields) in _QUESTIONS.items():
        if path not in taken:
            table.get(path)(_handler(function, fields))


def _handler(function: str, fields: tuple[str, ...]) -> Callable[[web.Request], Awaitable[web.Response]]:
    from aiohttp import web

    def answer(arguments: list[str]) -> object:
        from ..contract import require

        require("files")
        return getattr(importlib.import_module(".catalog", __package__), function)(*arguments)

    async def handle(request: web.Request) -> web.Response:
        try:
            return web.json_response(await asyncio.to_thread(answer, [request.query.get(name, "") for name in fields]))
        except QuenchError as error:
            return web.json_response({"error": {"message": str(error)}}, status=400)

    return handle
