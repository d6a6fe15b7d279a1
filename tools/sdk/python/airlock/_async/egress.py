"""What a sandbox may reach."""

from __future__ import annotations

from collections.abc import AsyncIterator

from .. import models
from .api import AsyncApi


class AsyncEgress:
    """Each change keeps the other rules, and is in force when it returns."""

    def __init__(self, api: AsyncApi, sandbox_id: str) -> None:
        self._api, self._id = api, sandbox_id

    async def allow(self, *rules: str) -> models.EgressPolicy:
        return await self._api.update_egress_rules(sandbox_id=self._id, allow=list(rules))

    async def deny(self, *rules: str) -> models.EgressPolicy:
        return await self._api.update_egress_rules(sandbox_id=self._id, deny=list(rules))

    async def remove(self, *rules: str) -> models.EgressPolicy:
        return await self._api.update_egress_rules(sandbox_id=self._id, remove=list(rules))

    async def suggest(self) -> list[str]:
        """The narrowest rules that would allow what it was refused."""
        return (await self._api.list_egress_suggestions(sandbox_id=self._id))["allow"]

    def log(self, *, follow: bool = False) -> AsyncIterator[models.EgressLogEntry]:
        return self._api.iter_egress_log(sandbox_id=self._id, follow=follow)

    def pending(self) -> AsyncIterator[models.Approval]:
        """The requests that wait for approval, if it was made with ask=True."""
        return self._api.iter_approvals(sandbox_id=self._id)

    async def approve(self, request: str, *, always: bool = False) -> None:
        await self._api.approve_egress(id=request, always=always)

    async def reject(self, request: str) -> None:
        await self._api.reject_egress(id=request)
