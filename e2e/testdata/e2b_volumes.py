"""Drives the volumes of E2B's Python SDK."""

import asyncio
import contextlib

import e2b
from e2b import AsyncVolume, Sandbox, Volume


@contextlib.contextmanager
def raises(kind, words=""):
    try:
        yield
    except kind as error:
        assert words in str(error), error
    else:
        raise AssertionError(f"no {kind}")


volume = Volume.create("py")
assert [v.name for v in Volume.list()] == ["py"]
assert volume.make_dir("/d", mode=0o750).mode == 0o750
written = volume.write_file("/d/a b", "text", uid=1000, gid=1000, mode=0o640)
assert (written.size, written.uid, written.mode) == (4, 1000, 0o640), written
with raises(e2b.VolumeException, "exists"):
    volume.write_file("/d/a b", "other", force=False)
assert volume.update_metadata("/d", uid=1000).uid == 1000
assert [entry.path for entry in volume.list("/", depth=2)] == ["/d", "/d/a b"]
assert not volume.exists("/missing")

sandbox = Sandbox.create(volume_mounts={"/mnt/data": volume})
assert sandbox.commands.run("cat '/mnt/data/d/a b'; printf new >/mnt/data/new").stdout == "text"
assert sandbox.get_info().volume_mounts == [{"name": "py", "path": "/mnt/data"}]
assert Volume.connect(volume.volume_id).read_file("/new") == "new"
with raises(e2b.SandboxException, "one writer at a time"):
    Sandbox.create(volume_mounts={"/mnt/data": "py"})
with raises(e2b.VolumeException, sandbox.sandbox_id):
    volume.write_file("/beside", "x")
with raises(e2b.VolumeException, "attached"):
    Volume.destroy(volume.volume_id)
sandbox.kill()


async def read_and_remove():
    again = await AsyncVolume.connect(volume.volume_id)
    assert await again.read_file("/new", format="bytes") == b"new"
    await again.remove("/d")
    with raises(e2b.VolumePathNotFoundException):
        await again.read_file("/d/a b")


asyncio.run(read_and_remove())
assert Volume.destroy(volume.volume_id)
assert not Volume.destroy(volume.volume_id)
