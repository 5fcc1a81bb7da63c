"""What happened to the blocks of a compiled model, for the report."""

from __future__ import annotations

import collections
import logging
from dataclasses import dataclass, field
from typing import TypedDict


class Process:
    graphs_compiled = 0


class GraphReport(TypedDict):
    blocks: int
    captures: int
    without: dict[str | None, int]  # blocks, by the reason
    summary: str


@dataclass
class History:
    blocks: dict[str, str | None] = field(default_factory=dict)  # name -> why it last ran eagerly, or None
    ways: dict[str, str] = field(default_factory=dict)  # name -> package, torch.compile, cuda graph or eager
    graphs: dict[str, str | None] = field(default_factory=dict)  # name -> why it last ran as no CUDA graph, or None
    graphs_asked_for: bool = False
    captures: int = 0
    recompiles: list[dict[str, str]] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    packages_built: int = 0
    packages_loaded: int = 0

    def ran(self, name: str, way: str, reason: str | None = None) -> None:
        self.ways[name], self.blocks[name] = way, reason

    def graph_report(self) -> GraphReport:
        """Which blocks last ran as CUDA graphs, and why the others did not."""
        reasons = collections.Counter(self.graphs.values())
        replayed = reasons.pop(None, 0)
        why = "as cuda_graphs is on" if self.graphs_asked_for else "as the card was waiting for Python"
        lines = [f"CUDA graphs: {replayed} blocks, {why}"] if replayed else []
        lines += [f"No CUDA graph: {count} blocks, as {reason}" for reason, count in reasons.items()]
        return {"blocks": replayed, "captures": self.captures, "without": dict(reasons), "summary": "\n".join(lines)}

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)
            logging.getLogger("comfyui_quench").warning("Quench: %s", text)
