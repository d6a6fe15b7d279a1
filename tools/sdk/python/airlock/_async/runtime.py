"""What the calls need of asyncio."""

from __future__ import annotations

import asyncio
import inspect
import weakref
from asyncio import sleep
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

__all__ = ["Background", "blocking", "call_back", "shared", "sleep"]

T = TypeVar("T")

_by_loop: weakref.WeakKeyDictionary[asyncio.AbstractEventLoop, dict[object, Any]] = weakref.WeakKeyDictionary()


def shared() -> dict[object, Any]:
    """A place for what calls can share, which with asyncio is only within one loop."""
    for loop in [loop for loop in _by_loop if loop.is_closed()]:
        _by_loop.pop(loop, None)
    return _by_loop.setdefault(asyncio.get_running_loop(), {})


async def blocking(call: Callable[..., T], *arguments: Any) -> T:
    """Makes a call that blocks."""
    return await asyncio.to_thread(call, *arguments)


async def call_back(callback: Callable[[str], object], text: str) -> None:
    if inspect.isawaitable(outcome := callback(text)):
        await outcome


class Background:
    """Work that goes on beside its caller."""

    def __init__(self, work: Callable[[], Coroutine[Any, Any, None]]) -> None:
        self._task = asyncio.create_task(work())

    async def finish(self) -> None:
        """Waits for its end, and raises what it has raised."""
        await self._task

    def abandon(self) -> None:
        self._task.cancel()
