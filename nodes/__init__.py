"""The nodes. Their IDs and inputs are permanent, as saved workflows hold them: only ever append."""

from __future__ import annotations

import importlib
import pkgutil

from comfy_api.latest import ComfyExtension, io

NODES: list[type[io.ComfyNode]] = []
for _found in pkgutil.iter_modules(__path__):
    for _name, _value in vars(importlib.import_module(f".{_found.name}", __name__)).items():
        if _name.startswith("Quench") and issubclass(_value, io.ComfyNode) and _value not in NODES:
            NODES.append(_value)
            globals()[_name] = _value


class Quench(ComfyExtension):
    async def on_load(self) -> None:
        from .host.routes import add_routes

        add_routes()

    async def get_node_list(self) -> list[type[io.ComfyNode]]:
        return NODES


def extension() -> ComfyExtension:
    return Quench()
