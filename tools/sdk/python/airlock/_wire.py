"""The parts of a call that open no connection, and so serve both kinds of client."""

from __future__ import annotations

import io
import json
import random
import re
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import IO, Any
from urllib.parse import quote

import httpx

from . import models
from .errors import AirlockError, InvalidArgumentError, UnavailableError, from_status

_MAX_RENEWALS = 10
_PIECE_BYTES = 1 << 20


def fill(route: str, fields: dict[str, Any]) -> str:
    """Moves the fields that a route names into its path."""

    def take(match: re.Match[str]) -> str:
        value = str(fields.pop(match[1], None) or "")
        # These would lead to another route.
        if value in ("", ".", ".."):
            raise InvalidArgumentError(f"{match[1]}: want an id or a name, not {value!r}")
        return quote(value, safe="")

    return re.sub(r"\{(\w+)\}", take, route)


def flatten(fields: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Gives fields as a query has them."""
    for name, value in fields.items():
        if isinstance(value, Mapping):
            yield from flatten(value, f"{prefix}{name}.")
        elif isinstance(value, list | tuple):
            yield from ((prefix + name, item) for item in value)
        elif value is not None:
            yield prefix + name, value


def duration(seconds: float | None) -> str | None:
    return None if seconds is None else f"{seconds:.3f}s"


def as_list(texts: str | Sequence[str]) -> list[str]:
    """Takes one text for a list of one, where Python would take its letters."""
    return [texts] if isinstance(texts, str) else list(texts)


def read_mount(text: str) -> models.VolumeMount:
    match = re.fullmatch(r"([^:]+):(/[^:]*)(?::(ro|rw))?", text, re.IGNORECASE)
    if not match:
        raise InvalidArgumentError(f"volumes: want NAME:/PATH or NAME:/PATH:ro, not {text!r}")
    return {"volume": match[1], "path": match[2], "read_only": (match[3] or "").lower() == "ro"}


def error_of(response: httpx.Response) -> AirlockError:
    try:
        return from_status(response.json())
    except (ValueError, KeyError, TypeError, AttributeError):
        kind = UnavailableError if response.status_code in (502, 503, 504) else AirlockError
        message = f"{response.url.host} answered {response.status_code}, and not as Airlock does; check AIRLOCK_URL"
        return kind(message, outcome_unknown=True)


def broken(cause: Exception | None) -> UnavailableError:
    """The error for a connection that has failed, or with None for a stream that has ended early."""
    unsent = isinstance(cause, httpx.ConnectError | httpx.ConnectTimeout)
    what = "cannot be reached (check AIRLOCK_URL)" if unsent else "broke the connection"
    return UnavailableError(f"the server {what}: {cause or 'the answer ended early'}", outcome_unknown=not unsent)


class Source:
    """What an upload sends, anew for each try. Closing it ends the upload, from any thread."""

    def __init__(self, data: bytes | str | IO[bytes]) -> None:
        if isinstance(data, str):
            data = data.encode()
        self._file = io.BytesIO(data) if isinstance(data, bytes | bytearray | memoryview) else data
        self._start = self._file.tell() if self._file.seekable() else None
        self._begun = self._closed = False

    def close(self) -> None:
        self._closed = True

    def content(self) -> Iterator[bytes]:
        self._check_open()
        if self._start is not None:
            self._file.seek(self._start)
        elif self._begun:
            raise AirlockError("the upload broke off, and its source cannot be read again", outcome_unknown=True)
        return self._pieces()

    def _pieces(self) -> Iterator[bytes]:
        self._begun = True
        while piece := self._file.read(_PIECE_BYTES):
            yield piece
            self._check_open()

    def _check_open(self) -> None:
        if self._closed:
            raise AirlockError("the upload was cancelled")


class Backoff:
    """Says how long to wait before each further try, until there have been failures for too long."""

    def __init__(self, patience: float) -> None:
        self._patience = patience
        self._outcome_unknown = False
        self._last_failure = time.monotonic()
        self._renewals = 0
        self.tries = 0
        self.reset()

    def reset(self) -> None:
        """Starts afresh, once there has been progress."""
        self._first_failure: float | None = None
        self._delay = 0.05

    def after(self, error: AirlockError) -> float:
        """Raises the error, unless the call is worth repeating."""
        self.tries += 1
        now = time.monotonic()
        # A try that ran for long, such as a large download, was no part of the outage before it.
        if error.outcome_unknown and now - self._last_failure > self._patience and self._renewals < _MAX_RENEWALS:
            self._renewals += 1
            self.reset()
        self._first_failure, self._last_failure = self._first_failure or now, now
        # An earlier try may have had an effect, though this one has had none.
        error.outcome_unknown = self._outcome_unknown = self._outcome_unknown or error.outcome_unknown
        if not isinstance(error, UnavailableError) and error.reason != "RATE_LIMITED":
            raise error
        if now - self._first_failure >= self._patience:
            raise error
        self._delay = 1 if error.reason == "RATE_LIMITED" else min(2 * self._delay, 2)
        return self._delay * random.uniform(0.8, 1.2)


class EventParser:
    """Reads the server-sent events of Airlock, each of which has one line of JSON."""

    def __init__(self) -> None:
        self._rest = b""
        self._is_error = False

    def feed(self, data: bytes) -> Iterator[Any]:
        # Not httpx's lines, which also end at Unicode's separators.
        *lines, self._rest = (self._rest + data).split(b"\n")
        for line in lines:
            if line.startswith(b"event: "):
                self._is_error = line == b"event: error"
            elif line.startswith(b"data: "):
                event = json.loads(line.removeprefix(b"data: "))
                if self._is_error:
                    raise from_status(event)
                yield event
