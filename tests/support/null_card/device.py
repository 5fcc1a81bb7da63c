"""Watch and steer the null card, from a process that runs on it."""

import contextlib
import ctypes
import functools
import re
from collections import Counter
from dataclasses import dataclass, field

from .build import LIBRARY

# The names of torch's own kernels are mangled templates, hundreds of characters long.
_ATEN = "flash_fwd|fmha|CatArray|layer_norm|rms_norm|RowwiseMoments|GroupNorm|copy_kernel|FillFunctor|reduce_kernel"


@dataclass
class Log:
    """What the card was asked to do."""

    launches: Counter = field(default_factory=Counter)  # kernels by name that the host launched one by one
    replayed: Counter = field(default_factory=Counter)  # kernels by name that ran inside CUDA graphs
    captures: int = 0
    graph_launches: int = 0
    copies: Counter = field(default_factory=Counter)  # by route, such as "pinned to device" or "device to pageable"
    copied_bytes: Counter = field(default_factory=Counter)
    waits: int = 0  # times that the host waited for the device
    allocations: int = 0
    peak_bytes: int = 0  # allocated at once, without what dynamic VRAM has paged in or a replayed graph uses
    events: list = field(default_factory=list, repr=False)  # all of it in order: kind, name, bytes

    @property
    def kernels(self):
        return self.launches + self.replayed

    @property
    def uploaded_bytes(self):
        return self.copied_bytes["pinned to device"] + self.copied_bytes["pageable to device"]

    def count(self, pattern=""):
        """How many kernels ran whose names match."""
        return sum(times for name, times in self.kernels.items() if re.search(pattern, name))

    def read(self, text):
        for line in text.splitlines():
            kind, name, amount, allocated = line.split("\t")
            name = _readable(name)
            self.events.append((kind, name, int(amount)))
            self.peak_bytes = max(self.peak_bytes, int(allocated))
            self.captures += kind == "capture"
            self.graph_launches += kind == "graph"
            self.waits += kind == "wait"
            self.allocations += kind == "allocate"
            if kind in ("launch", "replay"):
                (self.launches if kind == "launch" else self.replayed)[name] += 1
            elif kind == "copy":
                self.copies[name] += 1
                self.copied_bytes[name] += int(amount)


@functools.cache
def _readable(name):
    if not name.startswith("_Z"):
        return name
    known = re.search(_ATEN, name) or re.search("elementwise", name)
    return f"aten:{known[0] if known else 'other'}"


@functools.cache
def _card():
    card = ctypes.CDLL(LIBRARY)
    for name in ("start_recording", "allocated_bytes", "paged_bytes", "pinned_bytes"):
        getattr(card, f"null_{name}").restype = ctypes.c_size_t
    card.null_stop_recording.argtypes, card.null_stop_recording.restype = [ctypes.c_size_t], ctypes.c_char_p
    card.null_launch.argtypes = [ctypes.c_void_p, ctypes.c_char_p]
    return card


def allocated_bytes():
    return _card().null_allocated_bytes()


def paged_bytes():
    """What dynamic VRAM holds on the card."""
    return _card().null_paged_bytes()


def pinned_bytes():
    return _card().null_pinned_bytes()


@contextlib.contextmanager
def recording():
    """Gives a Log, which is filled when the block ends. Recordings may nest."""
    log, start = Log(peak_bytes=allocated_bytes()), _card().null_start_recording()
    try:
        yield log
    finally:
        log.read(_card().null_stop_recording(start).decode())


@contextlib.contextmanager
def busy():
    """The card lags behind the host: no event or stream is ready until the host has waited for it."""
    _card().null_set_busy(1)
    try:
        yield
    finally:
        _card().null_set_busy(0)


@contextlib.contextmanager
def failing(kernel, sticky=False):
    """Kernels with this text in their name cannot be launched.

    With `sticky` the launch succeeds, and all work after it fails with an illegal memory access until the block ends.
    """
    _card().null_set_failing(kernel.encode(), sticky)
    try:
        yield
    finally:
        _card().null_set_failing(b"", False)


def launch(stream, kernel):
    """On behalf of a library that cannot run on the null card."""
    if status := _card().null_launch(stream, kernel.encode()):
        text = ctypes.c_char_p()
        _card().cuGetErrorString(status, ctypes.byref(text))
        raise RuntimeError(f"CUDA error: {text.value.decode()}")
