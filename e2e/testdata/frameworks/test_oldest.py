"""The oldest E2B SDK for Python that one of the frameworks accepts."""

from collections.abc import Iterator

import pytest
from e2b import CommandExitException, NotFoundException, PtySize, Sandbox, SandboxQuery, SandboxState, Template, TimeoutException


@pytest.fixture(scope="module")
def sandbox() -> Iterator[Sandbox]:
    with Sandbox.create(timeout=900, metadata={"sdk": "the oldest"}, envs={"GIVEN": "given"}) as made:
        yield made
    assert not made.is_running()


def test_commands(sandbox: Sandbox) -> None:
    assert sandbox.commands.run("echo $GIVEN $USER").stdout == "given user\n"
    with pytest.raises(CommandExitException, match="code 3"):
        sandbox.commands.run("exit 3")
    with pytest.raises(TimeoutException):
        sandbox.commands.run("sleep 60", timeout=2)
    reader = sandbox.commands.run("head -n 1", background=True, stdin=True)
    sandbox.commands.send_stdin(reader.pid, "line\n")
    assert reader.wait().stdout == "line\n"


def test_a_terminal(sandbox: Sandbox) -> None:
    terminal, seen = sandbox.pty.create(PtySize(rows=30, cols=90)), bytearray()
    sandbox.pty.send_stdin(terminal.pid, b"stty size; exit\n")
    terminal.wait(on_pty=seen.extend)
    assert b"30 90" in seen


def test_files(sandbox: Sandbox) -> None:
    sandbox.files.write("folder/bytes", bytes(range(256)))
    sandbox.files.rename("folder/bytes", "folder/moved")
    assert sandbox.files.read("folder/moved", format="bytes") == bytes(range(256))
    assert [(entry.name, entry.size) for entry in sandbox.files.list("folder")] == [("moved", 256)]
    sandbox.files.remove("folder")
    with pytest.raises(NotFoundException):
        sandbox.files.read("folder/moved")


def test_pause_list_and_connect(sandbox: Sandbox) -> None:
    sandbox.files.write("/dev/shm/kept", "memory")
    sandbox.pause()
    listed = Sandbox.list(SandboxQuery(metadata={"sdk": "the oldest"})).next_items()
    assert [(info.sandbox_id, info.state) for info in listed] == [(sandbox.sandbox_id, SandboxState.PAUSED)]
    resumed = Sandbox.connect(sandbox.sandbox_id)
    assert resumed.is_running() and resumed.files.exists("/dev/shm/kept")
    assert resumed.files.read("/dev/shm/kept") == resumed.commands.run("cat /dev/shm/kept").stdout == "memory"


def test_a_template() -> None:
    Template.build(Template().from_base_image().run_cmd("echo built >made"), "oldest", cpu_count=1, memory_mb=512)
    with Sandbox.create("oldest") as made:
        assert made.files.read("made") == "built\n"
