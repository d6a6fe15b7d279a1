"""Data that outlives sandboxes."""

from __future__ import annotations

from collections.abc import AsyncIterator

from .. import models
from .client import AsyncClient
from .files import AsyncFiles


class AsyncVolume:
    """A named disk. Sandboxes get it by volumes=["NAME:/path"], and files reaches it without one."""

    def __init__(self, client: AsyncClient, volume: models.Volume) -> None:
        self._api = client.api
        self.id = volume["id"]
        self.name = volume["name"]
        self.files = AsyncFiles(client, f"volume:{self.id}")

    @classmethod
    async def create(cls, name: str, *, size_mib: int | None = None, client: AsyncClient | None = None) -> AsyncVolume:
        client = client or AsyncClient.default()
        request: models.CreateVolumeRequest = {"name": name}
        if size_mib is not None:
            request["size_mib"] = size_mib
        return cls(client, await client.api.create_volume(**request))

    @classmethod
    async def get(cls, name: str, *, client: AsyncClient | None = None) -> AsyncVolume:
        client = client or AsyncClient.default()
        return cls(client, await client.api.get_volume(id=name))

    @classmethod
    async def list(cls, *, client: AsyncClient | None = None) -> AsyncIterator[AsyncVolume]:
        client = client or AsyncClient.default()
        async for volume in client.api.iter_volumes():
            yield cls(client, volume)

    async def info(self) -> models.Volume:
        return await self._api.get_volume(id=self.id)

    async def resize(self, size_mib: int) -> None:
        await self._api.resize_volume(id=self.id, size_mib=size_mib)

    async def delete(self) -> None:
        await self._api.delete_volume(id=self.id)
