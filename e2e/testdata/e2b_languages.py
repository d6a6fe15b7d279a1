"""Drives what E2B's code interpreter does beside plain Python. The arguments name the parts to run."""

import json
import sys
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from e2b import TimeoutException
from e2b_code_interpreter import Sandbox


def same(got: object, want: object) -> None:
    assert got == want, f"{got!r} is not {want!r}"


class Cells:
    """Runs cells in one language's default context."""

    def __init__(self, sandbox: Any, language: str) -> None:
        self.sandbox, self.language = sandbox, language

    def run(self, code: str, **options: Any) -> Any:
        return self.sandbox.run_code(code, language=self.language, **options)

    def good(self, code: str, **options: Any) -> Any:
        done = self.run(code, **options)
        assert not done.error, (code, done.error, done.logs)
        return done

    def printed(self, code: str, **options: Any) -> str:
        return "".join(self.good(code, **options).logs.stdout)

    def interrupt(self, code: str) -> None:
        try:
            self.run(code, timeout=1)
        except TimeoutException:
            return
        raise AssertionError(f"{code} has ended")


def bash(sandbox: Any) -> None:
    cells = Cells(sandbox, "bash")
    with ThreadPoolExecutor() as pool:
        same(len(set(pool.map(cells.printed, ["echo $$"] * 3))), 1)
    cells.good("x=6; declare -a list=(a b); twice() { echo $(($1 * 2)); }; cd /tmp")
    done = cells.run('twice $x; echo "${list[1]} $PWD"; cat; echo err >&2; (exit 3)')
    same(("".join(done.logs.stdout), done.logs.stderr, done.error.value, done.execution_count), ("12\nb /tmp\n", ["err\n"], "3", 5))
    same([cells.printed('printenv A B || true', envs=envs) for envs in ({"B": "it's\n$x"}, None)], ["1\nit's\n$x\n", "1\n"])
    same([cells.run(code).error.name for code in ("echo 'open", "echo $((1 / 0))")], ["ExitStatus"] * 2)
    cells.interrupt("while true; do sleep 100; done")
    same(cells.printed("echo $x"), "6\n")
    same((cells.run("exit 4").error.name, cells.printed("echo $x$A")), ("KernelDied", "1\n"))
    context = sandbox.create_code_context(cwd="/etc", language="bash")
    same((context.language, sandbox.run_code("pwd", context=context).logs.stdout), ("bash", ["/etc\n"]))


def javascript(sandbox: Any) -> None:
    cells = Cells(sandbox, "javascript")
    same(cells.good("let x = 5; const twice = (n) => n * 2").results, [])
    done = cells.good("let x = await Promise.resolve(21); console.log('out'); console.error('err'); twice(x)")
    same((done.text, done.logs.stdout, done.logs.stderr, done.execution_count), ("42", ["out\n"], ["err\n"], 2))
    same([result.json for result in cells.good("display([1]); ({ a: null })").results], [[1], {"a": None}])
    same([cells.good(code).text for code in ("10n ** 20n", "null", "(async () => 'later')()")], [f"{10**20}n", "null", "later"])
    imports = 'import os, { EOL as end } from "node:os";\nimport * as path from "path"\nimport "fs"\n'
    done = cells.good(imports + "path.join(os.platform(), require('os').type()) + end")
    same((done.text, done.logs.stderr), ("linux/Linux\n", []))
    same(cells.good("(await import('node:os')).type() + ' import(x)'").text, "Linux import(x)")
    error = cells.run("function f() { throw new RangeError('far') }\nf()").error
    same((error.name, error.value, "at f (cell-" in error.traceback, "kernel" in error.traceback), ("RangeError", "far", True, False))
    same([cells.run(code).error.name for code in ("(", "await Promise.reject('no')")], ["SyntaxError", "Error"])
    same([cells.good("process.env.A + (process.env.B ?? '')", envs=envs).text for envs in ({"B": "2"}, None)], ["12", "1"])
    cells.good("await new Promise((done) => setTimeout(() => { done(); throw new Error('stray'); }))")
    cells.interrupt("while (true) {}")
    cells.interrupt("await new Promise(() => {})")
    same(cells.good("x").text, "21")


