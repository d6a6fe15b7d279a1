"""How the kernel of each language is started, and is given a cell.

A kernel answers on its channel with a line of JSON for each event. An empty line says that it is ready for a cell.
"""

import json
import re
import shlex
import sys
from dataclasses import asdict, dataclass
from pathlib import Path

HERE = Path(__file__).parent


@dataclass
class Cell:
    code: str
    count: int
    # env holds for this cell, and variables from this cell on.
    env: dict[str, str]
    variables: dict[str, str]


@dataclass(frozen=True)
class Language:
    """One whose kernel takes its channel's number as an argument, and each cell as a line of JSON."""

    name: str
    command: tuple[str, ...]
    channel_is_stdin = False

    def greeting(self) -> bytes:
        return b""

    def encode(self, cell: Cell, scratch: Path) -> bytes:
        """May create the file scratch, which is removed after the cell."""
        return json.dumps(asdict(cell)).encode() + b"\n"


class Bash(Language):
    """The channel is the shell's script, so there is no loop of ours that a cell could break out of."""

    channel_is_stdin = True

    def greeting(self) -> bytes:
        return (HERE / "kernel.bash").read_bytes()

    def encode(self, cell: Cell, scratch: Path) -> bytes:
        scratch.touch(mode=0o600, exist_ok=False)
        scratch.write_text(cell.code, errors="replace")
        lines = [f"export {word}" for word in assignments(cell.variables)]
        lines.append(" ".join([*assignments(cell.env), "source", shlex.quote(str(scratch)), "</dev/null"]))
        # On a line of its own, since some errors make bash drop the rest of a line.
        lines.append("__end_cell $?\n")
        return "\n".join(lines).encode(errors="replace")


def assignments(env: dict[str, str]) -> list[str]:
    """Leaves out the names that a shell cannot have."""
    return [f"{name}={shlex.quote(str(value))}" for name, value in env.items() if re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII)]


PYTHON = Language("python", (sys.executable, "-u", str(HERE / "kernel.py")))
JAVASCRIPT = Language("javascript", ("node", str(HERE / "kernel.cjs")))
BASH = Bash("bash", ("bash", "-s"))
BY_NAME = {"python": PYTHON, "python3": PYTHON, "javascript": JAVASCRIPT, "js": JAVASCRIPT, "bash": BASH}
