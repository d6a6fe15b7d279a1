# Code generated from airlock/_async/volumes.py by make-sync. DO NOT EDIT.
"""Data that outlives sandboxes."""

from __future__ import annotations

from collections.abc import Iterator

from .. import models
from .client import Client
from .files import Files


class Volume:
    """A named disk. Sandboxes get it by volumes=["NAME:/path"], and files reaches it without one."""

    def __init__(self, client: Client, volume: models.Volume) -> None:
        self._api = client.api
        self.id = volume["id"]
        self.name = volume["name"]
        self.files = Files(client, f"volume:{self.id}")

    @classmethod
    def create(cls, name: str, *, size_mib: int | None = None, client: Client | None = None) -> Volume:
        client = client or Client.default()
        request: models.CreateVolumeRequest = {"name": name}
        if size_mib is not None:
            request["size_mib"] = size_mib
        return cls(client, client.api.create_volume(**request))

    @classmethod
    def get(cls, name: str, *, client: Client | None = None) -> Volume:
        client = client or Client.default()
        return cls(client, client.api.get_volume(id=name))

    @classmethod
    def list(cls, *, client: Client | None = None) -> Iterator[Volume]:
        client = client or Client.default()
        for volume in client.api.iter_volumes():
            yield cls(client, volume)

    def info(self) -> models.Volume:
        return self._api.get_volume(id=self.id)

    def resize(self, size_mib: int) -> None:
        self._api.resize_volume(id=self.id, size_mib=size_mib)

    def delete(self) -> None:
        self._api.delete_volume(id=self.id)
