"""Checkpoint files: floats, SDNQ and Quench's own format, one tensor at a time."""

from ..storage.atomic import AlreadyExists
from .entry import Entry, Hint
from .locate import list_components
from .native import FORMAT_VERSION, save_checkpoint
from .reader import Checkpoint, open_checkpoint

__all__ = [
    "FORMAT_VERSION",
    "AlreadyExists",
    "Checkpoint",
    "Entry",
    "Hint",
    "list_components",
    "open_checkpoint",
    "save_checkpoint",
]
