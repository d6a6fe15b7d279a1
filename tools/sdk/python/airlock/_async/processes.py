"""Processes in a sandbox, whose output is followed through cuts."""

from __future__ import annotations

import base64
import codecs
import json
from collections.abc import AsyncIterator, Callable
from contextlib import suppress
from functools import partial
from typing import Any, Literal

from .. import _wire, models
from ..errors import AirlockError
from ..results import Output, Result
from . import runtime
from .client import AsyncClient
from .transport import new_key

MAX_OUTPUT_BYTES = 64 << 20
# httpx loses an answer that comes while it still sends, as when the process ends. The server reads this much regardless.
_INPUT_PIECE_BYTES = 128 << 10

OnText = Callable[[str], object]

_STREAMS: tuple[Literal["stdout"], Literal["stderr"]] = ("stdout", "stderr")


class AsyncProcess:
    """A command in a sandbox. It runs on if this object, or this program, goes away."""

    def __init__(self, client: AsyncClient, sandbox_id: str, process: models.Process | None = None) -> None:
        self._api, self._transport = client.api, client.transport
        self.sandbox_id = sandbox_id
        self.id = process["id"] if process else ""
        # How much input it has taken. After a failed write that is not known.
        self._input_bytes: int | None = int(process["input_bytes"]) if process else 0
        # The position is that of the first output that has not been given out.
        self._position: models.Position = {}
        self._decoders = {stream: codecs.getincrementaldecoder("utf-8")("replace") for stream in _STREAMS}
        self._end: models.ProcessEvent | None = None

    def _path(self, rest: str) -> str:
        return _wire.fill("/v1/sandboxes/{sandbox}/processes/{process}", {"sandbox": self.sandbox_id, "process": self.id}) + rest

    async def _follow(self, start: bytes | None, on_started: Callable[[], None] | None) -> AsyncIterator[Output]:
        """Starts the command first, if it has the request for that."""
        key, backoff = new_key(), self._transport.backoff()
        while self._end is None:
            if self.id:
                events = self._transport.events("GET", self._path("/output"), self._position)
            else:
                path = _wire.fill("/v1/sandboxes/{sandbox}/exec/stream", {"sandbox": self.sandbox_id})
                events = self._transport.events("POST", path, {}, start, key)
            try:
                async for event in events:
                    backoff.reset()
                    self._position = event["next"]
                    if "started" in event and not self.id:
                        self.id = event["started"]["id"]
                        if on_started:
                            on_started()
                    for output in self._outputs_of(event):
                        yield output
                raise _wire.broken(None)
            except AirlockError as error:
                if self.id:
                    error.process_id, error.outcome_unknown = self.id, True
                if self._end is None:
                    await runtime.sleep(backoff.after(error))

    def _outputs_of(self, event: Any) -> list[Output]:
        if "gap" in event:
            for decoder in self._decoders.values():
                decoder.reset()
            return [Output("gap", b"", "", int(event["gap"]["missed_bytes"]))]
        if "exit" in event:
            self._end = event
            unfinished = [Output(stream, b"", self._decoders[stream].decode(b"", True)) for stream in _STREAMS]
            return [output for output in unfinished if output.text]
        for stream in _STREAMS:
            if stream in event:
                data = base64.b64decode(event[stream]["data"])
                return [Output(stream, data, self._decoders[stream].decode(data))]
        return []

    def output(self) -> AsyncIterator[Output]:
        """Follows its output to its end, from where this object last left off."""
        return self._follow(None, None)

    async def wait(
        self, *, on_stdout: OnText | None = None, on_stderr: OnText | None = None, max_output_bytes: int = MAX_OUTPUT_BYTES
    ) -> Result:
        """Waits for its end. The result has the output that output() has not given out."""
        return await self._collect(self.output(), on_stdout, on_stderr, max_output_bytes)

    async def _collect(self, outputs: AsyncIterator[Output], on_stdout: OnText | None, on_stderr: OnText | None, most: int) -> Result:
        kept = {"stdout": bytearray(), "stderr": bytearray()}
        truncated, missed = False, 0
        async for output in outputs:
            if output.stream == "gap":
                truncated, missed = True, missed + output.missed_bytes
                continue
            room = most - len(kept[output.stream])
            kept[output.stream] += output.data[:room]
            truncated |= len(output.data) > room
            callback = on_stdout if output.stream == "stdout" else on_stderr
            if callback and output.text:
                await runtime.call_back(callback, output.text)
        assert self._end
        end = self._end["exit"]
        stdout, stderr = bytes(kept["stdout"]), bytes(kept["stderr"])
        return Result(end["exit_code"], stdout, stderr, truncated, missed, end["timed_out"], end["oom_killed"], self._end["refused"])

    async def write(self, data: bytes | str, *, close: bool = False) -> None:
        """Sends input, or keys to its terminal. If nothing else writes to it, each byte arrives once, even through a cut."""
        whole = data.encode() if isinstance(data, str) else data
        before, self._input_bytes = self._input_bytes, None
        if before is None:
            before = int((await self.info())["input_bytes"])
        taken = 0
        while True:
            piece = whole[taken : taken + _INPUT_PIECE_BYTES]
            last = taken + len(piece) == len(whole)
            backoff = self._transport.backoff()
            try:
                answer = await self._transport.send("POST", self._path("/stdin"), {"close": close and last}, partial(bytes, piece), backoff)
            except AirlockError as error:
                # The server answers so when an earlier try has brought only a part.
                if error.reason != "WRONG_STATE" or backoff.tries == 1:
                    raise
                arrived = int((await self.info())["input_bytes"]) - before - taken
                if not 0 <= arrived <= len(piece):
                    raise
                taken += arrived
                continue
            taken += int(answer["written_bytes"])
            if last or int(answer["written_bytes"]) < len(piece):
                self._input_bytes = before + taken
                return

    async def close_stdin(self) -> None:
        await self.write(b"", close=True)

    async def kill(self, signal: str = "KILL") -> None:
        """Sends a signal to it, and to all that it started."""
        await self._api.signal_process(sandbox_id=self.sandbox_id, process_id=self.id, signal=signal)

    async def resize(self, columns: int, rows: int) -> None:
        await self._api.resize_terminal(sandbox_id=self.sandbox_id, process_id=self.id, size={"columns": columns, "rows": rows})

    async def info(self) -> models.Process:
        return await self._api.get_process(sandbox_id=self.sandbox_id, process_id=self.id)


