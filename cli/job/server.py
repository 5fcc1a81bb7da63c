"""A client for ComfyUI's HTTP API. Its event loop has a thread of its own, so a notebook's loop and Ctrl-C are free."""

from __future__ import annotations

import asyncio
import concurrent.futures
import contextlib
import ipaddress
import json
import queue
import threading
import uuid
from collections.abc import Coroutine
from typing import Any, TypeVar
from urllib.parse import urlsplit

import aiohttp

from ...errors import QuenchError

DEFAULT_URL = "http://127.0.0.1:8188"

_T = TypeVar("_T")
_CONNECT_SECONDS = 10
_SILENCE_SECONDS = 300  # a busy node can keep the server from answering for a long while


class Unreachable(QuenchError):
    """No answer came."""


class Rejected(QuenchError):
    """The server answered with an error. `answer` is its JSON, or empty."""

    def __init__(self, message: str, status: int, answer: dict[str, Any]) -> None:
        super().__init__(message)
        self.status, self.answer = status, answer


class Server:
    def __init__(self, url: str) -> None:
        self._base, self.url, self._nearby = _address(url)
        self.client_id = uuid.uuid4().hex
        self.events: queue.SimpleQueue[dict[str, Any]] = queue.SimpleQueue()
        self._unanswered: set[concurrent.futures.Future[Any]] = set()

    def __enter__(self) -> Server:
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="quench-client", daemon=True)
        self._thread.start()
        self._session = self._wait(self._open())
        return self

    def __exit__(self, *_: object) -> None:
        try:
            self._wait(self._close())
        finally:
            self._loop.call_soon_threadsafe(self._loop.stop)
            self._thread.join()
            self._loop.close()

    def get(self, path: str, **query: str) -> Any:
        return self._json(self.download(path, **query))

    def download(self, path: str, **query: str) -> bytes:
        return self._wait(self._request("GET", path, params=query))

    def post(self, path: str, body: object, seconds: float | None = None) -> Any:
        return self._json(self._wait(asyncio.wait_for(self._request("POST", path, json=body), seconds)))

    def upload(self, subfolder: str, name: str, data: bytes) -> str:
        """Put a file in the server's input folder. Returns its name there."""
        form = aiohttp.FormData({"subfolder": subfolder})
        form.add_field("image", data, filename=name)
        return f"{subfolder}/{self._json(self._wait(self._request('POST', '/upload/image', data=form)))['name']}"

    def listen(self) -> bool:
        """From now on, the server's messages to this client arrive in `events`. Some proxies do not allow that."""
        return self._wait(self._listen())

    def settle(self, seconds: float) -> None:
        """Wait for requests that Ctrl-C has left under way."""
        concurrent.futures.wait(self._unanswered, seconds)

    def _wait(self, work: Coroutine[object, None, _T]) -> _T:
        self._unanswered.add(future := asyncio.run_coroutine_threadsafe(work, self._loop))
        while not future.done():
            concurrent.futures.wait([future], 0.1)  # on Windows, Ctrl-C does not end a wait
        self._unanswered.discard(future)
        try:
            return future.result()
        except (aiohttp.ClientError, OSError, asyncio.TimeoutError, concurrent.futures.TimeoutError) as error:
            cause = getattr(error, "strerror", None) or str(error) or "it timed out"
            raise Unreachable(
                f"No ComfyUI answers at {self.url} ({cause}). Start it, or give its address with --server."
            ) from None

    def _json(self, data: bytes) -> Any:
        try:
            return json.loads(data)
        except (ValueError, RecursionError):
            raise QuenchError(f"{self.url} does not answer as ComfyUI does. Check the address in --server.") from None

    async def _open(self) -> aiohttp.ClientSession:
        timeout = aiohttp.ClientTimeout(total=None, sock_connect=_CONNECT_SECONDS, sock_read=_SILENCE_SECONDS)
        return aiohttp.ClientSession(timeout=timeout, trust_env=not self._nearby)

    async def _close(self) -> None:
        tasks = asyncio.all_tasks() - {asyncio.current_task()}
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        await self._session.close()

    async def _request(self, method: str, path: str, **options: Any) -> bytes:
        async with self._session.request(method, self._base + path, **options) as response:
            data = await response.read()
        if response.status < 400:
            return data
        answer, message = {}, f"{self.url}{path} answers {response.status} {response.reason}."
        with contextlib.suppress(ValueError, RecursionError, KeyError, TypeError):
            message, answer = json.loads(data)["error"]["message"], json.loads(data)
        raise Rejected(message, response.status, answer)

    async def _listen(self) -> bool:
        try:
            socket = await self._session.ws_connect(f"{self._base}/ws?clientId={self.client_id}", max_msg_size=0)
        except (aiohttp.ClientError, asyncio.TimeoutError):
            return False
        self._reader = asyncio.ensure_future(self._read(socket))
        return True

    async def _read(self, socket: aiohttp.ClientWebSocketResponse) -> None:
        async for message in socket:
            if message.type == aiohttp.WSMsgType.TEXT:  # previews are binary
                self.events.put(message.json())


def _address(url: str) -> tuple[str, str, bool]:
    """The URL, the same without a password, and whether it is this machine, for which no proxy is used."""
    try:
        parts = urlsplit(url.strip() if "://" in url else f"http://{url.strip()}")
        sound = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        sound = False
    if not sound:
        raise QuenchError(f"{url!r} is not a server's address. Write it as in {DEFAULT_URL}.")
    nearby = parts.hostname == "localhost"
    with contextlib.suppress(ValueError):
        nearby = ipaddress.ip_address(parts.hostname or "").is_loopback
    start, path = f"{parts.scheme}://", parts.path.rstrip("/")
    return start + parts.netloc + path, start + parts.netloc.rpartition("@")[2] + path, nearby
