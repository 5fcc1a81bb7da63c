"""Queue a workflow and follow it to its end. Whatever stops the caller cancels this job, and no other."""

from __future__ import annotations

import contextlib
import queue
import time
from collections.abc import Callable
from typing import Any

from ...errors import QuenchError
from .server import Rejected, Server, Unreachable
from .workflow import Workflow

Progress = Callable[[str, int, int], None]  # the stage, how much of it is done, and of how much (0 if unknown)

_POLL_SECONDS = 1.0
_PATIENCE = 3  # polls in a row that may get no answer
_CANCEL_SECONDS = 10
_ENDS = ("execution_success", "execution_error", "execution_interrupted")


def execute(
    server: Server, job: str, workflow: Workflow, progress: Progress, note: Callable[[str], None]
) -> dict[str, Any]:
    """The outputs, by node."""
    if not server.listen():
        note("The server's WebSocket cannot be reached, so no progress is shown.")
    try:
        _queue(server, job, workflow)
        entry = _follow(server, job, workflow, progress)
    except QuenchError:
        if outcome := _cancel(server, job):
            note(outcome)
        raise
    except BaseException:
        note(_cancel(server, job) or f"Job {job} was not on the server's queue.")
        raise
    for kind, data in entry["status"]["messages"]:
        if kind == "execution_interrupted":
            raise QuenchError("The job was cancelled on the server.")
        if kind == "execution_error":
            own = data["exception_type"].startswith("comfyui_quench.")
            cause = data["exception_message"].strip()
            more = cause if own else f"{data['exception_type']}: {cause}\nThe server's log has the traceback."
            raise QuenchError(f"Node {data['node_type']} failed: {more}")
    return entry["outputs"]


def _queue(server: Server, job: str, workflow: Workflow) -> None:
    try:
        answer = server.post("/prompt", {"prompt": workflow, "prompt_id": job, "client_id": server.client_id})
    except Rejected as error:
        if not error.answer.get("node_errors"):
            if (fault := error.answer.get("error", {})).get("type") == "missing_node_type":
                kind = fault["extra_info"]["class_type"]
                raise QuenchError(f"The server has no node {kind}. Update its Quench and ComfyUI.") from None
            raise QuenchError(f"The server refused the workflow: {error}") from None
        answer = error.answer
    faults = [
        f"{entry['class_type']}: {fault['message']}: {fault['details']}"
        for entry in answer["node_errors"].values()
        for fault in entry["errors"]
    ]
    if faults:  # with some sound outputs it is queued nonetheless, and the caller cancels it
        raise QuenchError("\n".join(["The server refused the workflow.", *dict.fromkeys(faults)]))


def _follow(server: Server, job: str, workflow: Workflow, progress: Progress) -> dict[str, Any]:
    """The history has the last word. Messages only show progress, and say when to look."""
    failures, due, pause, started = 0, 0.0, _POLL_SECONDS, False
    while True:
        with contextlib.suppress(queue.Empty):
            event = server.events.get(timeout=min(pause, 0.1))
            kind, data = event["type"], event["data"]
            if isinstance(data, dict) and data.get("prompt_id") == job:
                started = True
                if kind in ("executing", "progress") and data.get("node") in workflow:
                    progress(workflow[data["node"]]["_meta"]["title"], data.get("value", 0), data.get("max", 0))
                if kind in _ENDS:
                    due, pause = 0.0, 0.05
            continue
        if time.monotonic() < due:
            continue
        try:
            waiting = server.get("/queue")  # first, so that a job which ends in between is not missed
            history = server.get(f"/history/{job}")
            failures = 0
        except (Unreachable, Rejected):
            if (failures := failures + 1) >= _PATIENCE:
                raise QuenchError(
                    f"The ComfyUI at {server.url} stopped answering during the job. See its log: it may have run out "
                    "of memory. Restart it, and run the job again."
                ) from None
        else:
            if job in history:
                return history[job]
            order = [item[1] for item in (*waiting["queue_running"], *sorted(waiting["queue_pending"], key=_rank))]
            if job not in order:
                raise QuenchError("The job was removed from the server's queue, or the server restarted. Run it again.")
            if order.index(job) and not started:
                progress(f"Waiting behind {order.index(job)} in the queue", 0, 0)
        due = time.monotonic() + pause


def _rank(item: list[Any]) -> float:
    return item[0]


def _cancel(server: Server, job: str) -> str | None:
    """Returns what happened, or None if there was nothing to cancel."""
    server.settle(_CANCEL_SECONDS)  # the job may be on its way into the queue
    try:
        cancelled = server.post(f"/api/jobs/{job}/cancel", {}, _CANCEL_SECONDS)["cancelled"]
    except QuenchError:
        return f"Job {job} could not be cancelled, and may still be running on {server.url}."
    return f"Job {job} is cancelled." if cancelled else None
