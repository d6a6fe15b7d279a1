"""Inputs at the edges of E2B's API. Each gets the answer that E2B's own server gives."""

from collections.abc import Callable
from typing import TypeVar

from e2b import AuthenticationException, CommandExitException, Sandbox, SandboxException, SandboxQuery

E = TypeVar("E", bound=Exception)


def raised(kind: type[E], call: Callable[[], object]) -> E:
    try:
        call()
    except kind as error:
        return error
    raise AssertionError(f"no {kind.__name__}")


def found(metadata: dict[str, str]) -> list[str]:
    return [info.sandbox_id for info in Sandbox.list(SandboxQuery(metadata=metadata)).next_items()]


note = "é=&" * 512
metadata = {"note": note, "short": "1", "k" * 200: "a long key"}
with Sandbox.create(metadata=metadata) as sandbox:
    assert sandbox.get_info().metadata == metadata
    assert found(metadata) == [sandbox.sandbox_id]
    assert found({"note": note[:-1]}) == found({"note": note + "x"}) == []
    assert "put large values in a file" in str(raised(SandboxException, lambda: Sandbox.create(metadata={"note": note * 32})))

    killed = raised(CommandExitException, lambda: sandbox.commands.run("kill -TERM $$"))
    assert (killed.exit_code, killed.error) == (-1, "signal: terminated"), killed

    assert "stranger" in str(raised(AuthenticationException, lambda: sandbox.commands.run("true", user="stranger")))
    raised(AuthenticationException, lambda: sandbox.files.list("/", user="stranger"))
    raised(AuthenticationException, lambda: sandbox.files.read("/etc/hostname", user="stranger"))
    raised(AuthenticationException, lambda: sandbox.files.write("/tmp/f", "", user="stranger"))

    words = [letter * (64 << 10) for letter in "abcdefghijklmnop"]
    assert sandbox.commands.run("printf %s " + " ".join(words)).stdout == "".join(words)
    assert sandbox.commands.run("#" * (4000 << 10) + "\nwhoami; shopt -q login_shell").stdout == "user\n"
    too_long = raised(SandboxException, lambda: sandbox.commands.run("#" * (5 << 20)))
    assert "put it in a file" in str(too_long), too_long
