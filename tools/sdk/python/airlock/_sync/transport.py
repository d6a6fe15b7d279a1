# Code generated from airlock/_async/transport.py by make-sync. DO NOT EDIT.
"""Makes HTTP calls, and repeats those that fail under one idempotency key."""

from __future__ import annotations

import json
import ssl
import time
import uuid
from collections.abc import Iterator, Callable, Mapping
from typing import Any

import httpx

from .. import _wire
from ..errors import AirlockError
from . import runtime

# A call that is silent for this long is sent again, which joins the first.
_CALL_SILENCE = 300
# A stream of events has a heartbeat every 15 seconds.
_EVENT_SILENCE = 60

Content = Callable[[], "bytes | Iterator[bytes]"]


def new_key() -> str:
    return uuid.uuid4().hex


class Transport:
    """The connections to one server."""

    def __init__(self, url: str, api_key: str, ca_file: str | None, retry_for: float) -> None:
        self.url = httpx.URL(url)
        self._retry_for = retry_for
        verify: ssl.SSLContext | bool = False  # Loading roots takes longer than a call, and plain HTTP needs none.
        if self.url.scheme == "https":
            verify = ssl.create_default_context(cafile=ca_file)
        self._http = httpx.Client(
            base_url=self.url,
            headers={"Authorization": f"Bearer {api_key}", "Accept-Encoding": "identity"},
            verify=verify,
            limits=httpx.Limits(max_connections=None, max_keepalive_connections=32),
            # A proxy cannot reach this machine's own addresses.
            trust_env=self.url.host not in ("localhost", "127.0.0.1", "::1"),
        )

    def close(self) -> None:
        self._http.close()

    def backoff(self) -> _wire.Backoff:
        return _wire.Backoff(self._retry_for)

    def open(
        self,
        method: str,
        path: str,
        query: Mapping[str, Any],
        content: bytes | Iterator[bytes] | None = None,
        key: str | None = None,
        silence: float = _CALL_SILENCE,
    ) -> httpx.Response:
        """One try, up to the start of a good answer. The caller closes that."""
        request = self._http.build_request(
            method,
            path,
            params=tuple(_wire.flatten(query)),
            content=content,
            headers={"Idempotency-Key": key} if key else None,
            timeout=httpx.Timeout(None, connect=10, read=silence),
        )
        try:
            response = self._http.send(request, stream=True)
            if response.is_success:
                return response
            response.read()
        except httpx.TransportError as cause:
            raise _wire.broken(cause) from cause
        raise _wire.error_of(response)

    def pieces(self, response: httpx.Response) -> Iterator[bytes]:
        try:
            for piece in response.iter_bytes():
                yield piece
        except httpx.TransportError as cause:
            raise _wire.broken(cause) from cause
        finally:
            response.close()

    def send(
        self,
        method: str,
        path: str,
        query: Mapping[str, Any],
        content: Content | None = None,
        backoff: _wire.Backoff | None = None,
    ) -> Any:
        """Tries until it has an answer in JSON. content gives the body anew for each try."""
        key = None if method == "GET" else new_key()
        backoff = backoff or self.backoff()
        while True:
            start = time.monotonic()
            try:
                response = self.open(method, path, query, content() if content else None, key)
                return json.loads(b"".join([piece for piece in self.pieces(response)]))
            except AirlockError as error:
                if time.monotonic() - start > _CALL_SILENCE:
                    backoff.reset()
                runtime.sleep(backoff.after(error))

    def call(self, method: str, route: str, body: str, request: Mapping[str, Any]) -> Any:
        """Calls a JSON route. body is the field that is sent as the body: "*" for all, or "" for none."""
        fields = dict(request)
        path = _wire.fill(route, fields)
        if not body:
            return self.send(method, path, fields)
        payload, query = (fields, {}) if body == "*" else (fields.pop(body, None) or {}, fields)
        return self.send(method, path, query, json.dumps(payload).encode)

    def pages(self, route: str, items: str, request: Mapping[str, Any]) -> Iterator[Any]:
        fields = dict(request)
        while True:
            page = self.call("GET", route, "", fields)
            for item in page[items]:
                yield item
            if not page["next_page_token"]:
                return
            fields["page_token"] = page["next_page_token"]

    def events(
        self, method: str, path: str, query: Mapping[str, Any], content: bytes | None = None, key: str | None = None
    ) -> Iterator[Any]:
        """One try at a stream of server-sent events."""
        response = self.open(method, path, query, content, key, _EVENT_SILENCE)
        parser = _wire.EventParser()
        try:
            for piece in self.pieces(response):
                for event in parser.feed(piece):
                    yield event
        finally:
            response.close()
