"""A config file as a flat mapping, however an editor saved it."""

from __future__ import annotations

import codecs
import json
import re
import sys
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

from ...errors import QuenchError
from ...limits import check_depth

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

_LARGEST = 2**20
_BOMS = {codecs.BOM_UTF32_LE: "utf-32", codecs.BOM_UTF16_LE: "utf-16", codecs.BOM_UTF16_BE: "utf-16"}
_MOST_DOTS = 64  # in a line of TOML, whose parser takes memory by the square of a key's parts
# What is never closed runs to the end, where the parser refuses it. To fail here would restart the search.
_STRING = r"""\"{3}(?:\\.|[^\\])*?(?:\"{3}|\\?\Z)|'{3}.*?(?:'{3}|\Z)|"(?:\\.|[^"\\\n])*"?|'[^'\n]*'?"""
_COMMENT = r"#[^\n]*|//[^\n]*|/\*.*?(?:\*/|\Z)|```[^\n]*"  # the last is Markdown's fence, copied with the text
BACKSLASHES = "Write paths with / in place of \\, which starts an escape between double quotes."


def read_config(path: Path) -> dict[str, object]:
    text = _text(path)
    is_json = text.lstrip().startswith("{") or (path.suffix.lower() == ".json" and "=" not in text)
    text = _outside_strings(r"\b(true|false)\b", str.lower, text)
    text = _outside_strings(r"\b(none|null)\b", lambda _: "null" if is_json else '""', text)
    text = _outside_strings(r"[\xa0\u200b\u202f\ufeff]|,(?=\s*[]}])", lambda _: " ", text)
    try:
        found = json.loads(text, object_pairs_hook=flattened) if is_json else _toml(text)
        check_depth(found)
    except QuenchError as error:
        raise QuenchError(f"{path}: {error}") from None
    except (ValueError, RecursionError) as error:
        number = re.search(r"line (\d+)", str(error))
        line = text.split("\n")[int(number[1]) - 1 if number else -1].strip()
        example = '{"default_fps": 24}' if is_json else 'model_path = "name", with text in quotes'
        remedy = BACKSLASHES if "\\" in line else f"Write fields as in {example}."
        shown = f" The line is: {line:.120}\n" if line else " "
        raise QuenchError(
            f"{path} is not valid {'JSON' if is_json else 'TOML'}: {error!s:.200}.{shown}{remedy}"
        ) from None
    if not isinstance(found, dict):
        raise QuenchError(f'{path} holds no fields. Write one object, as in {{"default_fps": 24}}.')
    return found


def _toml(text: str) -> dict[str, object]:
    bare = re.sub(_STRING, lambda string: "\n" * string[0].count("\n"), text, flags=re.DOTALL)
    for number, line in enumerate(bare.split("\n"), 1):
        if line.count(".") > _MOST_DOTS:
            raise ValueError(f"line {number} is beyond the limit of {_MOST_DOTS} dots outside quotes")
    return tomllib.loads(text)


def flattened(pairs: Iterable[tuple[object, object]]) -> dict[str, object]:
    """Fields under their canonical names. Tables, such as [worker], only group them."""
    found: dict[str, object] = {}
    for key, value in pairs:
        name = re.sub(r"[\s-]+", "_", str(key).strip().lstrip("-").lower())
        for field, item in (flattened(value.items()) if isinstance(value, Mapping) else {name: value}).items():
            if field in found:
                raise QuenchError(f"{field} is given twice, as {found[field]!r} and as {item!r}. Remove one.")
            found[field] = item
    return found


def _text(path: Path) -> str:
    """Without comments, and with the same line numbers."""
    try:
        with open(path, "rb") as file:
            data = file.read(_LARGEST + 1)
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", None) or error
        raise QuenchError(f"The config {path} cannot be read: {cause}. Name a TOML or JSON file.") from None
    if len(data) > _LARGEST:
        raise QuenchError(f"{path} is too large to be a config: the limit is 1 MiB. Name a TOML or JSON file.")
    marked = next((name for bom, name in _BOMS.items() if data.startswith(bom)), None)
    unmarked = "utf-16-le" if data[1:2] == b"\0" else "utf-16-be" if data[:1] == b"\0" else "utf-8-sig"
    try:
        text = data.decode(marked or unmarked)
    except UnicodeDecodeError:  # some Windows code page. Which one cannot be told, and matters only outside comments
        text = data.decode("utf-8-sig", errors="replace")
    text = re.sub(r"\r+\n?", "\n", text.rstrip("\x1a\0"))
    text = _outside_strings(_COMMENT, _blanked, text)
    if "\ufffd" in text:
        raise QuenchError(f"{path} is not in UTF-8 or UTF-16. Save it as UTF-8.")
    return text


def _blanked(comment: str) -> str:
    unclosed = comment.startswith("/*") and not comment[2:].endswith("*/")
    return comment if unclosed else "\n" * comment.count("\n")


def _outside_strings(pattern: str, change: Callable[[str], str], text: str) -> str:
    either = re.compile(f"(?P<string>{_STRING})|{pattern}", re.IGNORECASE | re.DOTALL)
    return either.sub(lambda match: match["string"] or change(match[0]), text)