def tables(sandbox: Any) -> None:
    cells = Cells(sandbox, "python")
    code = "import pandas as pd\npd.DataFrame({'n': [1, 2], 7: [0.5, None], 'at': pd.to_datetime(['2024-01-02', None])})"
    same(cells.good(code).results[0].data, {"n": [1, 2], "7": [0.5, None], "at": ["2024-01-02T00:00:00", None]})
    large = cells.good("pd.DataFrame({'n': range(100_001)})").results[0]
    same((large.data, "<table" in large.html), (None, True))


def charts(sandbox: Any) -> None:
    def draw(code: str) -> Any:
        (result,) = Cells(sandbox, "python").good(f"import datetime, pandas as pd, matplotlib.pyplot as plt\n{code}\nplt.show()").results
        json.dumps(result.chart.to_dict(), allow_nan=False)
        return result.chart

    line = draw("plt.plot([1, 2, 3], [4, float('nan'), 6], label='a'); plt.plot([7]); plt.axhline(5)\n"
                "plt.title('T'); plt.xlabel('Time (s)'); plt.yscale('log')")
    same((line.type, line.title, line.x_label, line.x_unit, line.y_unit, line.y_scale), ("line", "T", "Time (s)", "s", None, "log"))
    same([(e.label, e.points) for e in line.elements], [("a", [(1, 4), (3, 6)]), ("Line 1", [(0, 7)])])
    same(len(line.x_ticks), len(line.x_tick_labels))
    dots = draw("plt.colorbar(plt.scatter([datetime.date(2024, 1, 2)], ['low'], c=[1]))")
    same((dots.type, dots.x_scale, dots.y_scale), ("scatter", "datetime", "categorical"))
    same(dots.elements[0].points, [("2024-01-02T00:00:00+00:00", "low")])
    series = draw("pd.Series([1, 2, 3], pd.date_range('2024-01-01', periods=3, freq='MS')).plot()")
    same((series.x_scale, series.elements[0].points[1]), ("datetime", ("2024-02-01T00:00:00", 2)))
    for kind in "bar", "barh":
        bars = draw(f"pd.DataFrame({{'p': [1, 2], 'q': [3, -4]}}, pd.Index(['a', 'b'], name='Key')).plot.{kind}()")
        same((bars.type, bars.x_label), ("bar", "Key"))
        same([(e.group, e.label, e.value) for e in bars.elements], [("p", "a", 1), ("p", "b", 2), ("q", "a", 3), ("q", "b", -4)])
    for options in "", "orientation='horizontal', patch_artist=True, notch=True, showmeans=True":
        boxes = draw(f"plt.boxplot([[1, 2, 3, 4, 50], [5, 5, 5]], tick_labels=['a', 'b'], {options})").elements
        same([(e.label, e.min, e.first_quartile, e.median, e.third_quartile, e.max, e.outliers) for e in boxes],
             [("a", 1, 2, 3, 4, 4, [50]), ("b", 5, 5, 5, 5, 5, [])])
    several = draw("figure, (a, b, c) = plt.subplots(3); figure.suptitle('All')\n"
                   "a.pie([1, 3], labels=['x', 'y']); b.hist([0, 1, 4], bins=2); c.imshow([[1]])")
    same((several.title, [chart.type for chart in several.elements]), ("All", ["pie", "bar", "unknown"]))
    same([(e.label, round(e.angle), e.radius) for e in several.elements[0].elements], [("x", 90, 1), ("y", 270, 1)])
    same([(e.label, e.value) for e in several.elements[1].elements], [("1", 2), ("3", 1)])


if __name__ == "__main__":
    with Sandbox.create(envs={"A": "1"}, timeout=3600, request_timeout=600) as made:
        for part in sys.argv[1:]:
            {"bash": bash, "javascript": javascript, "tables": tables, "charts": charts}[part](made)
