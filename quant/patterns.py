"""Names and globs as users type them."""

from __future__ import annotations

import fnmatch
import functools
import re
from collections.abc import Iterable

from ..errors import QuenchError

_PREFIX = re.compile(r"^(model\.)?diffusion_model\.")


def split_patterns(value: str | Iterable[str] | None, field: str) -> tuple[str, ...]:
    """Entries separated by commas or lines. Quotes, a byte-order mark and `#` comments are dropped."""
    if value is None:
        return ()
    entries = [value] if isinstance(value, str) or not isinstance(value, Iterable) else list(value)
    if not all(isinstance(entry, str) for entry in entries):
        raise QuenchError(f"{field}: expected names separated by commas or lines, but got {value!r}.")
    lines = [line.partition("#")[0] for entry in entries for line in entry.replace("\ufeff", "").splitlines()]
    parts = (part.strip().strip("\"'") for line in lines for part in re.split("[,;]", line))
    return tuple(part for part in parts if part)


def matches(pattern: str, name: str) -> bool:
    """Whether the pattern names this module or one that holds it."""
    parts = name.split(".")
    return any(names_module(pattern, ".".join(parts[: end + 1])) for end in range(len(parts)))


def names_module(pattern: str, name: str) -> bool:
    """Whether the pattern covers whole parts of the dotted name, up to its end. A leading dot pins it to the top."""
    return _regex(pattern).match(name) is not None


@functools.lru_cache(maxsize=1024)
def _regex(pattern: str) -> re.Pattern[str]:
    pattern = _PREFIX.sub(".", pattern).removesuffix(".weight").rstrip(".")
    return re.compile(("" if pattern.startswith(".") else r"(?:.*\.)?") + fnmatch.translate(pattern.lstrip(".")))
