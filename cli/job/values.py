"""Read one value as a user may write it. Each reader takes the field's name, for its message, and the value."""

from __future__ import annotations

import difflib
import math
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Literal, TypeVar, overload

from ...errors import QuenchError
from .reading import BACKSLASHES

_T = TypeVar("_T")
Reader = Callable[[str, object], _T]

_TRUTH = dict.fromkeys(("true", "yes", "on", "1"), True) | dict.fromkeys(("false", "no", "off", "0"), False)


def nearest(name: str, known: Iterable[str]) -> str:
    """A sentence to append to a message, or nothing."""
    by_key = {entry.lower(): entry for entry in known}
    ends = [key for key in by_key if len(name) > 2 and key.endswith(f"_{name.lower()}")]
    near = ends or difflib.get_close_matches(name.lower(), by_key, n=1)
    return f" Did you mean {by_key[near[0]]}?" if near else ""


def flag(field: str, value: object) -> bool:
    if (truth := _TRUTH.get(str(value).strip().lower())) is None:
        raise QuenchError(f"{field}: {value!r} is neither true nor false. Write one of those.")
    return truth


@overload
def number(lowest: float, highest: float, whole: Literal[True]) -> Reader[int]: ...
@overload
def number(lowest: float, highest: float, whole: Literal[False] = False) -> Reader[float]: ...
def number(lowest: float, highest: float, whole: bool = False) -> Reader[float]:
    def read(field: str, value: object) -> float:
        written = str(value).strip()
        try:
            found = int(written) if written.isdecimal() else float(written)
        except ValueError:
            found = math.nan
        if not lowest <= found <= highest or (whole and found != int(found)):
            kind = "a whole number" if whole else "a number"
            point = " Write it without a comma, and decimals with a point." if "," in written else ""
            raise QuenchError(f"{field}: {value!r} is not allowed. Use {kind} from {lowest} to {highest}.{point}")
        return int(found) if whole else float(found)

    return read


def choice(names: Iterable[str], aliases: Mapping[str, str] | None = None) -> Reader[str]:
    names = tuple(names)
    known = {_key(written): name for written, name in ({name: name for name in names} | dict(aliases or {})).items()}

    def read(field: str, value: object) -> str:
        if (found := known.get(_key(str(value)))) is None:
            hint = nearest(str(value), names)
            raise QuenchError(f"{field}: unknown value {value!r}.{hint} Choose one of {', '.join(names)}.")
        return found

    return read


def text(field: str, value: object) -> str:
    if isinstance(value, (bool, list, tuple, dict, bytes)):
        raise QuenchError(f"{field}: {value!r} is not text. Write it in quotes.")
    return str(value).strip()


def word(field: str, value: object) -> str:
    return text(field, value).lower()


def place(field: str, value: object) -> str:
    """A name, a path or a URL."""
    if re.search(r"[\0-\x1f]", found := text(field, value)):
        raise QuenchError(f"{field}: {value!r} holds a control character. {BACKSLASHES}")
    return found


def several(reader: Reader[_T], commas: bool = False) -> Reader[tuple[_T, ...]]:
    def read(field: str, value: object) -> tuple[_T, ...]:
        if isinstance(value, str) and commas:
            value = re.split(r"[,;\s]+", value)
        items = value if isinstance(value, (list, tuple, set)) else [value]
        return tuple(dict.fromkeys(reader(field, item) for item in items if item != ""))

    return read


def _key(written: str) -> str:
    return re.sub(r"[\s-]+", "_", written.strip().lower().removeprefix("torch."))
