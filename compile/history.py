"""What happened to the blocks of a compiled model, for the report."""

from __future__ import annotations

import logging
from dataclasses import dataclass, field


class Process:
    graphs_compiled = 0


@dataclass
class History:
    blocks: dict[str, str | None] = field(default_factory=dict)  # name -> why it last ran eagerly, or None
    ways: dict[str, str] = field(default_factory=dict)  # name -> package, torch.compile, cuda graph or eager
    recompiles: list[dict[str, str]] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    packages_built: int = 0
    packages_loaded: int = 0

    def ran(self, name: str, way: str, reason: str | None = None) -> None:
        self.ways[name], self.blocks[name] = way, reason

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)
            logging.getLogger("comfyui_quench").warning("Quench: %s", text)
