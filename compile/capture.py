"""What CUDA graphs need from the card: a stream to capture on, their memory back, and whether the card is idle."""

from __future__ import annotations

import collections
import contextlib
import ctypes
import gc
import sys
import threading
import traceback
import warnings
import weakref
from collections.abc import Callable, Iterator

import torch

_WINDOW, _IDLE = 8, 7  # of this many blocks in a row, the card must have waited for this many

_one_at_a_time = threading.RLock()  # torch's allocator and generator know of one capture
_spare_streams: dict[torch.device, list[torch.cuda.Stream]] = collections.defaultdict(list)  # each has a workspace


class GraphCapturer:
    """Captures graphs that share their scratch memory, and end together.

    None may end alone: torch then frees the cuBLAS workspace of its stream, which the others hold by address.
    """

    def __init__(self, device: torch.device) -> None:
        self._device, self._pool = device, torch.cuda.graph_pool_handle()
        self._stream = _spare_streams[device].pop() if _spare_streams[device] else torch.cuda.Stream(device)
        self._graphs: list[torch.cuda.CUDAGraph] = []
        self.close = weakref.finalize(self, _end, self._graphs, self._stream)
        self.close.atexit = False
        self.warm_up(self._make_workspaces)

    def warm_up(self, run: Callable[[], None]) -> bool:
        """Run it on the stream of the captures. False if it waits for the card, which no graph can do."""
        current = torch.cuda.current_stream(self._device)
        self._stream.wait_stream(current)
        try:
            with _one_at_a_time, torch.cuda.stream(self._stream), _noting_waits() as said:
                run()
        finally:
            current.wait_stream(self._stream)
        return not any("called a synchronizing" in str(warning.message) for warning in said)

    def capture(self, run: Callable[[], None]) -> Callable[[], None]:
        """Record `run` without running it, and return its replay.

        Not `torch.cuda.graph`, which waits for the card and empties the allocator's cache each time.
        """
        index = len(self._graphs)
        self._graphs.append(graph := torch.cuda.CUDAGraph())
        with _one_at_a_time, torch.cuda.stream(self._stream), _undisturbed():
            graph.capture_begin(self._pool, capture_error_mode="thread_local")
            try:
                run()
            except BaseException as error:
                traceback.clear_frames(error.__traceback__)  # what a capture allocates, it must free
                with contextlib.suppress(RuntimeError):
                    self._finish(graph)
                raise
            self._finish(graph)
        graphs = self._graphs
        return lambda: graphs[index].replay()  # so that only the list keeps it

    def _finish(self, graph: torch.cuda.CUDAGraph) -> None:
        try:
            graph.capture_end()
        except RuntimeError:
            # The allocator and the generator would go on capturing. Only a capture that succeeds resets the second.
            with contextlib.suppress(RuntimeError):
                torch._C._cuda_endAllocateToPool(self._stream.device_index, self._pool)
            with contextlib.suppress(RuntimeError), warnings.catch_warnings():
                warnings.simplefilter("ignore")  # that it is empty
                self._graphs.append(empty := torch.cuda.CUDAGraph())
                empty.capture_begin(capture_error_mode="thread_local")
                empty.capture_end()
            raise

    def _make_workspaces(self) -> None:
        """cuBLAS and cuBLASLt allocate one at their first call on a stream, which must not be in a capture."""
        square = torch.zeros(16, 16, dtype=torch.float16, device=self._device)
        torch.addmm(square[0], square, square @ square)


def _end(graphs: list[torch.cuda.CUDAGraph], stream: torch.cuda.Stream) -> None:
    with _one_at_a_time:
        with contextlib.suppress(RuntimeError):  # an error of the card's has been raised already, or will be
            torch.cuda.synchronize(stream.device)
        graphs.clear()
        _spare_streams[stream.device].append(stream)
        if torch.version.cuda and torch.cuda.get_allocator_backend() == "cudaMallocAsync":
            _trim(stream.device_index)


def _trim(index: int) -> None:
    """Under cudaMallocAsync the driver keeps the scratch memory of graphs that have ended, and torch never asks."""
    with contextlib.suppress(OSError, AttributeError):
        driver, device = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1"), ctypes.c_int()
        if driver.cuDeviceGet(ctypes.byref(device), index) == 0:
            driver.cuDeviceGraphMemTrim(device)


@contextlib.contextmanager
def _noting_waits() -> Iterator[list[warnings.WarningMessage]]:
    earlier = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield said
        finally:
            torch.cuda.set_sync_debug_mode(earlier)


@contextlib.contextmanager
def _undisturbed() -> Iterator[None]:
    """A finalizer may call CUDA, which spoils a capture."""
    collects = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if collects:
            gc.enable()


class Pace:
    """Finds out whether the card waits for Python, without waiting for the card.

    A busy card falls ever further behind. An idle one has finished a block by the time that the next is launched.
    """

    def __init__(self, device: torch.device) -> None:
        self._device, self._event = device, torch.cuda.Event()
        self._marked = False
        self._idle: collections.deque[bool] = collections.deque(maxlen=_WINDOW)
        self.waits = False  # once true, it stays so: graphs remove the sign

    @property
    def is_known(self) -> bool:
        return len(self._idle) == _WINDOW

    def launched(self, settled: bool) -> None:
        """After each block. Until it is `settled`, the card also waits for loading and compiling."""
        if self._marked and settled:
            self._idle.append(self._event.query())
            self.waits = self.is_known and sum(self._idle) >= _IDLE
        self._event.record(torch.cuda.current_stream(self._device))
        self._marked = True
