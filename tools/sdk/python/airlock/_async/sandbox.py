"""A sandbox, and what one does with it."""

from __future__ import annotations

import builtins
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

from .. import _wire, models
from ..errors import AirlockError, LimitError, NotFoundError
from ..results import Result
from .client import AsyncClient
from .egress import AsyncEgress
from .files import AsyncFiles
from .processes import MAX_OUTPUT_BYTES, AsyncProcess, OnText, run_to_end

Command = str | Sequence[str]


def _command(command: Command, env: Mapping[str, str] | None, cwd: str, user: str, timeout: float | None) -> models.StartProcessRequest:
    request: models.StartProcessRequest = {"env": dict(env or {}), "cwd": cwd, "user": user, "timeout": _wire.duration(timeout)}
    if isinstance(command, str):
        request["command"] = command
    else:
        request["argv"] = list(command)
    return request


class AsyncSandbox:
    """A microVM. As a context manager, it is deleted on leaving. Times are in seconds."""

    def __init__(self, client: AsyncClient, sandbox: models.Sandbox) -> None:
        self.client = client
        self.id = sandbox["id"]
        self.files = AsyncFiles(client, self.id)
        self.egress = AsyncEgress(client.api, self.id)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.id!r})"

    @classmethod
    async def create(
        cls,
        template: str = "",
        *,
        allow: Sequence[str] = (),
        deny: Sequence[str] = (),
        secrets: Sequence[str] | Mapping[str, str] = (),
        volumes: Sequence[str] = (),
        env: Mapping[str, str] | None = None,
        labels: Mapping[str, str] | None = None,
        name: str = "",
        from_snapshot: str = "",
        cpus: int | None = None,
        memory_mib: int | None = None,
        disk_mib: int | None = None,
        ttl: float | None = None,
        ask: bool = False,
        more: models.CreateSandboxRequest | None = None,
        client: AsyncClient | None = None,
    ) -> AsyncSandbox:
        """Returns once it is ready for commands. It reaches only what allow and its secrets name.

        secrets are names, or map variables to names. A volume is "NAME:/path" or "NAME:/path:ro".
        ttl has it deleted after that long. more has any other fields of the API's request.
        """
        client = client or AsyncClient.default()
        request: dict[str, Any] = {
            "template": template,
            "egress": {"allow": _wire.as_list(allow), "deny": _wire.as_list(deny)},
            "secrets": dict(secrets) if isinstance(secrets, Mapping) else {name: name for name in _wire.as_list(secrets)},
            "volumes": [_wire.read_mount(text) for text in _wire.as_list(volumes)],
            "env": dict(env or {}),
            "labels": dict(labels or {}),
            "name": name,
            "from_snapshot": from_snapshot,
            "cpus": cpus,
            "memory_mib": memory_mib,
            "disk_mib": disk_mib,
            "ttl": _wire.duration(ttl),
            "ask": ask,
            **(more or {}),
        }
        return cls(client, await client.api.create_sandbox(**request))

    @classmethod
    async def get(cls, id_or_name: str, *, client: AsyncClient | None = None) -> AsyncSandbox:
        client = client or AsyncClient.default()
        return cls(client, await client.api.get_sandbox(id=id_or_name))

    @classmethod
    async def list(cls, labels: Mapping[str, str] | None = None, *, client: AsyncClient | None = None) -> AsyncIterator[AsyncSandbox]:
        """Goes through those that have all the labels, oldest first."""
        client = client or AsyncClient.default()
        async for sandbox in client.api.iter_sandboxes(label=[f"{key}={value}" for key, value in (labels or {}).items()]):
            yield cls(client, sandbox)

    async def __aenter__(self) -> AsyncSandbox:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.delete()

    async def delete(self) -> None:
        """Does nothing if it is gone already."""
        with suppress(NotFoundError):
            await self.client.api.delete_sandbox(id=self.id)

    async def info(self) -> models.Sandbox:
        return await self.client.api.get_sandbox(id=self.id)

    async def run(
        self,
        command: Command,
        *,
        env: Mapping[str, str] | None = None,
        cwd: str = "",
        user: str = "",
        timeout: float | None = None,
        stdin: bytes | str | None = None,
        on_stdout: OnText | None = None,
        on_stderr: OnText | None = None,
        max_output_bytes: int = MAX_OUTPUT_BYTES,
    ) -> Result:
        """Runs shell text, or a program and its arguments, to its end. A failure is in the result, and is not raised.

        The callbacks get output as it comes. The result keeps the first max_output_bytes of each stream.
        If the call is cancelled or a callback raises, the command is killed.
        """
        request = _command(command, env, cwd, user, timeout)
        return await run_to_end(AsyncProcess(self.client, self.id), request, stdin, on_stdout, on_stderr, max_output_bytes)

    async def start(
        self,
        command: Command,
        *,
        env: Mapping[str, str] | None = None,
        cwd: str = "",
        user: str = "",
        timeout: float | None = None,
        open_stdin: bool = False,
    ) -> AsyncProcess:
        """Starts a command in the background. The sandbox keeps only the end of its output."""
        return await self._start({**_command(command, env, cwd, user, timeout), "open_stdin": open_stdin})

    async def terminal(
        self,
        command: Command = ("bash", "-l"),
        *,
        columns: int = 80,
        rows: int = 24,
        env: Mapping[str, str] | None = None,
        cwd: str = "",
        user: str = "",
    ) -> AsyncProcess:
        """Starts a shell, or a command, on a terminal. All its output is stdout."""
        size: models.TerminalSize = {"columns": columns, "rows": rows}
        return await self._start({**_command(command, env, cwd, user, None), "open_stdin": True, "terminal": size})

    async def _start(self, request: models.StartProcessRequest) -> AsyncProcess:
        request["sandbox_id"] = self.id
        return AsyncProcess(self.client, self.id, await self.client.api.start_process(**request))

    async def process(self, process_id: str) -> AsyncProcess:
        """Finds a process that was started before, by any program."""
        return AsyncProcess(self.client, self.id, await self.client.api.get_process(sandbox_id=self.id, process_id=process_id))

    async def preview_url(self, port: int, *, ttl: float = 3600) -> str:
        """A link to its web server, with a token that opens only that port."""
        domain = (await self.client.api.get_server())["preview_domain"]
        token = await self.client.api.create_token(sandbox_id=self.id, port=port, ttl=_wire.duration(ttl))
        api = self.client.transport.url
        if api.port and ":" not in domain:
            domain += f":{api.port}"
        return f"{api.scheme}://{port}-{self.id}.{domain}/?airlock_token={token['secret']}"

    async def fork(self, count: int = 1, *, env: Mapping[str, str] | None = None) -> builtins.list[AsyncSandbox]:
        """Starts copies that carry on from this instant, with its processes. If one fails, none is kept."""
        answers = (await self.client.api.fork_sandbox(id=self.id, count=count, env=dict(env or {})))["children"]
        children = [type(self)(self.client, answer["sandbox"]) for answer in answers if "sandbox" in answer]
        problem = next((answer["problem"] for answer in answers if "problem" in answer), None)
        if problem is None:
            return children
        for child in children:
            await child.delete()
        kind = LimitError if problem["reason"] in ("NO_CAPACITY", "QUOTA_EXCEEDED", "LIMIT_REACHED") else AirlockError
        raise kind(problem["message"], problem["reason"], problem["outcome_unknown"])

    async def snapshot(self, name: str = "") -> str:
        """Saves its memory and disk, and returns the id for rollback and from_snapshot."""
        return (await self.client.api.create_snapshot(sandbox_id=self.id, name=name))["id"]

    async def rollback(self, snapshot: str) -> None:
        await self.client.api.rollback_sandbox(id=self.id, snapshot=snapshot)

    async def pause(self) -> None:
        await self.client.api.pause_sandbox(id=self.id)

    async def suspend(self) -> None:
        await self.client.api.suspend_sandbox(id=self.id)

    async def resume(self) -> None:
        await self.client.api.resume_sandbox(id=self.id)

    async def restart(self) -> None:
        await self.client.api.restart_sandbox(id=self.id)

    async def commit_volumes(self) -> None:
        await self.client.api.commit_volumes(sandbox_id=self.id)
