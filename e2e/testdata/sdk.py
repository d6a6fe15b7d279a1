"""The scenarios of sdks_test.go. Its arguments are a scenario, a sandbox and an empty folder.

The test also runs it without asyncio, through the script that makes the SDK's own synchronous half.
"""

import asyncio
import hashlib
import inspect
import json
import random
import subprocess
import sys
from pathlib import Path

from airlock import AirlockError, AsyncClient, AsyncSandbox, AsyncVolume

folder = Path(sys.argv[3])
noise = random.Random(1).randbytes(1_000_000)


async def failure(call, *arguments, **options):
    try:
        await call(*arguments, **options)
    except AirlockError as error:
        return error
    raise AssertionError(f"{call} did not fail")


async def until(process, ending):
    text = ""
    async for output in process.output():
        text += output.text
        if ending in text:
            return text
    raise AssertionError(f"it ended after {text!r}")


async def commands(box):
    async def checked():
        (await box.run("echo why >&2; exit 2")).check()

    failed = await box.run("echo out; echo err >&2; exit 3")
    late = await box.run("sleep 99", timeout=0.1)
    long = await box.run("printf aaaaaaaaaa", max_output_bytes=5)
    return [
        failed.exit_code,
        failed.stdout,
        failed.stderr,
        (await box.run(["echo", "a b; $x"])).stdout,
        (await box.run("echo $A $PWD", env={"A": "1"}, cwd="/tmp")).stdout,
        (await box.run("tr a-z A-Z", stdin="fed")).stdout,
        (await box.run("true", stdin=noise * 50)).exit_code,
        [late.exit_code, late.timed_out],
        [long.stdout, long.truncated],
        str(await failure(checked)),
    ]


async def streaming(box):
    pieces = []

    # The command gets on only if its first output is heard while it runs. That ends inside a character.
    async def heard(text):
        pieces.append(text)
        await box.files.write("/tmp/heard", "")

    script = r"printf 'first\n\342'; until [ -e /tmp/heard ]; do sleep .05; done; printf '\202\254\342\200\250\342'"
    result = await box.run(script + r"; printf '\377\0\n' >&2", on_stdout=heard)
    return ["".join(pieces), list(result.stderr_bytes)]


async def processes(box):
    cat = await box.start("cat", open_stdin=True)
    await cat.write("one\n")
    first = await until(cat, "\n")
    await cat.write("two\n", close=True)
    sleeper = await box.process((await box.start(["sleep", "99"])).id)
    await sleeper.kill("TERM")
    rest = await cat.wait()
    return [first, rest.stdout, (await sleeper.wait()).exit_code, rest.exit_code]


async def terminal(box):
    shell = await box.terminal("stty -echo; stty size; read _; stty size; exit 7")
    before = await until(shell, "\n")
    await shell.resize(132, 50)
    await shell.write("\n")
    result = await shell.wait()
    return [before.strip(), result.stdout.strip(), result.exit_code]


async def files(box):
    name = "/tmp/d/a &?#%+.txt"
    info = await box.files.write(name, "\ufeffé\r\n", mode=0o600)
    await box.files.write("/tmp/d/c", bytes([0, 255]))
    await box.files.move("/tmp/d/c", "/tmp/d/b")
    await box.files.write_archive("/tmp/e", b"".join([piece async for piece in box.files.read_archive("/tmp/d")]))
    saw = [
        await box.files.read_text(name),
        list(await box.files.read("/tmp/d/b")),
        [info.size, info.mode, info.type],
        [entry.name async for entry in box.files.list("/tmp/d")],
    ]
    part = b"".join([piece async for piece in box.files.stream(name, offset=3, length=2)])
    there = await box.files.exists(name)
    await box.files.remove("/tmp/d", recursive=True)
    saw += [[there, await box.files.exists(name)], part.decode(), (await box.run("find /tmp/e -name '*.txt' -exec cat {} +")).stdout]
    events = []
    async for event in box.files.watch("/tmp/e"):
        events.append(event["type"])
        if len(events) == 2:
            break
        await box.files.mkdir("/tmp/e/many")
    (await box.run("cd /tmp/e/many; touch $(seq 1500)")).check()
    return [*saw, events, len({entry.name async for entry in box.files.list("/tmp/e/many")})]


async def ports(box):
    await box.files.write("/srv/index.html", "served")
    server = await box.start("python3 -u -m http.server -b 127.0.0.1 8000", cwd="/srv")
    await until(server, "Serving")
    page = subprocess.check_output(["curl", "-sSL", "-b", "", await box.preview_url(8000)], text=True)
    await server.kill()
    return [page]


