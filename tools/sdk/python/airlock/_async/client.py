"""The way to one server."""

from __future__ import annotations

import os

from .._sync import transport as blocking
from ..errors import AuthenticationError, InvalidArgumentError
from . import runtime
from .api import AsyncApi
from .transport import AsyncTransport

_SETTINGS = ("AIRLOCK_URL", "AIRLOCK_API_KEY", "AIRLOCK_CA_FILE")
_ADVICE = """on the stack's machine, eval "$(airlock env)" sets it"""


class AsyncClient:
    """Holds the connections to a server. Most programs need none of their own, and use the default.

    A call that finds the server away is repeated for retry_for seconds, and has its effect only once.
    """

    def __init__(
        self, url: str | None = None, api_key: str | None = None, *, ca_file: str | None = None, retry_for: float = 15
    ) -> None:
        url = (url or os.environ.get("AIRLOCK_URL", "")).strip()
        api_key = (api_key or os.environ.get("AIRLOCK_API_KEY", "")).strip()
        if not url.lower().startswith(("http://", "https://")):
            raise InvalidArgumentError(f"AIRLOCK_URL must start with http:// or https://; {_ADVICE}")
        if not api_key or not api_key.isascii() or not api_key.isprintable():
            raise AuthenticationError(f"AIRLOCK_API_KEY is missing, or has characters that no key has; {_ADVICE}")
        ca_file = ca_file or os.environ.get("AIRLOCK_CA_FILE") or None
        self.transport = AsyncTransport(url, api_key, ca_file, retry_for)
        self.uploads = blocking.Transport(url, api_key, ca_file, retry_for)
        self.api = AsyncApi(self.transport)
        """All of the API's JSON routes."""

    @classmethod
    def default(cls) -> AsyncClient:
        """The shared client for the server that the environment names."""
        clients: dict[object, AsyncClient] = runtime.shared()
        settings = tuple(os.environ.get(name) for name in _SETTINGS)
        return clients.get(settings) or clients.setdefault(settings, cls())

    async def close(self) -> None:
        self.uploads.close()
        await self.transport.close()

    async def __aenter__(self) -> AsyncClient:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()
