"""What the calls need of threads."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable
from time import sleep
from typing import Any, TypeVar

__all__ = ["Background", "blocking", "call_back", "shared", "sleep"]

T = TypeVar("T")

_by_process: dict[int, dict[object, Any]] = {}


def shared() -> dict[object, Any]:
    """A place for what calls can share. A forked process must not use its parent's connections."""
    return _by_process.setdefault(os.getpid(), {})


def blocking(call: Callable[..., T], *arguments: Any) -> T:
    """Makes a call that blocks."""
    return call(*arguments)


def call_back(callback: Callable[[str], object], text: str) -> None:
    callback(text)


class Background:
    """Work that goes on beside its caller."""

    def __init__(self, work: Callable[[], None]) -> None:
        self._error: Exception | None = None
        self._thread = threading.Thread(target=self._run, args=[work], daemon=True)
        self._thread.start()

    def _run(self, work: Callable[[], None]) -> None:
        try:
            work()
        except Exception as error:
            self._error = error

    def finish(self) -> None:
        """Waits for its end, and raises what it has raised."""
        self._thread.join()
        if self._error:
            raise self._error

    def abandon(self) -> None:
        """A thread cannot be stopped. Its work ends with the process that it serves."""
