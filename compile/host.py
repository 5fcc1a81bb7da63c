"""What a runner needs from the program that owns the weights."""

from __future__ import annotations

import contextlib
import itertools
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import torch
from torch import nn

from .packages.store import default_folder


class Host:
    """This one serves plain modules."""

    version = "none"

    def holding(self, name: str, block: nn.Module) -> AbstractContextManager[Any]:
        """Keep all of the block's weights on its device."""
        return contextlib.nullcontext()

    def simplify(self, arguments: dict[str, Any], reads: frozenset[str] | None) -> dict[str, Any]:
        """Keyword arguments without what would tie a graph to one block or one step.

        `reads` has the names that the block's code may look up, or is None if foreign code runs inside it.
        """
        return arguments

    def device_of(self, block: nn.Module) -> torch.device:
        return next((t.device for t in itertools.chain(block.parameters(), block.buffers())), torch.device("cpu"))

    def package_folder(self) -> Path:
        return default_folder()

    @staticmethod
    def moves_weights(module_name: str) -> bool:
        """Whether a Python module is the host's memory management, which leaves no trace in a graph."""
        return False

    @staticmethod
    def is_load_state(attribute: str) -> bool:
        """Whether a module's attribute only says where its weights are."""
        return False