async def run_to_end(
    process: AsyncProcess,
    request: models.StartProcessRequest,
    stdin: bytes | str | None,
    on_stdout: OnText | None,
    on_stderr: OnText | None,
    max_output_bytes: int,
) -> Result:
    """Starts a process in the call that reads its output, so that a slow reader slows it and misses nothing."""
    feeding: list[runtime.Background] = []
    reading = True

    async def killed() -> bool:
        with suppress(AirlockError):
            await process.kill()
            return True
        return False

    async def feed() -> None:
        try:
            await process.write(stdin or b"", close=True)
        except AirlockError:
            # It would wait for the rest for ever.
            while reading and not await killed():
                await runtime.sleep(1)
            raise

    def on_started() -> None:
        if stdin:
            feeding.append(runtime.Background(feed))

    start = json.dumps({**request, "open_stdin": bool(stdin)}).encode()
    try:
        result = await process._collect(process._follow(start, on_started), on_stdout, on_stderr, max_output_bytes)
        reading = False
        for work in feeding:
            await work.finish()
        return result
    except BaseException as error:
        # Its caller is cancelled or interrupted, or a callback has failed, and nobody has its id.
        if process.id and reading and not getattr(error, "process_id", ""):
            await killed()
        raise
    finally:
        reading = False
        for work in feeding:
            work.abandon()
