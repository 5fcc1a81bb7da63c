"""`quench run` as Python functions."""

from __future__ import annotations

import json
import logging
import os
import uuid
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

from ...errors import QuenchError
from . import workflow
from .config import Config, Source
from .execution import Progress, execute
from .media import DEFAULT_FOLDER, Media, located
from .parts import find_parts
from .request import Request
from .server import DEFAULT_URL, Server, Unreachable
from .sources import Sources

Note = Callable[[str], None]

_log = logging.getLogger("comfyui_quench")


@dataclass(frozen=True)
class JobResult:
    id: str
    path: str  # of the file that was written; an fsspec URL if it is not on this machine
    url: str  # under media_output_http_url, if that serves the place where the file is
    report: dict[str, Any] | None  # Quench Report's JSON, unless the transformer was skipped
    summary: str  # the same to read


def run_job(
    config: Source,
    prompt: str | None = None,
    *,
    server: str | None = None,
    output: str | os.PathLike[str] | None = None,
    download: bool = False,
    progress: Progress | None = None,
    note: Note | None = None,
    **options: object,
) -> JobResult:
    """Run one request on a ComfyUI that has Quench, and write its result. Raises QuenchError if that fails.

    config: a TOML or JSON file, or a mapping of its fields
    server, output: in place of the config's server_url and media_output_fs_url
    download: whether a Hugging Face ID may be fetched
    progress: called with what is being done, how much of it is finished, and of how much (0 if unknown)
    note: called with each thing that the user should know; by default they are logged as warnings
    options: negative_prompt, size or width and height, num_frames, seconds, fps, num_inference_steps, guidance_scale,
        seed, conditioning
    """
    tell, job = note or _log.warning, str(uuid.uuid4())
    settings, request = _read(config, prompt, options, tell)
    media = _media(settings, output, tell)
    with Server(server or settings.server_url or DEFAULT_URL) as host:
        graph = _workflow(Sources(settings, host, download, tell), request, job)
        media.check()
        outputs = execute(host, job, graph, progress or (lambda *_: None), tell)
        path, url = _collect(host, outputs[workflow.SAVE], media, job)
    if workflow.REPORT not in outputs:
        return JobResult(job, path, url, None, "")
    report = json.loads(outputs[workflow.REPORT_JSON]["text"][0])
    summary = outputs[workflow.REPORT]["text"][0]
    if second := outputs.get(workflow.REPORT + workflow.LOW_NOISE):
        summary = f"At high noise:\n{summary}\n\nAt low noise:\n{second['text'][0]}"
    return JobResult(job, path, url, report, summary)


def job_workflow(
    config: Source,
    prompt: str | None = None,
    *,
    server: str | None = None,
    download: bool = False,
    note: Note | None = None,
    **options: object,
) -> workflow.Workflow:
    """The API workflow that `run_job` would queue.

    With `server`, that server says what the model is and gets its links and uploads, so the workflow runs there as it
    is. Without, nothing is contacted, and the model's family is told from model_family, its folder or its name.
    """
    tell = note or _log.warning
    settings, request = _read(config, prompt, options, tell)
    if server:
        try:
            with Server(server) as host:
                return _workflow(Sources(settings, host, download, tell), request, "job")
        except Unreachable:
            tell(f"No ComfyUI answers at {host.url}, so the names in the workflow are not checked.")
    return _workflow(Sources(settings, None, download, tell), request, "job")


def _read(source: Source, prompt: str | None, options: dict[str, object], note: Note) -> tuple[Config, Request]:
    config = Config.load(source)
    request = Request.parse(config, prompt, **options)
    for sentence in config.unused():
        note(sentence)
    if request.conditioning and (request.prompt or request.negative_prompt):
        note(f"Unused, as the saved conditioning {request.conditioning} takes its place: the prompt.")
    return config, request


def _media(config: Config, output: str | os.PathLike[str] | None, note: Note) -> Media:
    place, public = config.media_output_fs_url or DEFAULT_FOLDER, config.media_output_http_url
    start = config.folder if config.media_output_fs_url else Path.cwd()
    if not output:
        return Media(place, start, public)
    if public and located(str(output), Path.cwd()).rstrip("/") != located(place, start).rstrip("/"):
        note(f"Unused, as the result goes to {output} and not to {place}: media_output_http_url.")
        public = None
    return Media(str(output), Path.cwd(), public)


def _workflow(sources: Sources, request: Request, name: str) -> workflow.Workflow:
    config = sources.config
    calibrates = config.takes_calibration and bool(config.calibration_prompt)
    parts = find_parts(sources, encodes=not request.conditioning or calibrates)
    if not config.skips("transformer"):
        request = request.for_model(config, parts.family, sources.note)
    start = Path.cwd() if "conditioning" in request.given else config.folder
    saved = sources.conditioning(request.conditioning, start) if request.conditioning else None
    return workflow.build(config, request, parts, saved, name, sources.note)


def _collect(server: Server, saved: dict[str, list[dict[str, str]]], media: Media, job: str) -> tuple[str, str]:
    (file,) = next(saved[kind] for kind in ("images", "latents", "conditioning") if kind in saved)
    try:
        data = server.download("/view", filename=file["filename"], subfolder=file["subfolder"], type=file["type"])
        return media.write(job, PurePosixPath(file["filename"]).suffix, data)
    except QuenchError as error:
        kept = f"{file['subfolder']}/{file['filename']}"
        raise QuenchError(
            f"{error}\nThe job finished, and its result is {kept} in the server's output folder."
        ) from None
