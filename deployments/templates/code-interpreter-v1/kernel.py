"""Runs cells of Python in one namespace, as a notebook does, and reports to server.py."""

import ast
import base64
import builtins
import contextlib
import importlib
import inspect
import io
import json
import linecache
import os
import random
import re
import signal
import socket
import subprocess
import sys
import traceback
import types
from typing import Any

from airlock_charts import chart_of
from airlock_tables import table_of

FORMATS = ("html", "markdown", "svg", "png", "jpeg", "pdf", "latex", "json", "javascript")

channel = socket.socket(fileno=int(sys.argv.pop()))
channel.set_inheritable(False)
cells = types.ModuleType("__main__")
running = False


def emit(**event: object) -> None:
    # An interrupt must not cut a line in two.
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
    channel.sendall(json.dumps(event, default=str).encode() + b"\n")
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGINT])


def display(value: Any, main: bool = False) -> None:
    """Reports a value in each form that it offers."""
    forms: dict[str, Any] = {"text": value if isinstance(value, str) else repr(value)}
    for name in () if isinstance(value, type) else FORMATS:
        with contextlib.suppress(Exception):  # Most values lack most forms.
            form = getattr(value, f"_repr_{name}_")()
            forms[name] = base64.b64encode(form).decode() if isinstance(form, bytes) else form
    if hasattr(value, "savefig") and not isinstance(value, type):
        value.savefig(image := io.BytesIO(), format="png", bbox_inches="tight")
        forms["png"] = base64.b64encode(image.getvalue()).decode()
        with contextlib.suppress(Exception):  # A figure that cannot be read still has its picture.
            forms["chart"] = chart_of(getattr(value, "figure", value))
        if pyplot := sys.modules.get("matplotlib.pyplot"):
            pyplot.close(getattr(value, "figure", value))
    with contextlib.suppress(Exception):  # Likewise a table, which has its text.
        forms["data"] = table_of(value)
    emit(type="result", is_main_result=main, **forms)


def show_figures(*_: object, **__: object) -> None:
    if pyplot := sys.modules.get("matplotlib.pyplot"):
        for number in pyplot.get_fignums():
            display(pyplot.figure(number))


def shell(command: str) -> None:
    subprocess.run(["bash", "-c", command], check=False)
    importlib.invalidate_caches()  # It may have installed a package.


def parse(code: str, name: str) -> ast.Module:
    """Takes the lines "!command", "%pip ..." and "%matplotlib ..." only where the code is not Python as it is."""
    try:
        return ast.parse(code, name)
    except SyntaxError:
        code = re.sub(r"(?m)^([ \t]*)%matplotlib\b.*", r"\1pass", code)
        code = re.sub(r"(?m)^([ \t]*)(?:!|%(?=pip\b))(.*)", lambda m: f"{m[1]}__shell__({m[2]!r})", code)
    return ast.parse(code, name)


def evaluate(tree: ast.Module | ast.Expression, name: str) -> object:
    mode = "eval" if isinstance(tree, ast.Expression) else "exec"
    code = compile(tree, name, mode, flags=ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
    value = eval(code, vars(cells))
    if code.co_flags & inspect.CO_COROUTINE:
        import asyncio

        if not hasattr(cells, "__loop__"):
            vars(cells)["__loop__"] = asyncio.new_event_loop()
        return cells.__loop__.run_until_complete(value)
    return value


def run(code: str, name: str) -> None:
    linecache.cache[name] = (len(code), None, code.splitlines(True), name)
    tree = parse(code, name)
    last = tree.body[-1] if tree.body else None
    shown = isinstance(last, ast.Expr) and not code.rstrip().endswith(";")
    evaluate(ast.Module(tree.body[: -1 if shown else None], []), name)
    if shown and isinstance(last, ast.Expr) and (value := evaluate(ast.Expression(last.value), name)) is not None:
        display(value, main=True)
    show_figures()


def interrupt(*_: object) -> None:
    if running:
        raise KeyboardInterrupt


def reseed() -> None:
    """Or all copies of the warm process would draw the same numbers."""
    random.seed()
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.seed()


def execute(request: dict[str, Any]) -> None:
    global running
    with contextlib.suppress(OSError, ValueError):
        os.environ.update(request["variables"])
    before = {name: os.environ.get(name) for name in request["env"]}
    try:
        os.environ.update(request["env"])
        running = True
        run(request["code"], f"<cell {request['count']}>")
        running = False
    except BaseException as error:
        running = False
        with contextlib.suppress(Exception):
            show_figures()
        report = traceback.TracebackException.from_exception(error)
        report.stack[:] = [frame for frame in report.stack if frame.filename not in (__file__, ast.__file__)]
        emit(type="error", name=type(error).__name__, value=str(error), traceback="".join(report.format()))
    for name, value in before.items():
        os.environ.pop(name, None)
        if value is not None:
            os.environ[name] = value


def main() -> None:
    os.environ["MPLBACKEND"] = "agg"
    with contextlib.suppress(ImportError):
        importlib.import_module("pandas")
    with contextlib.suppress(ImportError):
        vars(importlib.import_module("matplotlib.pyplot"))["show"] = show_figures
    vars(builtins).update(display=display, __shell__=shell)
    # This module must outlive its name.
    sys.modules["airlock_kernel"], sys.modules["__main__"], sys.path[0] = sys.modules["__main__"], cells, ""
    signal.signal(signal.SIGINT, interrupt)
    channel.sendall(b"\n")
    for count, line in enumerate(channel.makefile("rb"), 1):
        if count == 1:
            reseed()
        execute(json.loads(line))
        channel.sendall(b"\n")


main()
