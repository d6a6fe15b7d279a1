# Code generated from airlock/_async/egress.py by make-sync. DO NOT EDIT.
"""What a sandbox may reach."""

from __future__ import annotations

from collections.abc import Iterator

from .. import models
from .api import Api


class Egress:
    """Each change keeps the other rules, and is in force when it returns."""

    def __init__(self, api: Api, sandbox_id: str) -> None:
        self._api, self._id = api, sandbox_id

    def allow(self, *rules: str) -> models.EgressPolicy:
        return self._api.update_egress_rules(sandbox_id=self._id, allow=list(rules))

    def deny(self, *rules: str) -> models.EgressPolicy:
        return self._api.update_egress_rules(sandbox_id=self._id, deny=list(rules))

    def remove(self, *rules: str) -> models.EgressPolicy:
        return self._api.update_egress_rules(sandbox_id=self._id, remove=list(rules))

    def suggest(self) -> list[str]:
        """The narrowest rules that would allow what it was refused."""
        return (self._api.list_egress_suggestions(sandbox_id=self._id))["allow"]

    def log(self, *, follow: bool = False) -> Iterator[models.EgressLogEntry]:
        return self._api.iter_egress_log(sandbox_id=self._id, follow=follow)

    def pending(self) -> Iterator[models.Approval]:
        """The requests that wait for approval, if it was made with ask=True."""
        return self._api.iter_approvals(sandbox_id=self._id)

    def approve(self, request: str, *, always: bool = False) -> None:
        self._api.approve_egress(id=request, always=always)

    def reject(self, request: str) -> None:
        self._api.reject_egress(id=request)
