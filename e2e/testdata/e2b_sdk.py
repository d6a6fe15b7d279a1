"""Drives E2B's Python SDK, sync and async. The argument is a secret that the mock hosts know."""

import asyncio
import contextlib
import sys
import tempfile
import time
import urllib.error
import urllib.request
from pathlib import Path

import e2b
from e2b import AsyncSandbox, PtySize, Sandbox, SandboxQuery, SandboxState, Template


@contextlib.contextmanager
def raises(kind, words=""):
    try:
        yield
    except kind as error:
        assert words in str(error), error
    else:
        raise AssertionError(f"no {kind}")


def same(got, want):
    assert got == want, f"{got!r} is not {want!r}"


def until(reached):
    deadline = time.monotonic() + 120
    while not reached():
        assert time.monotonic() < deadline
        time.sleep(0.1)


def sh(sandbox, text):
    return sandbox.commands.run(text).stdout.strip()


def commands(sandbox):
    same(sandbox.commands.run("echo $A $B $USER $PWD", envs={"B": "3"}).stdout, "1 3 user /home/user\n")
    same(sandbox.commands.run("id -u; pwd", user="root", cwd="/tmp").stdout, "0\n/tmp\n")
    with raises(e2b.CommandExitException, "oops"):
        sandbox.commands.run("echo oops >&2; exit 7")
    with raises(e2b.AuthenticationException):
        sandbox.commands.run("true", user="nobody-here")
    with raises(e2b.TimeoutException):
        sandbox.commands.run("sleep 100", timeout=1)
    until(lambda: not sandbox.commands.list())
    cat = sandbox.commands.run("cat", background=True, stdin=True)
    same([(p.pid, p.args) for p in sandbox.commands.list()], [(cat.pid, ["-l", "-c", "cat"])])
    again = sandbox.commands.connect(cat.pid)
    sandbox.commands.send_stdin(cat.pid, "héllo")
    sandbox.commands.close_stdin(cat.pid)
    same((cat.wait().stdout, again.wait().stdout, sandbox.commands.kill(cat.pid)), ("héllo", "héllo", False))
    terminal, shown = sandbox.pty.create(PtySize(rows=24, cols=80)), []
    sandbox.pty.resize(terminal.pid, PtySize(rows=30, cols=111))
    sandbox.pty.send_stdin(terminal.pid, b"stty size; exit\n")
    terminal.wait(on_pty=shown.append)
    assert b"30 111" in b"".join(shown), shown


def files(sandbox):
    sandbox.files.write_files([{"path": "d/a.txt", "data": "a"}, {"path": "d/sub/b", "data": b"\0\xff"}])
    same(sandbox.files.read("d/sub/b", format="bytes"), b"\0\xff")
    same(sandbox.files.write("d/m", "x" * 100_000, gzip=True, metadata={"by": "me"}).metadata, {"by": "me"})
    same([(e.name, e.owner, e.size) for e in sandbox.files.list("d", depth=2) if e.name != "sub"], [("a.txt", "user", 1), ("m", "user", 100_000), ("b", "user", 2)])  # noqa: E501
    same((sandbox.files.make_dir("d"), sandbox.files.rename("d/m", "e/n").path, sandbox.files.exists("d/m")), (False, "/home/user/e/n", False))
    with raises(e2b.FileNotFoundException):
        sandbox.files.read("missing")
    watch, seen = sandbox.files.watch_dir("d", recursive=True), []
    sandbox.files.write("d/sub/c", "c")
    sandbox.files.remove("d/a.txt")
    until(lambda: seen.extend((e.name, e.type.value) for e in watch.get_new_events()) or len(seen) >= 3)
    same(seen, [("sub/c", "create"), ("sub/c", "write"), ("a.txt", "remove")])
    watch.stop()
    same(urllib.request.urlopen(sandbox.download_url("d/sub/c", use_signature_expiration=600)).read(), b"c")
    with raises(urllib.error.HTTPError, "401"):
        urllib.request.urlopen(sandbox.download_url("d/sub/c", use_signature_expiration=-10))


def network(sandbox, secret):
    fetch = "curl -s https://{}/echo || echo refused"
    same(sh(sandbox, fetch.format("any.test")), "false")
    headers = [{"transform": {"headers": {"Authorization": "Bearer " + secret, "X-Env": "prod"}}}]
    sandbox.update_network({"allow_out": ["api.test"], "deny_out": ["0.0.0.0/0"], "rules": {"api.test": headers, "any.test": headers}})
    same(sh(sandbox, fetch.format("api.test")), f"prod Bearer {'*' * len(secret)} true")
    same(sh(sandbox, fetch.format("any.test")), "refused")
    assert secret not in sh(sandbox, "env")
    sandbox.update_network({})
    same(sh(sandbox, fetch.format("api.test")), "false")


