"""sdnq's patterns for layer names. One that has a `*` is a regular expression, which the file's author wrote."""

from __future__ import annotations

import collections
import math
import re
import time
from collections.abc import Iterable

import regex  # `re` has no timeout

from ....errors import QuenchError

MAX_CHARACTERS = 100_000  # of all patterns with a `*` in one field
MAX_COUNT = 100  # the product of a pattern's `{n}`, which compiling writes out
MAX_SECONDS = 3.0


class Patterns:
    """The lists of patterns in one field. Dynamic checkpoints list every layer, so plain names are looked up."""

    def __init__(self, lists: Iterable[object], what: str) -> None:
        self._what, self._seconds = what, MAX_SECONDS
        self._names: dict[str, set[int]] = collections.defaultdict(set)
        self._prefixes: dict[str, set[int]] = collections.defaultdict(set)
        self._found: dict[str, list[int]] = {}
        for index, patterns in enumerate(lists):
            patterns = [patterns] if isinstance(patterns, str) else patterns or []
            if not isinstance(patterns, list) or not all(isinstance(pattern, str) for pattern in patterns):
                raise QuenchError(f"{what} must be a list of layer names, not {patterns!r:.80}.")
            for pattern in patterns:
                (self._prefixes if pattern.startswith(".") else self._names)[pattern.removeprefix(".")].add(index)
        starred = [pattern for pattern in self._names if "*" in pattern]
        if sum(map(len, starred)) > MAX_CHARACTERS:
            raise QuenchError(
                f"{what} has patterns with wildcards beyond the limit of {MAX_CHARACTERS:,} characters. List the "
                "layers by name."
            )
        self._expressions = {pattern: self._compile(pattern) for pattern in starred}

    def find(self, key: str) -> list[int]:
        """The positions of the lists that match, in order."""
        if key not in self._found:
            hits = [self._names.get(name, ()) for name in (key, *key.split("."), *self._matching(key))]
            hits += [self._prefixes.get(key[:end], ()) for end in range(len(key) + 1)]
            self._found[key] = sorted({index for hit in hits for index in hit})
        return self._found[key]

    def _compile(self, pattern: str) -> regex.Pattern[str]:
        text = re.sub(r"(\.?)\*+", lambda match: re.escape(match[1]) + ".*", pattern)
        try:
            if math.prod(int(count) or 1 for count in re.findall(r"\{(\d+)", text)) > MAX_COUNT:
                raise ValueError(f"its counts are beyond the limit of {MAX_COUNT}")
            return regex.compile(text)
        except (regex.error, ValueError, RecursionError, OverflowError) as error:
            raise self._unusable(pattern, error) from None

    def _matching(self, key: str) -> list[str]:
        found, start = [], time.thread_time()
        for pattern, expression in self._expressions.items():
            try:  # with no time left, the timeout would be negative, which is none
                if self._seconds <= 0:
                    raise TimeoutError
                if expression.match(key, timeout=self._seconds):
                    found.append(pattern)
            except TimeoutError:
                raise self._unusable(pattern, f"matching takes over the limit of {MAX_SECONDS:g} seconds") from None
            self._seconds -= (now := time.thread_time()) - start
            start = now
        return found

    def _unusable(self, pattern: str, cause: object) -> QuenchError:
        return QuenchError(f"{self._what} has the unusable pattern {pattern!r:.80}: {cause}. List the layers by name.")
