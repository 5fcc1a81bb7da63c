"""From what a config names to what the server's loaders take. Without a server, names are taken on trust."""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import re
from collections.abc import Callable
from pathlib import Path, PureWindowsPath
from typing import NamedTuple

from ... import __version__
from ...errors import QuenchError
from . import hub, links
from .answers import Catalog, ModelFacts
from .config import Config
from .server import Rejected, Server
from .values import nearest

MODELS, CHECKPOINTS, ENCODERS, VAES = "diffusion_models", "checkpoints", "text_encoders", "vae"

_CATALOG_FORMAT = 1
_FILES = (".safetensors", ".sft", ".ckpt", ".pt", ".pth", ".bin")


class ModelSource(NamedTuple):
    shelf: str
    name: str  # as the server spells it
    path: Path | None = None  # where it is known to lie on this machine

    @property
    def is_file(self) -> bool:
        return self.is_gguf or self.name.lower().endswith(_FILES)

    @property
    def is_gguf(self) -> bool:
        return self.name.lower().endswith(".gguf")


class Sources:
    def __init__(self, config: Config, server: Server | None, download: bool, note: Callable[[str], None]) -> None:
        self.config, self.server, self.download, self.note = config, server, download, note
        self.from_hub = False
        self._catalog: Catalog = _catalog(server) if server else {"names": {}, "folders": {}}

    def names(self, shelf: str) -> list[str]:
        return self._catalog["names"].get(shelf, [])

    def describe(self, source: ModelSource) -> ModelFacts:
        assert self.server is not None
        try:
            return self.server.get("/quench/describe", shelf=source.shelf, name=source.name)
        except Rejected as error:
            raise QuenchError(f"{error}{self.incomplete()}") from None

    def incomplete(self) -> str:
        return " If its download is incomplete, --download finishes it." if self.from_hub and not self.download else ""

    def model(self) -> ModelSource:
        written, revision = self.config.model_path, self.config.revision
        if hub.is_id(written) and not self._local(written):
            if not revision and (source := self._listed(written, (MODELS,)) or self._copy_of(written)):
                return source
            return self._from_hub(written, revision)
        if revision:
            raise QuenchError(f"revision: {written} is not a Hugging Face ID, and has no revisions. Remove the field.")
        return self.find("model_path", written, (MODELS, CHECKPOINTS))

    def find(self, field: str, written: str, shelves: tuple[str, ...]) -> ModelSource:
        if path := self._local(written):
            return self._shared(field, path, shelves, path.name)
        if source := self._in_folders(written, shelves) or self._listed(written, shelves):
            return source
        if self.server is None:
            return ModelSource(shelves[0], written)
        known = [name for shelf in shelves for name in self.names(shelf)]
        listed = f"It has: {', '.join(known[:12])}{', ...' * (len(known) > 12)}." if known else "It has none."
        raise QuenchError(
            f"{field}: {written} is neither a path on this machine nor in the server's {' or '.join(shelves)}."
            f"{nearest(written, known)} {listed}"
        )

    def conditioning(self, written: str, start: Path) -> str:
        """A file on this machine is sent to the server. Any other name is one in its input or output folder."""
        if not (path := start / os.path.expanduser(written)).is_file():
            return written
        try:
            data = path.read_bytes()
        except OSError as error:
            raise QuenchError(f"{path} cannot be read: {error.strerror}.") from None
        name = f"{hashlib.sha256(data).hexdigest()[:16]}.safetensors"
        return self.server.upload("conditioning", name, data) if self.server else f"conditioning/{name}"

    def _local(self, written: str) -> Path | None:
        path = Path(os.path.abspath(self.config.folder / os.path.expanduser(written)))
        return (path.parent if path.name == "model_index.json" else path) if os.path.exists(path) else None

    def _listed(self, written: str, shelves: tuple[str, ...]) -> ModelSource | None:
        """By its exact name, else by one that differs only in separators, letter case or the suffix."""
        listed = [ModelSource(shelf, name) for shelf in shelves for name in self.names(shelf)]
        exact = next((source for source in listed if _slashed(source.name) == _slashed(written)), None)
        loose = [source for source in listed if _loose(source.name) == _loose(written)]
        return exact or (loose[0] if len(loose) == 1 else None)

    def _copy_of(self, repo: str) -> ModelSource | None:
        """As `git clone` and download tools name it."""
        for name in (repo.replace("/", "--"), repo.partition("/")[2]):
            if (source := self._listed(name, (MODELS,))) and not source.is_file:
                self.note(f"Using the server's {source.name} for {repo}.")
                return source
        return None

    def _in_folders(self, written: str, shelves: tuple[str, ...]) -> ModelSource | None:
        """A full path that lies in one of the server's folders. Every loader also takes pipelines."""
        places = [(shelf, shelf) for shelf in shelves] + [(shelves[0], MODELS), (shelves[0], "diffusers")]
        for shelf, folder in places:
            roots = [re.escape(_slashed(root)) for root in self._catalog["folders"].get(folder, ())]
            for root in roots if self.server else [f".*/models/{folder}"]:
                case = re.IGNORECASE if PureWindowsPath(written).drive else 0
                if match := re.fullmatch(f"{root}/(.+)", _slashed(written), case):
                    return self._listed(match[1], (shelf,)) or ModelSource(shelf, match[1])
        return None

    def _from_hub(self, repo: str, revision: str | None) -> ModelSource:
        self.from_hub, at = True, f" at {revision}" if revision else ""
        if self.download:
            self._require_nearby("model_path", repo, MODELS)
            path: Path | None = hub.download(repo, revision, self.config.skip_components)
        else:
            path = hub.cached(repo, revision)
        if path is not None:
            return self._shared("model_path", path, (MODELS,), repo.replace("/", "--"))
        if self.server is None:
            self.note(f"The server must have {repo}{at}. If it does not, run the job with --download.")
            return ModelSource(MODELS, repo)
        raise QuenchError(
            f"model_path: {repo}{at} is not a path here, and neither the server nor the Hugging Face cache has it."
            f"{nearest(repo, self.names(MODELS))} To fetch it from Hugging Face, add --download."
        )

    def _shared(self, field: str, path: Path, shelves: tuple[str, ...], label: str) -> ModelSource:
        for spelling in (path, path.resolve()):
            if source := self._in_folders(str(spelling), shelves):
                return source._replace(path=path)
        self._require_nearby(field, str(path), shelves[0])
        shelf = CHECKPOINTS if CHECKPOINTS in shelves and _is_checkpoint(path) else shelves[0]
        name, targets = links.plan(field, path, label)
        if self.server and links.link_all(self._root(shelf), targets):
            self.note(f"Linked {path} into {self._root(shelf) / links.FOLDER}, so that the server can read it.")
        return ModelSource(shelf, str(name), path)

    def _root(self, shelf: str) -> Path:
        roots = [Path(root) for root in self._catalog["folders"][shelf]]
        return next((root for root in roots if root.name == shelf), roots[0])

    def _shares_files(self) -> bool:
        """A container, or WSL, can have this machine's name and none of its folders."""
        theirs = [self._catalog.get("pack", ""), *self._catalog["folders"][MODELS]]
        seen = any(os.path.isabs(folder) and os.path.isdir(folder) for folder in theirs)
        return seen and self._catalog["machine"] == links.machine_id()

    def _require_nearby(self, field: str, what: str, shelf: str) -> None:
        if self.server and not self._shares_files():
            raise QuenchError(
                f"{field}: the server runs on another machine or in a container, and cannot read this one's files. "
                f"Put {what} in its models/{shelf}, and give the name that it has there."
            )


