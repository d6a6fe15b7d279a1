"""Drives E2B's code interpreter for Python. With the argument "charts", the template has its packages."""

import asyncio
import base64
import sys

from e2b import SandboxException, TimeoutException
from e2b_code_interpreter import AsyncSandbox, Sandbox


def same(got, want):
    assert got == want, f"{got!r} is not {want!r}"


async def through_async(sandbox_id):
    return (await (await AsyncSandbox.connect(sandbox_id)).run_code("x")).text


# Under emulation, a new context may take minutes to import pandas.
with Sandbox.create(envs={"A": "1"}, timeout=3600, request_timeout=600) as sandbox:
    same(sandbox.run_code("x = 6").results, [])
    done = sandbox.run_code("import os, sys\nprint('out')\nprint('err', file=sys.stderr)\n!echo shell\nx *= 7\nx")
    same((done.text, "".join(done.logs.stdout), "".join(done.logs.stderr), done.execution_count), ("42", "out\nshell\n", "err\n", 2))
    error = sandbox.run_code("def f():\n    return 1 / 0\nf()").error
    same((error.name, error.value, "return 1 / 0" in error.traceback, "kernel.py" in error.traceback), ("ZeroDivisionError", "division by zero", True, False))  # noqa: E501
    same(sandbox.run_code("(").error.name, "SyntaxError")
    same([sandbox.run_code("os.environ['A'] + os.getenv('B', '')", envs=envs).text for envs in ({"B": "2"}, None)], ["12", "1"])
    same(sandbox.run_code("import asyncio\nawait asyncio.sleep(0, 5)").text, "5")
    picture = sandbox.run_code("class P:\n    def _repr_png_(self): return b'PNG'\ndisplay(P());").results[0]
    same((base64.b64decode(picture.png), picture.is_main_result), (b"PNG", False))
    for kind, call in [(TimeoutException, {"code": "while True: pass", "timeout": 2}), (SandboxException, {"code": "1", "language": "r"})]:
        try:
            sandbox.run_code(**call)
            raise AssertionError(f"no {kind}")
        except kind:
            pass
    same(asyncio.run(through_async(sandbox.sandbox_id)), "42")

    sandbox.run_code("import subprocess\nchild = subprocess.Popen('sleep 1; seq 100000; touch /tmp/done', shell=True)")
    sandbox.commands.run("until [ -e /tmp/done ]; do sleep 0.2; done")
    context = sandbox.create_code_context(cwd="/tmp")
    same(sandbox.run_code("import os\n'x' in dir(), os.getcwd()", context=context).text, "(False, '/tmp')")
    same(sandbox.run_code("os._exit(3)", context=context).error.name, "KernelDied")
    sandbox.restart_code_context(context)
    same(sandbox.run_code("1", context=context).text, "1")
    sandbox.remove_code_context(context)
    same(len(sandbox.list_code_contexts()), 1)
    with sandbox.fork(timeout=300)[0] as child:
        same(child.run_code("x").text, "42")

    if "charts" in sys.argv:
        charts = sandbox.run_code("import matplotlib.pyplot as plt\nplt.plot([1, 3, 2])\nplt.show()\nplt.bar([1], [2]);").results
        same([base64.b64decode(chart.png)[:4] for chart in charts], [b"\x89PNG"] * 2)
        assert "<table" in sandbox.run_code("import pandas\npandas.DataFrame({'a': [1]})").results[0].html
