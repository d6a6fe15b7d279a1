"""Inspect's self-check for a sandbox, on the E2B provider of inspect-sandboxes."""

from collections.abc import AsyncIterator

import pytest
import pytest_asyncio
from e2b import AuthenticationException
from inspect_ai.util import SandboxEnvironment
from inspect_ai.util._sandbox.self_check import *  # noqa: F403
from inspect_sandboxes.e2b._e2b import E2BSandboxEnvironment

pytestmark = pytest.mark.asyncio(loop_scope="module")

# The provider's own failures, with what each raises and why. One that passes, or fails otherwise, is an error.
AS_ROOT = (AssertionError, "the provider reads and writes as root, whom no mode stops")
NO_USER = (TypeError, "the provider's read_file and write_file take no user")
EXPECTED: dict[str, tuple[type[Exception], str]] = {
    "test_read_file_not_allowed": AS_ROOT,
    "test_write_text_file_without_permissions": AS_ROOT,
    "test_write_binary_file_without_permissions": AS_ROOT,
    "test_read_file_as_user": NO_USER,
    "test_write_file_as_user": NO_USER,
    "test_exec_permission_error": (AssertionError, "the provider returns the shell's status 126, and raises nothing"),
    "test_exec_timeout_not_raised_on_fast_signal_death": (AssertionError, "the provider passes on E2B's -1 for a death by signal"),
    "test_exec_as_nonexistent_user": (AuthenticationException, "the provider passes on E2B's error for an unknown user"),
}


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def shared() -> AsyncIterator[SandboxEnvironment]:
    await E2BSandboxEnvironment.task_init("self-check", None)
    environments = await E2BSandboxEnvironment.sample_init("self-check", None, {})
    yield environments["default"]
    await E2BSandboxEnvironment.sample_cleanup("self-check", None, environments, False)


@pytest.fixture
def sandbox_env(request: pytest.FixtureRequest, shared: SandboxEnvironment) -> SandboxEnvironment:
    if request.node.originalname in EXPECTED:
        error, cause = EXPECTED[request.node.originalname]
        request.applymarker(pytest.mark.xfail(raises=error, reason=cause, strict=True))
    return shared
