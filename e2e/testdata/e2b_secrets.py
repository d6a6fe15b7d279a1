"""Drives the Secret class of E2B's Python SDK. The argument is a value that the mock hosts know."""

import asyncio
import sys
from collections.abc import Callable

from e2b import AsyncSecret, Sandbox, SandboxException, Secret
from e2b.exceptions import SecretException, SecretNotFoundException


def same(got: object, want: object) -> None:
    assert got == want, f"{got!r} is not {want!r}"


def refused(kind: type[Exception], words: str, call: Callable[[], object]) -> None:
    try:
        call()
    except kind as error:
        assert words in str(error) and value not in str(error), error
    else:
        raise AssertionError(f"no {kind} with {words!r}")


value, first = sys.argv[1], "the-first-value"
made = Secret.create("Api-Key", first, {"team": "a"})
same((made.name, made.version, made.metadata, Secret.fill(made)), ("api-key", 1, {"team": "a"}, Secret.fill("api-key")))
same(Secret.get_info(made.secret_id), made)
same(Secret.get_info("API-KEY", include_placeholder=False).placeholder, None)
refused(SecretException, "already", lambda: Secret.create("api-key", value))
refused(SecretException, "8 to 8192", lambda: Secret.create("short", "1234"))
refused(SecretException, "randomized", lambda: Secret.create("random", value, randomized_placeholder=True))
refused(SecretException, "holds the value", lambda: Secret.create("told", value, {"is": value}))
refused(SecretNotFoundException, "", lambda: Secret.update("missing", value))
asyncio.run(AsyncSecret.create("2nd", value))
pages = Secret.list(limit=1)
same(([[s.name for s in pages.next_items()] for _ in "12"], pages.has_next), ([["2nd"], ["api-key"]], False))


def rules(text: str) -> dict[str, object]:
    return {"rules": {"api.test": [{"transform": {"headers": {"Authorization": text}}}]}}


refused(SandboxException, "no source secret", lambda: Sandbox.create(network=rules(Secret.fill("missing"))))
with Sandbox.create(network=rules("Bearer " + Secret.fill(made)), envs={"KEY": Secret.fill(made)}) as sandbox:

    def fetch(host: str) -> str:
        return str(sandbox.commands.run(f'curl -s -H "Authorization: $KEY" https://{host}/echo').stdout.strip())

    same(fetch("api.test"), f"Bearer {'*' * len(first)} false")
    updated = Secret.update(made.secret_id, value)
    same((updated.version, updated.metadata, updated.created_at), (2, {"team": "a"}, made.created_at))
    same(fetch("api.test"), f"Bearer {'*' * len(value)} true")
    same(fetch("any.test"), "${e2b.secrets.api-key} false")
    assert value not in sandbox.commands.run("env").stdout + repr(sandbox.get_info())
    same(Secret.update("api-key", value, {}).metadata, {})
    same((Secret.destroy("api-key"), Secret.destroy("api-key"), Secret.exists("api-key")), (True, False, False))
    assert "has been deleted" in fetch("api.test")