def lifecycle(sandbox):
    info = sandbox.get_info()
    same((info.metadata, round((info.end_at - info.started_at).total_seconds(), -2)), ({"a b": "c&d=%"}, 300))
    sandbox.set_timeout(1000)
    same(Sandbox.connect(sandbox.sandbox_id, timeout=10).get_info().end_at, sandbox.get_info().end_at)
    metrics = sandbox.get_metrics()[0]
    assert 0 < metrics.mem_used < metrics.mem_total <= 512 << 20, metrics
    sleeper = sandbox.commands.run("sleep 1000", background=True, timeout=0)
    sleeper.disconnect()
    snapshot = sandbox.create_snapshot(name="snap-shot")
    child, copy = sandbox.fork(timeout=300)[0], Sandbox.create("snap-shot")
    for other in child, copy:
        same(([p.pid for p in other.commands.list()], sh(other, "whoami")), ([sleeper.pid], "user"))
    pages = Sandbox.list(limit=2)
    same([[s.sandbox_id for s in pages.next_items()] for _ in "12"], [[copy.sandbox_id, child.sandbox_id], [sandbox.sandbox_id]])
    same((child.kill(), child.kill(), child.is_running(), copy.kill()), (True, False, False, True))
    same([s.names for s in sandbox.list_snapshots().next_items()], [["snap-shot"]])
    same([Sandbox.delete_snapshot(snapshot.snapshot_id) for _ in "12"], [True, False])
    same((sandbox.pause(), sandbox.pause(), sandbox.is_running()), (True, False, False))
    same(len(Sandbox.list(SandboxQuery(metadata={"a b": "c&d=%"}, state=[SandboxState.PAUSED])).next_items()), 1)
    with raises(e2b.TimeoutException):
        sandbox.commands.run("true")
    sandbox.connect()
    same([p.pid for p in sandbox.commands.list()], [sleeper.pid])
    sandbox.set_timeout(1)
    until(lambda: not sandbox.is_running())
    with raises(e2b.SandboxNotFoundException):
        sandbox.get_info()


def templates():
    with tempfile.TemporaryDirectory() as context:
        Path(context, "src").mkdir()
        Path(context, "src/it's $here.txt").write_text("copied")
        Path(context, "one").write_text("one")
        template = (
            Template(file_context_path=context).from_base_image().set_envs({"SAID": 'a "b" \\c'}).set_workdir("/home/user/my app")
            .copy("src", "lib").copy("one", "/opt/", user="root", mode=0o600).run_cmd("whoami >/opt/who", user="root").run_cmd("whoami >who")
            .set_start_cmd("touch /tmp/up; sleep 1000", "test -e /tmp/up")
        )
        log = []
        Template.build(template, "mine", memory_mb=512, on_build_logs=log.append)
        assert any("whoami" in entry.message for entry in log), log
        with raises(e2b.BuildException, "exited with 3"):
            Template.build(Template().from_template("mine").run_cmd("exit 3"), "broken")
    same((Template.exists("mine"), Template.exists("broken")), (True, False))
    Template.assign_tags("mine", ["v1", "v2"])
    Template.remove_tags("mine", "v2")
    same(sorted(tag.tag for tag in Template.get_tags("mine")), ["default", "v1"])
    with Sandbox.create("mine:v1") as sandbox:
        shown = sh(sandbox, 'echo "$SAID"; pwd; cat /opt/who who lib/*; stat -c " %U %a" /opt/one; stat -c %U lib/*; pgrep -c sleep')
        same(shown, 'a "b" \\c\n/home/user/my app\nroot\nuser\ncopied root 600\nuser\n1')


async def asynchronous():
    lifecycle = {"on_timeout": "pause", "auto_resume": True}
    async with await AsyncSandbox.create(lifecycle=lifecycle, allow_internet_access=False) as sandbox:
        same((await sandbox.commands.run("curl -s https://any.test/ || echo refused")).stdout, "refused\n")
        events = asyncio.Queue()
        watch = await sandbox.files.watch_dir(".", events.put_nowait, include_entry=True)
        await sandbox.files.write("kept", "kept")
        same((await events.get()).entry.size, 4)
        await watch.stop()
        await sandbox.set_timeout(1)
        while (await sandbox.get_info()).state != SandboxState.PAUSED:
            await asyncio.sleep(0.1)
        same(await sandbox.files.read("kept"), "kept")


first = Sandbox.create(envs={"A": "1", "B": "2"}, metadata={"a b": "c&d=%"})
commands(first)
files(first)
network(first, sys.argv[1])
lifecycle(first)
templates()
asyncio.run(asynchronous())