async def rules(box):
    result = await box.run("curl -s http://sdk.test/")
    # Suggestions come from the log, which is written a moment later.
    async for entry in box.egress.log(follow=True):
        if entry["host"] == "sdk.test":
            break
    suggested = await box.egress.suggest()
    await box.egress.allow("sdk.test")
    policy = await box.egress.deny("bad.test")
    return [
        [refusal["host"] for refusal in result.refused],
        len(suggested),
        policy["allow"],
        policy["deny"],
        (await box.egress.remove("sdk.test"))["allow"],
        [entry["verdict"] async for entry in box.egress.log()][-1],
    ]


async def errors(box):
    stranger, lost = AsyncClient(api_key="wrong"), AsyncClient("http://127.0.0.1:1", retry_for=0.1)
    cases = [
        (await failure(AsyncSandbox.create, "nothing"), "choose from: base"),
        (await failure(box.files.read, "/nothing"), "/nothing"),
        (await failure(box.egress.allow, "a b c d"), "a b c d"),
        (await failure(AsyncSandbox.get, ".."), "want an id"),
        (await failure(AsyncSandbox.get, box.id, client=stranger), "key"),
        (await failure(AsyncSandbox.create, client=lost), "AIRLOCK_URL"),
        (await failure(box.files.read, "/bin/bash", max_bytes=10), "max_bytes"),
        (await failure(box.files.write, "/tmp", noise * 50), "/tmp"),
    ]
    return [[type(error).__name__, error.reason, error.outcome_unknown, advice in str(error)] for error, advice in cases]


async def interruptions(box):
    async def give_up(_):
        raise AirlockError("enough")

    async def suspend(_):
        await box.suspend()

    await failure(box.run, "echo abandoned; sleep 99", on_stdout=give_up)
    listed = (await box.client.api.list_processes(sandbox_id=box.id))["processes"]
    abandoned = await box.process(next(each["id"] for each in listed if "abandoned" in str(each)))
    killed = await abandoned.wait()
    error = await failure(box.run, "echo; until [ -e /tmp/awake ]; do sleep .05; done; exit 5", timeout=60, on_stdout=suspend)
    await box.files.write("/tmp/awake", "")
    return [killed.exit_code, error.reason, error.outcome_unknown, (await (await box.process(error.process_id)).wait()).exit_code]


async def branches(_):
    labels = {"tree": "a b"}

    async def count():
        return len([box async for box in AsyncSandbox.list(labels)])

    async with await AsyncSandbox.create(labels=labels) as box:
        saw = [await count()]
        await box.files.write("/dev/shm/word", "before")
        saved = await box.snapshot()
        children = await box.fork(2)
        await box.files.write("/dev/shm/word", "after")
        saw += [await count(), [await child.files.read_text("/dev/shm/word") for child in children]]
        for child in children:
            await child.delete()
        await box.suspend()
        await box.resume()
        saw.append(await box.files.read_text("/dev/shm/word"))
        await box.rollback(saved)
        saw.append(await box.files.read_text("/dev/shm/word"))
    return [*saw, await count()]


async def volumes(_):
    volume = await AsyncVolume.create("kept", size_mib=64)
    saw = [[each.name async for each in AsyncVolume.list()]]
    async with await AsyncSandbox.create(volumes=["kept:/data"]) as box:
        await box.run("echo 42 >/data/answer")
        saw.append((await failure(volume.delete)).reason)
    saw.append(await (await AsyncVolume.get("kept")).files.read_text("/answer"))
    await volume.delete()
    return [*saw, [each.name async for each in AsyncVolume.list()]]


async def output(box):
    lines = "".join(f"{n}\n" for n in range(1, 50_001))
    result = await box.run("echo once >>/tmp/runs; seq 50000; seq 50000 >&2")
    background = await (await box.start("seq 50000")).wait()
    return [result.stdout == result.stderr == lines, result.truncated, await box.files.read_text("/tmp/runs"), background.stdout == lines]


async def input(box):
    result = await box.run("md5sum", stdin=noise)
    return [result.stdout.split()[0] == hashlib.md5(noise).hexdigest()]


async def transfers(box):
    (folder / "copy").write_bytes(noise)
    await box.files.upload(folder / "copy", "/tmp/uploaded")
    await box.files.write("/tmp/written", noise)
    (folder / "copy").write_text("old")
    await box.files.download("/tmp/uploaded", folder / "copy")
    await failure(box.files.download, "/nothing", folder / "copy")
    return [(folder / "copy").read_bytes() == noise, await box.files.read("/tmp/written") == noise, [path.name for path in folder.iterdir()]]


async def main():
    print(json.dumps(await globals()[sys.argv[1]](await AsyncSandbox.get(sys.argv[2]))))


if inspect.iscoroutine(outcome := main()):
    asyncio.run(outcome)
