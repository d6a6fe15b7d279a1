"""What commands and file calls give."""

from __future__ import annotations

from dataclasses import dataclass, field
from datetime import datetime, timezone
from functools import cached_property
from typing import Literal

from . import models
from .errors import AirlockError


@dataclass(frozen=True)
class Output:
    """A piece of a process's output, or with the stream "gap", the place of some that is no longer kept."""

    stream: Literal["stdout", "stderr", "gap"]
    data: bytes
    text: str
    """The same as text. A character that is split between two pieces is in the second."""
    missed_bytes: int = 0


@dataclass(frozen=True)
class Result:
    """How a command ended, and what it printed."""

    exit_code: int
    """As in a shell: 128+n after signal n, 124 after a timeout, and 127 if the program was not found."""
    stdout_bytes: bytes = field(repr=False)
    stderr_bytes: bytes = field(repr=False)
    truncated: bool
    """Whether some output is left out."""
    missed_bytes: int
    """How much of it the sandbox no longer kept when it was asked. Callbacks have missed that too."""
    timed_out: bool
    oom_killed: bool
    refused: list[models.Refusal]
    """The hosts that the sandbox was refused meanwhile, and the rules that would allow them."""

    @cached_property
    def stdout(self) -> str:
        return self.stdout_bytes.decode(errors="replace")

    @cached_property
    def stderr(self) -> str:
        return self.stderr_bytes.decode(errors="replace")

    def check(self) -> Result:
        """Raises CommandError unless the command succeeded."""
        if self.exit_code != 0:
            raise CommandError(self)
        return self


class CommandError(AirlockError):
    """A command has ended with a status other than zero."""

    def __init__(self, result: Result) -> None:
        lines = [f"the command ended with status {result.exit_code}", result.stderr[-1000:].strip()]
        lines += [f"it was refused {refusal['host']}: {refusal['reason']}" for refusal in result.refused]
        super().__init__("\n".join(filter(None, lines)))
        self.result = result

    def __reduce__(self) -> tuple[type[CommandError], tuple[Result]]:
        return CommandError, (self.result,)


@dataclass(frozen=True)
class FileInfo:
    """An entry of a folder."""

    name: str
    path: str
    type: models.FileInfoType
    size: int
    mode: int
    modified: datetime
    link_target: str

    @classmethod
    def from_model(cls, info: models.FileInfo) -> FileInfo:
        # Python 3.10 reads neither the Z nor nanoseconds.
        whole, _, fraction = (info["modify_time"] or "1970-01-01T00:00:00Z").rstrip("Z").partition(".")
        modified = datetime.fromisoformat(f"{whole}.{fraction:0<6.6}").replace(tzinfo=timezone.utc)
        size, mode = int(info["size_bytes"]), int(info["mode"], 8)
        return cls(info["name"], info["path"], info["type"], size, mode, modified, info["link_target"])
