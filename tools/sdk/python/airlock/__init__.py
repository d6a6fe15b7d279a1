"""Airlock's sandboxes, for Python.

    with Sandbox.create() as box:
        print(box.run("uname -r").stdout)

It reads AIRLOCK_URL and AIRLOCK_API_KEY. Each class has a twin for asyncio, whose name starts with Async.
"""

from . import models
from ._async.client import AsyncClient
from ._async.files import AsyncFiles
from ._async.processes import AsyncProcess
from ._async.sandbox import AsyncSandbox
from ._async.volumes import AsyncVolume
from ._sync.client import Client
from ._sync.files import Files
from ._sync.processes import Process
from ._sync.sandbox import Sandbox
from ._sync.volumes import Volume
from .errors import (
    AirlockError,
    AlreadyExistsError,
    AuthenticationError,
    ConflictError,
    ForbiddenError,
    InvalidArgumentError,
    LimitError,
    NotFoundError,
    UnavailableError,
)
from .results import CommandError, FileInfo, Output, Result

__all__ = [
    "AirlockError",
    "AlreadyExistsError",
    "AsyncClient",
    "AsyncFiles",
    "AsyncProcess",
    "AsyncSandbox",
    "AsyncVolume",
    "AuthenticationError",
    "Client",
    "CommandError",
    "ConflictError",
    "FileInfo",
    "Files",
    "ForbiddenError",
    "InvalidArgumentError",
    "LimitError",
    "NotFoundError",
    "Output",
    "Process",
    "Result",
    "Sandbox",
    "UnavailableError",
    "Volume",
    "models",
]
