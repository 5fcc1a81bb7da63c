"""The one exception that Quench raises on purpose."""

import difflib
from collections.abc import Iterable


class QuenchError(ValueError):
    """Bad input or a missing prerequisite. The message names the cause and the remedy."""


def did_you_mean(typed: str, known: Iterable[str]) -> str:
    """A sentence with a space before it, or nothing."""
    return "".join(f" Did you mean {near}?" for near in difflib.get_close_matches(typed, list(known), n=1))
