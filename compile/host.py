"""What a runner needs from the program that owns the weights."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import nn

from ..families.record import Arguments
from ..kernels.store import cache_dir

# What has been worked out about a block; the host drops it when the block changes in any way.
Memo = dict[Hashable, Any]
T = TypeVar("T")


def default_package_folder() -> Path:
    return cache_dir() / "packages"


def recall(memo: Memo | None, key: Hashable, work_out: Callable[[], T]) -> T:
    if memo is None:
        return work_out()
    if (value := memo.get(key)) is None:
        value = memo[key] = work_out()
    return value


class Host:
    """This one serves plain modules."""

    version = "none"
    batch = 0  # of the model's call, if it is known

    def holding(self, name: str, block: nn.Module) -> AbstractContextManager[Memo | None]:
        """Keep all of the block's weights on its device. Yields a memo if they may stay there for later calls."""
        return contextlib.nullcontext()

    def simplify(self, arguments: Arguments, reads: frozenset[str] | None) -> Arguments:
        """Keyword arguments without what would tie a graph to one block or one step.

        `reads` has the names that the block's code may look up, or is None if foreign code runs inside it.
        """
        return arguments

    def can_cut(self, arguments: Arguments, reads: frozenset[str]) -> bool:
        """Whether the only foreign code in a block is of a kind that `cutting` keeps out of its graphs."""
        return False

    def cutting(self, arguments: Arguments, reads: frozenset[str]) -> AbstractContextManager[Arguments]:
        """Yields the arguments with which that code runs uncompiled, between two graphs."""
        return contextlib.nullcontext(arguments)

    def graph_refusal(self, arguments: Arguments, optional: bool) -> str | None:
        """Why this call gets no CUDA graph. If `optional`, nobody asked for one."""
        return "no sampling run would free them" if optional else None

    def device_of(self, block: nn.Module) -> torch.device:
        return next((t.device for t in itertools.chain(block.parameters(), block.buffers())), torch.device("cpu"))

    def package_folder(self) -> Path:
        return default_package_folder()

    @staticmethod
    def moves_weights(module_name: str) -> bool:
        """Whether a Python module is the host's memory management, which leaves no trace in a graph."""
        return False

    @staticmethod
    def is_load_state(attribute: str) -> bool:
        """Whether a module's attribute only says where its weights are."""
        return False
