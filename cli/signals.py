"""The ways to stop a command."""

from __future__ import annotations

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def ending_at_once_on_ctrl_c(message: str) -> Iterator[None]:
    """For imports. Inside torch's or numpy's, a KeyboardInterrupt is lost, becomes another error, or aborts."""

    def end(*_: object) -> None:
        os.write(2, f"{message}\n".encode())
        os._exit(130)

    main = threading.current_thread() is threading.main_thread()
    if ours := main and signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, end)
    try:
        yield
    finally:
        if ours:
            signal.signal(signal.SIGINT, signal.default_int_handler)


@contextmanager
def stopping_as_on_ctrl_c() -> Iterator[None]:
    """Being terminated, a closed terminal and Windows' Ctrl-Break raise KeyboardInterrupt, so that cleanup runs."""
    main = threading.current_thread() is threading.main_thread()
    numbers = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP", "SIGBREAK") if main and hasattr(signal, name)]
    numbers = [number for number in numbers if signal.getsignal(number) == signal.SIG_DFL]  # nohup keeps its say
    for number in numbers:
        signal.signal(number, signal.default_int_handler)
    try:
        yield
    finally:
        for number in numbers:
            signal.signal(number, signal.SIG_DFL)
