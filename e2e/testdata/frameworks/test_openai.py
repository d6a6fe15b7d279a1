"""The E2B client of OpenAI's Agents SDK, called as its runner calls it. It has no suite for providers."""

import io
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Literal

import pytest
import pytest_asyncio
from agents.extensions.sandbox.e2b import E2BSandboxClient, E2BSandboxClientOptions
from agents.sandbox import Manifest
from agents.sandbox.entries import File
from agents.sandbox.errors import ExecTimeoutError, WorkspaceReadNotFoundError
from agents.sandbox.session import SandboxSession
from e2b import AsyncSandbox, SandboxState

pytestmark = pytest.mark.asyncio(loop_scope="module")
client = E2BSandboxClient()


async def start(pause_on_exit: bool = False, persistence: Literal["tar", "snapshot"] = "tar") -> SandboxSession:
    options = E2BSandboxClientOptions(
        "e2b", timeout=900, envs={"GIVEN": "given"}, exposed_ports=(8000,), pause_on_exit=pause_on_exit, workspace_persistence=persistence
    )
    session = await client.create(manifest=Manifest(entries={"task.md": File(content=b"the task")}), options=options)
    await session.start()
    return session


async def output(session: SandboxSession, command: str) -> bytes:
    result = await session.exec(command)
    assert result.exit_code == 0, result
    return result.stdout


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def session() -> AsyncIterator[SandboxSession]:
    started = await start()
    yield started
    await started.aclose()
    assert not await started.running()


async def test_commands(session: SandboxSession) -> None:
    result = await session.exec("cat task.md; echo $GIVEN >&2; exit 3")
    assert (result.stdout, result.stderr, result.exit_code) == (b"the task", b"given\n", 3)
    with pytest.raises(ExecTimeoutError):
        await session.exec("sleep 60", timeout=2)


async def test_files(session: SandboxSession) -> None:
    await session.mkdir("a/b", parents=True)
    await session.write(Path("a/b/bytes"), io.BytesIO(bytes(range(256))))
    assert (await session.read(Path("a/b/bytes"))).read() == bytes(range(256))
    assert [(Path(entry.path).name, entry.size) for entry in await session.ls("a/b")] == [("bytes", 256)]
    await session.rm("a", recursive=True)
    with pytest.raises(WorkspaceReadNotFoundError):
        await session.read(Path("a/b/bytes"))


async def test_a_terminal(session: SandboxSession) -> None:
    update = await session.pty_exec_start("python3 -q", tty=True, yield_time_s=1)
    process, seen = update.process_id, b""
    assert process is not None
    for attempt in range(60):
        seen += (await session.pty_write_stdin(session_id=process, chars="" if attempt else "print(600 * 7)\n", yield_time_s=1)).output
        if b"4200" in seen:
            break
    assert b"4200" in seen
    await session.pty_terminate_all()


async def test_a_port(session: SandboxSession) -> None:
    endpoint = await session.resolve_exposed_port(8000)
    assert endpoint.host.startswith(f"8000-{session.state.sandbox_id}.")


async def test_pause_and_resume() -> None:
    first = await start(pause_on_exit=True)
    await output(first, "echo memory >/dev/shm/kept")
    await first.aclose()
    assert (await AsyncSandbox.get_info(first.state.sandbox_id)).state == SandboxState.PAUSED
    second = await client.resume(client.deserialize_session_state(client.serialize_session_state(first.state)))
    await second.start()
    assert await output(second, "cat /dev/shm/kept task.md") == b"memory\nthe task"
    await AsyncSandbox.kill(second.state.sandbox_id)


@pytest.mark.parametrize("persistence", ["tar", "snapshot"])
async def test_a_workspace_is_saved(persistence: Literal["tar", "snapshot"]) -> None:
    session = await start(persistence=persistence)
    await output(session, "echo saved >work")
    saved = await session.persist_workspace()
    await output(session, "rm work")
    before = session.state.sandbox_id
    await session.hydrate_workspace(saved)
    assert await output(session, "cat work") == b"saved\n"
    assert (session.state.sandbox_id != before) == (persistence == "snapshot")
    await session.aclose()
