"""Names and globs as users type them."""

from __future__ import annotations

import fnmatch
import functools
import re
from collections.abc import Iterable

from ..errors import QuenchError

MAX_ENTRIES = 10_000
MAX_ENTRY = 256  # characters

_PREFIX = re.compile(r"^(model\.)?diffusion_model\.")


def split_patterns(value: str | Iterable[str] | None, field: str) -> tuple[str, ...]:
    """Entries separated by commas or lines. Quotes, a byte-order mark and `#` comments are dropped."""
    if value is None:
        return ()
    entries = [value] if isinstance(value, str) or not isinstance(value, Iterable) else list(value)
    if not all(isinstance(entry, str) for entry in entries):
        raise QuenchError(f"{field}: expected names separated by commas or lines, but got {value!r:.200}.")
    lines = [line.partition("#")[0] for entry in entries for line in entry.replace("\ufeff", "").splitlines()]
    parts = (part.strip().strip("\"'") for line in lines for part in re.split("[,;]", line))
    found = tuple(part for part in parts if part)
    if len(found) > MAX_ENTRIES:
        raise QuenchError(f"{field}: {len(found):,} entries are beyond the limit of {MAX_ENTRIES:,}. Give fewer.")
    if len(longest := max(found, key=len, default="")) > MAX_ENTRY:
        raise QuenchError(
            f"{field}: the entry {longest[:60]!r}... is beyond the limit of {MAX_ENTRY} characters. Separate entries "
            "by commas or lines."
        )
    return found


def matches(pattern: str, name: str) -> bool:
    """Whether the pattern names this module or one that holds it."""
    return bool(matching(pattern, (name,)))


def matching(pattern: str, names: Iterable[str], members: bool = True) -> list[str]:
    """The names of which the pattern covers whole parts, and without `members`, up to their end.

    A leading dot pins it to the top.
    """
    glob, fragments = _parsed(pattern)
    for fragment in fragments:  # far cheaper than compiling and matching, and most patterns end here
        if not (names := [name for name in names if fragment in name]):
            return []
    whole = f"{glob}.*" if members else f"{glob}."
    return [name for name in names if fnmatch.fnmatchcase(f".{name}.", whole)]


@functools.lru_cache(maxsize=2 * MAX_ENTRIES)
def _parsed(pattern: str) -> tuple[str, tuple[str, ...]]:
    """A glob for a name that has a dot before it, and the literal text that any match holds."""
    pattern = _PREFIX.sub(".", pattern).removesuffix(".weight").rstrip(".")
    start, pattern = "." if pattern.startswith(".") else "*.", pattern.lstrip(".")
    return start + pattern, tuple(dict.fromkeys(filter(None, re.split(r"\[.*\]|[*?]", pattern))))