def local_facts(source: ModelSource) -> tuple[list[str], list[str]]:
    """For a folder on this machine: its subfolders, and the diffusers classes that it names."""
    if source.path is None or not source.path.is_dir():
        return [], []
    classes = []
    for name in ("model_index.json", "transformer/config.json", "config.json"):
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError, RecursionError):
            classes.append(str(json.loads((source.path / name).read_bytes())["_class_name"]))
    return [child.name for child in source.path.iterdir() if child.is_dir()], classes


def _catalog(server: Server) -> Catalog:
    try:
        catalog: Catalog = server.get("/quench/catalog")
    except Rejected as error:
        if error.status != 404:
            raise
        raise QuenchError(
            f"{server.url} is not a ComfyUI with Quench {__version__} or newer. Check the address, or clone Quench "
            "into its custom_nodes and restart it."
        ) from None
    if not isinstance(catalog, dict) or catalog.get("format_version") != _CATALOG_FORMAT:
        raise QuenchError(f"{server.url} has a Quench that {__version__} cannot work with. Update both to one version.")
    return catalog


def _is_checkpoint(path: Path) -> bool:
    """Whether the file holds a VAE beside its diffusion model."""
    with contextlib.suppress(OSError), open(path, "rb") as file:
        start = file.read(8)
        header = b"" if start.startswith(b"GGUF") else file.read(min(int.from_bytes(start, "little"), 2**24))
        return b'"first_stage_model.' in header or b'"vae.' in header
    return False


def _slashed(name: str) -> str:
    return name.replace("\\", "/").rstrip("/")


def _loose(name: str) -> str:
    return _slashed(name).lower().removesuffix(".safetensors")
