"""Serves run_code of E2B's code-interpreter SDKs. Each context is a process that runs one language's kernel."""

import codecs
import contextlib
import json
import os
import select
import signal
import socket
import subprocess
import tempfile
import threading
import time
import uuid
from collections.abc import Callable
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

from languages import BY_NAME, PYTHON, Cell, Language

PORT = 49999
# The sandbox's variables, which came after this process had started.
ENV_FILE = Path("/run/airlock-env.json")
MAX_CONTEXTS = 32
MAX_BODY_BYTES = 16 << 20
# An interrupted cell that has not ended by then is killed, with its context's state.
INTERRUPT_SECONDS = 10

Event = dict[str, Any]


class Refusal(Exception):
    """An answer with an HTTP status."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


class Context:
    """A kernel, and the pipes to it."""

    def __init__(self, language: Language, cwd: str) -> None:
        self.id, self.language, self.cwd, self.turn = str(uuid.uuid4()), language, cwd, threading.Lock()
        self.start()

    def start(self) -> None:
        self.channel, theirs = socket.socketpair()
        self.count, self.variables = 0, ""
        as_stdin = self.language.channel_is_stdin
        with theirs:
            self.kernel = subprocess.Popen(
                [*self.language.command, *([] if as_stdin else [str(theirs.fileno())])],
                cwd=self.cwd, pass_fds=[] if as_stdin else [theirs.fileno()], start_new_session=True,
                stdin=theirs.fileno() if as_stdin else subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.PIPE,
            )
        assert self.kernel.stdout and self.kernel.stderr
        self.outputs = {self.kernel.stdout.fileno(): "stdout", self.kernel.stderr.fileno(): "stderr"}
        self.decoders = {fd: codecs.getincrementaldecoder("utf-8")("replace") for fd in self.outputs}
        threading.Thread(target=self.discard_between_cells, args=[self.outputs], daemon=True).start()
        self.channel.sendall(self.language.greeting())
        self.channel.recv(1)  # Its imports are done.

    def discard_between_cells(self, outputs: dict[int, str]) -> None:
        """Or a server that a cell has started would stop once its log had filled a pipe."""
        kernel = self.kernel  # Which keeps those pipes open.
        while watched := list(outputs):
            select.select(watched, [], [])
            with self.turn:
                if kernel is not self.kernel:
                    return
                for fd in select.select(list(outputs), [], [], 0)[0]:
                    self.read_output(fd, lambda _: None)

    def signal(self, number: int) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.kernel.pid, number)

    def stop(self) -> None:
        self.signal(signal.SIGKILL)
        self.kernel.wait()

    def describe(self) -> Event:
        return {"id": self.id, "language": self.language.name, "cwd": self.cwd}

    def read_output(self, fd: int, emit: Callable[[Event], None]) -> None:
        if not (data := os.read(fd, 1 << 16)):
            del self.outputs[fd]
        elif text := self.decoders[fd].decode(data):
            emit({"type": self.outputs[fd], "text": text, "timestamp": time.time_ns()})

    def new_variables(self) -> dict[str, str]:
        """Gives them only when they have changed, so that what a cell has set stays."""
        with contextlib.suppress(OSError, ValueError):
            if (text := ENV_FILE.read_text()) != self.variables:
                variables, self.variables = dict(json.loads(text)), text
                return variables
        return {}

    def execute(self, request: Event, caller: socket.socket, emit: Callable[[Event], None]) -> None:
        """Runs one cell, which is interrupted if its caller leaves."""
        if self.kernel.poll() is not None:
            self.start()
        if select.select([caller], [], [], 0)[0]:
            return None  # It has left while it waited its turn.
        self.count += 1
        emit({"type": "number_of_executions", "execution_count": self.count})
        cell = Cell(request.get("code") or "", self.count, request.get("env_vars") or {}, self.new_variables())
        scratch = Path(tempfile.gettempdir(), f"cell-{uuid.uuid4().hex[:12]}")
        try:
            self.channel.sendall(self.language.encode(cell, scratch))
            self.relay(caller, emit)
        finally:
            scratch.unlink(missing_ok=True)

    def relay(self, caller: socket.socket, emit: Callable[[Event], None]) -> None:
        """Passes on a cell's output and events, until it ends."""
        pending, deadline = bytearray(), None
        while True:
            watched = [*self.outputs, self.channel.fileno(), *([] if deadline else [caller.fileno()])]
            ready = select.select(watched, [], [], 1)[0]
            if caller.fileno() in ready:
                deadline = time.monotonic() + INTERRUPT_SECONDS
            if deadline and (caller.fileno() in ready or not ready):
                self.signal(signal.SIGINT)
            if deadline and time.monotonic() > deadline:
                self.signal(signal.SIGKILL)
            for fd in self.outputs.keys() & ready:
                self.read_output(fd, emit)
            if self.channel.fileno() not in ready and self.kernel.poll() is None:
                continue
            data = b""
            with contextlib.suppress(OSError):
                data = self.channel.recv(1 << 20, socket.MSG_DONTWAIT)
            if not data:
                self.stop()
                message = f"the interpreter ended with status {self.kernel.returncode}, and its variables are gone"
                return emit({"type": "error", "name": "KernelDied", "value": message, "traceback": ""})
            pending += data
            if b"\n" in data:
                *lines, pending = pending.split(b"\n")
                for line in lines:
                    # What was printed before an event fits into the pipes, so one read has it all.
                    for fd in select.select(list(self.outputs), [], [], 0)[0]:
                        self.read_output(fd, emit)
                    if not line:
                        return None
                    emit(json.loads(line))


