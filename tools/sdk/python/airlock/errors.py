"""What can go wrong in a call."""

from __future__ import annotations

from typing import Any


class AirlockError(Exception):
    """A call has failed. Its text is the server's, which says what to do about it."""

    def __init__(self, message: str, reason: str = "", outcome_unknown: bool = False) -> None:
        super().__init__(message)
        self.reason = reason
        """The cause for programs, such as "SANDBOX_NOT_FOUND". It is empty if the server gave none."""
        self.outcome_unknown = outcome_unknown
        """Whether the call may have had an effect."""
        self.process_id = ""
        """If a command was under way, its id for Sandbox.process. It may still be running."""


class InvalidArgumentError(AirlockError):
    """The request itself is wrong."""


class AuthenticationError(AirlockError):
    """The key is missing, unknown or revoked."""


class ForbiddenError(AirlockError):
    """The key is not good for this call."""


class NotFoundError(AirlockError):
    """There is no such sandbox, file or other object."""


class AlreadyExistsError(AirlockError):
    """The name is taken."""


class ConflictError(AirlockError):
    """The object is in no state for this call, or left that state during it."""


class LimitError(AirlockError):
    """A quota, a rate, a disk or the fleet has no room."""


class UnavailableError(AirlockError):
    """The server did not answer, or could not finish, for as long as the call was retried."""


# By gRPC's status code, which the JSON of an error has.
_CLASSES: dict[int, type[AirlockError]] = {
    3: InvalidArgumentError,
    5: NotFoundError,
    6: AlreadyExistsError,
    7: ForbiddenError,
    8: LimitError,
    9: ConflictError,
    10: ConflictError,
    11: InvalidArgumentError,
    14: UnavailableError,
    16: AuthenticationError,
}


def from_status(status: dict[str, Any]) -> AirlockError:
    """Reads a google.rpc.Status."""
    info: dict[str, Any] = next((detail for detail in status.get("details", []) if "reason" in detail), {})
    refused = info.get("metadata", {}).get("outcome") == "refused"
    return _CLASSES.get(status["code"], AirlockError)(status["message"], info.get("reason", ""), not refused)
