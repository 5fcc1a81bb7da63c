"""Writing small files on a disk that may be full."""

from __future__ import annotations

import errno
import os
import secrets
from pathlib import Path

_NO_ROOM = [os.strerror(code) for code in (errno.ENOSPC, errno.EDQUOT)]


def write_whole(path: Path, data: bytes) -> None:
    """A reader sees the old file or all of the new one, and a failure leaves nothing behind."""
    draft = path.with_name(f".quench-{secrets.token_hex(8)}.partial")
    try:
        draft.write_bytes(data)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def no_room(message: object) -> str | None:
    """The system's words for a full disk, if they are in the message. A compiler passes them on as text only."""
    return next((words for words in _NO_ROOM if words in str(message)), None)
