"""An Inspect task with two Compose services. Its solver asks no model."""

from pathlib import Path

import inspect_ai
import pytest
from inspect_ai.dataset import Sample
from inspect_ai.log import EvalLog
from inspect_ai.scorer import CORRECT, includes
from inspect_ai.solver import Generate, Solver, TaskState, solver
from inspect_ai.util import sandbox

COMPOSE = """
services:
  default:
    build: .
    command: sleep 3600
    init: true
  store:
    build: .
    command: httpd -f -h /tmp
    init: true
"""


@solver
def fetch_from_store() -> Solver:
    async def solve(state: TaskState, generate: Generate) -> TaskState:
        await sandbox("store").write_file("/tmp/index.html", "stored")
        result = await sandbox().exec(["sh", "-c", "curl -sSf store https://good.test/ >/tmp/got && cat /built >>/tmp/got"])
        assert result.success, result.stderr
        state.output.completion = await sandbox().read_file("/tmp/got")
        return state

    return solve


@pytest.fixture
def log(tmp_path: Path) -> EvalLog:
    project = tmp_path / "project"
    project.mkdir()
    (project / "compose.yaml").write_text(COMPOSE)
    (project / "Dockerfile").write_text("FROM registry.test/alpine\nRUN /bin/busybox --install -s /bin && echo ' and built' >/built\n")
    task = inspect_ai.Task(
        dataset=[Sample(input="fetch", target="storedhello from good.test and built")],
        solver=fetch_from_store(),
        scorer=includes(),
        sandbox=("e2b", str(project / "compose.yaml")),
    )
    return inspect_ai.eval(task, model="none", log_dir=str(tmp_path / "logs"), display="none")[0]


def test_without_the_template(log: EvalLog) -> None:
    assert log.error and "airlock template install docker" in log.error.message


def test_two_services(log: EvalLog) -> None:
    assert log.status == "success", log.error and log.error.traceback
    assert log.samples and log.samples[0].scores
    assert log.samples[0].scores["includes"].value == CORRECT, log.samples[0].output.completion
