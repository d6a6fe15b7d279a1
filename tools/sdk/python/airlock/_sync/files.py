# Code generated from airlock/_async/files.py by make-sync. DO NOT EDIT.
"""The files of a sandbox or a volume."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from contextlib import closing
from pathlib import Path
from typing import IO, Any

from .. import _wire, models
from ..errors import AirlockError, LimitError
from ..results import FileInfo
from . import runtime
from .client import Client
from .transport import new_key

_MAX_READ_BYTES = 256 << 20


def _octal(mode: int | None) -> str:
    return "" if mode is None else f"{mode:04o}"


class Files:
    """Calls have root's rights. user owns what a call creates, and a relative path starts at that user's home."""

    def __init__(self, client: Client, owner: str) -> None:
        self._api, self._transport, self._owner = client.api, client.transport, owner
        self._uploads = client.uploads
        self._path = _wire.fill("/v1/sandboxes/{id}/files", {"id": owner})

    def _whole(self, path: str, user: str, max_bytes: int | None) -> Iterator[bytes]:
        """One try at a file."""
        response = self._transport.open("GET", self._path, {"path": path, "user": user})
        size = 0
        for piece in self._transport.pieces(response):
            size += len(piece)
            if max_bytes is not None and size > max_bytes:
                response.close()
                raise LimitError(f"{path} has more than {max_bytes} bytes; raise max_bytes, or use stream", "TOO_LARGE")
            yield piece

    def read(self, path: str, *, user: str = "", max_bytes: int = _MAX_READ_BYTES) -> bytes:
        backoff = self._transport.backoff()
        while True:
            try:
                return b"".join([piece for piece in self._whole(path, user, max_bytes)])
            except AirlockError as error:
                runtime.sleep(backoff.after(error))

    def read_text(self, path: str, *, user: str = "", encoding: str = "utf-8", max_bytes: int = _MAX_READ_BYTES) -> str:
        return (self.read(path, user=user, max_bytes=max_bytes)).decode(encoding)

    def stream(self, path: str, *, user: str = "", offset: int = 0, length: int | None = None) -> Iterator[bytes]:
        """Reads a file in pieces. A cut after the first is an error, since the file may have changed."""
        return self._stream(self._path, {"path": path, "user": user, "offset": offset, "length": length})

    def _stream(self, route: str, query: Mapping[str, Any]) -> Iterator[bytes]:
        backoff = self._transport.backoff()
        while True:
            begun = False
            try:
                for piece in self._transport.pieces(self._transport.open("GET", route, query)):
                    begun = True
                    yield piece
                return
            except AirlockError as error:
                if begun:
                    raise
                runtime.sleep(backoff.after(error))

    def download(self, path: str, to: str | os.PathLike[str], *, user: str = "", max_bytes: int | None = None) -> None:
        """Copies a file of any size to this machine. What was at that place stays until the copy is whole."""
        partial = Path(to).with_name(f".{new_key()}.part")
        backoff = self._transport.backoff()
        try:
            while True:
                try:
                    with partial.open("wb") as file:
                        for piece in self._whole(path, user, max_bytes):
                            runtime.blocking(file.write, piece)
                    partial.replace(to)
                    return
                except AirlockError as error:
                    runtime.sleep(backoff.after(error))
        finally:
            partial.unlink(missing_ok=True)

    def _put(self, route: str, query: Mapping[str, Any], data: bytes | str | IO[bytes]) -> Any:
        # It is sent from a thread, since asyncio would lose a refusal that comes while it still sends.
        with closing(_wire.Source(data)) as source:
            return runtime.blocking(self._uploads.send, "PUT", route, query, source.content)

    def write(self, path: str, data: bytes | str | IO[bytes], *, user: str = "", mode: int | None = None) -> FileInfo:
        """Makes the folders above a file, and replaces it whole or not at all."""
        query = {"path": path, "user": user, "mode": _octal(mode)}
        return FileInfo.from_model(self._put(self._path, query, data))

    def upload(self, source: str | os.PathLike[str], path: str, *, user: str = "") -> FileInfo:
        """Copies a file of any size from this machine, with its mode."""
        with open(source, "rb") as file:
            return self.write(path, file, user=user, mode=os.fstat(file.fileno()).st_mode & 0o777)

    def read_archive(self, path: str, *, user: str = "") -> Iterator[bytes]:
        """Reads a folder as a tar archive. The sandbox chooses what is in it, so unpack it with care."""
        return self._stream(self._path + "/archive", {"path": path, "user": user})

    def write_archive(self, path: str, tar: bytes | IO[bytes], *, user: str = "") -> None:
        """Unpacks a tar archive into a folder."""
        self._put(self._path + "/archive", {"path": path, "user": user}, tar)

    def stat(self, path: str, *, user: str = "") -> FileInfo:
        return FileInfo.from_model(self._api.stat_file(sandbox_id=self._owner, path=path, user=user))

    def exists(self, path: str, *, user: str = "") -> bool:
        try:
            self.stat(path, user=user)
        except AirlockError as error:
            if error.reason == "FILE_NOT_FOUND":
                return False
            raise
        return True

    def list(self, path: str, *, user: str = "") -> Iterator[FileInfo]:
        """Goes through a folder, by name."""
        for info in self._api.iter_files(sandbox_id=self._owner, path=path, user=user):
            yield FileInfo.from_model(info)

    def mkdir(self, path: str, *, user: str = "", mode: int | None = None) -> None:
        """Makes a folder and those above it, unless it is there."""
        self._api.make_folder(sandbox_id=self._owner, path=path, user=user, mode=_octal(mode))

    def move(self, path: str, to: str, *, user: str = "", overwrite: bool = False) -> None:
        self._api.move_file(sandbox_id=self._owner, path=path, destination=to, user=user, overwrite=overwrite)

    def remove(self, path: str, *, user: str = "", recursive: bool = False, missing_ok: bool = False) -> None:
        self._api.remove_file(sandbox_id=self._owner, path=path, user=user, recursive=recursive, allow_missing=missing_ok)

    def watch(self, path: str, *, user: str = "", recursive: bool = False) -> Iterator[models.FileEvent]:
        """Follows changes, from the event STARTED on. A cut is an error, since changes may have been missed."""
        return self._transport.events("GET", self._path + "/watch", {"path": path, "user": user, "recursive": recursive})