contexts: dict[str, Context] = {}
# defaults has each language's context for the cells that name none.
defaults: dict[Language, Context] = {}
starting_default = threading.Lock()


def language_of(request: Event) -> Language:
    name = str(request.get("language") or "python")
    if name.lower() not in BY_NAME:
        raise Refusal(400, f"this template runs Python, JavaScript and bash, not {name}; use commands.run")
    return BY_NAME[name.lower()]


def default_for(language: Language) -> Context:
    """Starts it at its first cell, and only once however many come together."""
    if language not in defaults:
        with starting_default:
            if language not in defaults:
                context = Context(language, os.getcwd())
                contexts[context.id] = defaults[language] = context
    return defaults[language]


def find(name: str) -> Context:
    if name not in contexts:
        raise Refusal(404, f"there is no context {name}")
    return contexts[name]


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def route(self) -> None:
        try:
            if (length := int(self.headers.get("Content-Length", 0))) > MAX_BODY_BYTES:
                raise Refusal(413, f"a request is at most {MAX_BODY_BYTES >> 20} MiB")
            body = json.loads(self.rfile.read(length) or "{}")
            if (self.command, self.path) == ("POST", "/execute"):
                name = body.get("context_id")
                return self.execute(find(name) if name else default_for(language_of(body)), body)
            status, answer = 200, json.dumps(self.manage(body))
        except Refusal as refusal:
            status, answer = refusal.status, str(refusal)
        except (ValueError, OSError) as error:
            status, answer = 400, str(error)
        self.begin(status, "Content-Length", str(len(answer.encode())))
        self.wfile.write(answer.encode())

    do_GET = do_POST = do_DELETE = route

    def begin(self, status: int, header: str, value: str) -> None:
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Connection", "close")
        self.send_header(header, value)
        self.end_headers()

    def manage(self, body: Event) -> object:
        match self.command, *self.path.strip("/").split("/"):
            case "GET", "health":
                return "OK"
            case "GET", "contexts":
                return [context.describe() for context in list(contexts.values())]
            case "POST", "contexts":
                if len(contexts) >= MAX_CONTEXTS:
                    raise Refusal(429, f"there are {MAX_CONTEXTS} contexts; remove one")
                context = Context(language_of(body), body.get("cwd") or os.getcwd())
                return contexts.setdefault(context.id, context).describe()
            case "POST", "contexts", name, "restart":
                find(name).stop()  # Its next cell starts it.
                return find(name).describe()
            case "DELETE", "contexts", name:
                find(name).stop()
                return contexts.pop(name).describe()
        raise Refusal(404, f"there is no route {self.command} {self.path}")

    def execute(self, context: Context, body: Event) -> None:
        def write(data: bytes) -> None:
            with contextlib.suppress(OSError):  # The context notices that the caller has left.
                self.wfile.write(b"%x\r\n%s\r\n" % (len(data), data))

        self.begin(200, "Transfer-Encoding", "chunked")
        with context.turn:
            context.execute(body, self.connection, lambda event: write(json.dumps(event).encode() + b"\n"))
        write(b"")

    def log_request(self, code: int | str = "-", size: int | str = "-") -> None:
        """Only errors are worth the process's log."""


# If this process was started with the signal ignored, its kernels would be too, and bash could not trap it.
signal.signal(signal.SIGINT, signal.default_int_handler)
default_for(PYTHON)
ThreadingHTTPServer(("127.0.0.1", PORT), Handler).serve_forever()
