"""Where results go: a folder, or any file system that fsspec knows."""

from __future__ import annotations

import contextlib
import os
import re
import sys
import uuid
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import unquote

import fsspec
from fsspec.implementations.local import LocalFileSystem

from ...errors import QuenchError
from ...writing import write_whole

DEFAULT_FOLDER = "quench-output"

_FOLDERS = {".png": "images", ".mp4": "videos", ".latent": "latents", ".safetensors": "conditioning"}


class Media:
    def __init__(self, url: str, start: Path, public_url: str | None) -> None:
        """A relative path begins at `start`."""
        self._as_url, self._public = "://" in url, public_url
        self.url = located(url, start)
        with self._explaining():
            self._files, self._root = fsspec.core.url_to_fs(self.url)
        self._local = isinstance(self._files, LocalFileSystem)

    def check(self) -> None:
        """Fail now, not after the job."""
        probe = self._path(f".quench-{uuid.uuid4().hex}")
        with self._explaining():
            self._put(probe, b"")
        with contextlib.suppress(Exception):  # some buckets take files and let none be deleted
            self._files.rm_file(probe)

    def write(self, job: str, suffix: str, data: bytes) -> tuple[str, str]:
        """Returns where it is, and where others can fetch it."""
        name = f"{_FOLDERS[suffix]}/{job}{suffix}"
        with self._explaining():
            self._put(self._path(name), data)
        place = os.path.normpath(self._path(name)) if self._local else f"{self.url.rstrip('/')}/{name}"
        if self._public:
            return place, f"{self._public.rstrip('/')}/{name}"
        return place, Path(place).as_uri() if self._local and self._as_url else place

    def _path(self, name: str) -> str:
        return f"{self._root.rstrip('/')}/{name}"

    def _put(self, path: str, data: bytes) -> None:
        if not self._local:
            with contextlib.suppress(Exception):  # object stores have no folders; where they matter, the write fails
                if not self._files.async_impl:
                    self._files.makedirs(path.rpartition("/")[0], exist_ok=True)
            self._files.pipe_file(path, data)
            return
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        write_whole(Path(path), data)

    @contextlib.contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # each file system has errors of its own
            cause = getattr(error, "strerror", None) or str(error) or type(error).__name__
            raise QuenchError(
                f"media_output_fs_url: {self.url} cannot be written: {cause.rstrip('.')}. Fix that, or choose another "
                "place."
            ) from None


def located(url: str, start: Path) -> str:
    """A full path for a place on this machine, and else the URL."""
    url = re.sub(r"^\w+://", lambda scheme: scheme[0].lower(), url)
    if url.startswith("file://"):
        url = _local_path(url)
    return url if "://" in url else os.path.abspath(start / os.path.expanduser(url))


def _local_path(url: str) -> str:
    """Not through urlsplit, which would cut a folder's name at a # or a ?."""
    host, slash, rest = unquote(url.removeprefix("file://")).replace("\\", "/").partition("/")
    if host.lower() in ("", "localhost"):
        return rest if re.match(r"[A-Za-z]:", rest) else f"/{rest}"
    if host in (".", "..", "~") or re.fullmatch(r"[A-Za-z]:", host):
        return host + slash + rest
    if sys.platform == "win32":
        return f"//{host}/{rest}"
    raise QuenchError(
        f"media_output_fs_url: in {url}, {host} is the name of a machine. Write file:///{host}/{rest} for a folder "
        "here, or a plain path."
    )
