"""The limits that several kinds of input share. docs/limits.md lists all."""

from __future__ import annotations

MAX_DEPTH = 64


def check_depth(parsed: object) -> None:
    """Raises ValueError as a parser would. Parsers stop only near the end of the stack, where `repr` then fails."""
    level = [parsed] if isinstance(parsed, (dict, list)) else []
    for _ in range(MAX_DEPTH):
        members = (item for each in level for item in (each.values() if isinstance(each, dict) else each))
        level = [item for item in members if isinstance(item, (dict, list))]
    if level:
        raise ValueError(f"it is nested beyond the limit of {MAX_DEPTH} levels")
