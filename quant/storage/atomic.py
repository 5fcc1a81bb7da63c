"""Outputs that appear whole or not at all, and never replace anything."""

from __future__ import annotations

import errno
import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from ...errors import QuenchError


class AlreadyExists(QuenchError):
    """The output's name is taken. A caller that numbers its files may try the next number."""

    def __str__(self) -> str:
        return f"{self.args[0]} already exists, and Quench never overwrites. Choose another name, or remove it."


@contextmanager
def new_file(path: Path, size: int) -> Iterator[BinaryIO]:
    """A file of about `size` bytes that takes the name `path` when the block ends without an error."""
    if os.path.lexists(path):
        raise AlreadyExists(path)
    with _draft(path, size) as draft:
        with durable(draft) as file:
            yield file
        try:
            _publish(draft, path)
        except FileExistsError:
            raise AlreadyExists(path) from None


@contextmanager
def new_folder(path: Path, size: int) -> Iterator[Path]:
    """Like `new_file`. An empty folder may already be there."""
    if _taken(path):
        raise AlreadyExists(path)
    with _draft(path, size) as draft:
        draft.mkdir()
        yield draft
        try:
            with suppress(FileNotFoundError):
                path.rmdir()
            os.rename(draft, path)  # no system lets a folder replace a file, or a folder that holds anything
        except OSError:
            if _taken(path):
                raise AlreadyExists(path) from None
            raise


@contextmanager
def durable(path: Path) -> Iterator[BinaryIO]:
    """Some file systems report a full disk only when the data is flushed."""
    with open(path, "xb") as file:
        yield file
        file.flush()
        os.fsync(file.fileno())


def _taken(path: Path) -> bool:
    with suppress(OSError):
        return path.is_symlink() or bool(os.listdir(path))
    return os.path.lexists(path)


@contextmanager
def _draft(path: Path, size: int) -> Iterator[Path]:
    draft = path.parent / f".quench-{secrets.token_hex(8)}.partial"
    missing = [parent for parent in path.parents if not os.path.lexists(parent)]
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        disk = shutil.disk_usage(path.parent)
        if disk.total and disk.free < size:  # some network mounts report no size at all
            raise OSError(errno.ENOSPC, f"{disk.free / 1e6:.0f} MB are free")
        yield draft
    except OSError as error:
        cause = error.strerror or str(error)
        if error.errno in (errno.ENOSPC, errno.EFBIG, getattr(errno, "EDQUOT", errno.ENOSPC)):
            cause = f"the disk is full or the file too large for it ({cause}). It needs {size / 1e6:.0f} MB"
        raise QuenchError(f"{path} cannot be written: {cause}. Fix that, or choose another place.") from error
    finally:
        shutil.rmtree(draft, ignore_errors=True)
        with suppress(OSError):
            draft.unlink()
        for parent in missing:
            with suppress(OSError):
                parent.rmdir()  # refused once it holds the result


def _publish(draft: Path, path: Path) -> None:
    try:
        os.link(draft, path)
    except FileExistsError:
        raise
    except (OSError, NotImplementedError):
        # FAT and many network mounts have no hard links. Claim the name first, so that only our own claim is replaced.
        open(path, "xb").close()
        try:
            os.replace(draft, path)
        except BaseException:
            if draft.exists():
                path.unlink()
            raise
