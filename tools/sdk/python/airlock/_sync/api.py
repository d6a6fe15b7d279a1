# Code generated from airlock/_async/api.py by make-sync. DO NOT EDIT.
"""A method for each of the API's JSON routes."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, cast

from .. import models
from .transport import Transport

if TYPE_CHECKING:
    from typing_extensions import Unpack


class Api:
    """Each method takes its request's fields by name. Those that start with iter_ go through all the pages of a list."""

    def __init__(self, transport: Transport) -> None:
        self._transport = transport

    def adopt_sandbox(
        self, **request: Unpack[models.AdoptSandboxRequest]
    ) -> None:
        """Takes one of a worker's `unknown_sandboxes` into the record, paused, on that
        worker's word of whose it is. One that has no row gets no rules and no secrets."""
        self._transport.call("POST", "/v1/workers/{name}/adopt", "*", request)

    def approve_egress(
        self, **request: Unpack[models.ApproveEgressRequest]
    ) -> models.Approval:
        """Lets one request go on. Deny rules, the tenant's cap and the rules on addresses still hold."""
        answer = self._transport.call("POST", "/v1/egress/approvals/{id}/approve", "*", request)
        return cast(models.Approval, answer)

    def cancel_build(
        self, **request: Unpack[models.CancelBuildRequest]
    ) -> models.Build:
        """Ends a build. One that has ended already stays as it is."""
        answer = self._transport.call("POST", "/v1/builds/{id}/cancel", "*", request)
        return cast(models.Build, answer)

    def commit_volumes(
        self, **request: Unpack[models.CommitVolumesRequest]
    ) -> models.CommitVolumesResponse:
        """Commits all volumes that a sandbox writes, and answers when they are in the object store.
        It does not wake the sandbox."""
        answer = self._transport.call("POST", "/v1/sandboxes/{sandbox_id}/volumes/commit", "*", request)
        return cast(models.CommitVolumesResponse, answer)

    def create_build(
        self, **request: Unpack[models.CreateBuildRequest]
    ) -> models.Build:
        """Queues a build, and answers at once."""
        answer = self._transport.call("POST", "/v1/builds", "*", request)
        return cast(models.Build, answer)

    def create_join_token(
        self, **request: Unpack[models.CreateJoinTokenRequest]
    ) -> models.JoinToken:
        """Makes a token with which a machine can join as this worker."""
        answer = self._transport.call("POST", "/v1/workers/{name}/join-token", "*", request)
        return cast(models.JoinToken, answer)

    def create_key(
        self, **request: Unpack[models.CreateKeyRequest]
    ) -> models.Key:
        """Makes a key. Only this answer has its secret."""
        answer = self._transport.call("POST", "/v1/keys", "*", request)
        return cast(models.Key, answer)

    def create_sandbox(
        self, **request: Unpack[models.CreateSandboxRequest]
    ) -> models.Sandbox:
        """Creates a sandbox, and answers when it is ready for commands."""
        answer = self._transport.call("POST", "/v1/sandboxes", "*", request)
        return cast(models.Sandbox, answer)

    def create_snapshot(
        self, **request: Unpack[models.CreateSnapshotRequest]
    ) -> models.Snapshot:
        """Snapshots a sandbox, which carries on. It answers when the snapshot is in
        the object store. It does not wake the sandbox."""
        answer = self._transport.call("POST", "/v1/sandboxes/{sandbox_id}/snapshots", "*", request)
        return cast(models.Snapshot, answer)

    def create_tenant(
        self, **request: Unpack[models.CreateTenantRequest]
    ) -> models.Tenant:
        """Adds a tenant."""
        answer = self._transport.call("POST", "/v1/tenants", "tenant", request)
        return cast(models.Tenant, answer)

    def create_token(
        self, **request: Unpack[models.CreateTokenRequest]
    ) -> models.Key:
        """Makes a token that can run commands in a sandbox, use its files and ports, and read its
        state, usage and events. It can do nothing else."""
        answer = self._transport.call("POST", "/v1/sandboxes/{sandbox_id}/tokens", "*", request)
        return cast(models.Key, answer)

    def create_volume(
        self, **request: Unpack[models.CreateVolumeRequest]
    ) -> models.Volume:
        """Creates an empty volume."""
        answer = self._transport.call("POST", "/v1/volumes", "*", request)
        return cast(models.Volume, answer)

    def create_watcher(
        self, **request: Unpack[models.CreateWatcherRequest]
    ) -> models.Watcher:
        """Starts a watch whose events wait in the sandbox until they are asked for, so it needs no
        open connection. It is removed after an hour without a poll, or a minute after it has ended and been polled."""
        answer = self._transport.call("POST", "/v1/sandboxes/{sandbox_id}/watchers", "*", request)
        return cast(models.Watcher, answer)

    def create_webhook(
        self, **request: Unpack[models.CreateWebhookRequest]
    ) -> models.Webhook:
        """Adds a webhook. Only this answer has its secret."""
        answer = self._transport.call("POST", "/v1/webhooks", "*", request)
        return cast(models.Webhook, answer)

    def delete_egress_profile(
        self, **request: Unpack[models.DeleteEgressProfileRequest]
    ) -> None:
        """Deletes a profile that no sandbox uses."""
        self._transport.call("DELETE", "/v1/egress/profiles/{name}", "", request)

    def delete_sandbox(
        self, **request: Unpack[models.DeleteSandboxRequest]
    ) -> None:
        """Deletes a sandbox, and answers when its volumes are committed, and its VM and disk are gone."""
        self._transport.call("DELETE", "/v1/sandboxes/{id}", "", request)

    def delete_secret(
        self, **request: Unpack[models.DeleteSecretRequest]
    ) -> None:
        """Deletes a secret, and detaches it from every sandbox."""
        self._transport.call("DELETE", "/v1/secrets/{name}", "", request)

    def delete_snapshot(
        self, **request: Unpack[models.DeleteSnapshotRequest]
    ) -> None:
        """Deletes a snapshot. Sandboxes that were started from it are not affected."""
        self._transport.call("DELETE", "/v1/snapshots/{id}", "", request)

    def delete_template(
        self, **request: Unpack[models.DeleteTemplateRequest]
    ) -> None:
        """Removes a tag (NAME:TAG), a version (NAME@DIGEST), or all of a NAME, with their
        pools. Sandboxes, snapshots and templates that were made from it are not affected."""
        self._transport.call("DELETE", "/v1/templates/{name}", "", request)

    def delete_tenant(
        self, **request: Unpack[models.DeleteTenantRequest]
    ) -> None:
        """Revokes a tenant's keys, ends its sandboxes and builds, and destroys all that it
        has stored. Its audit log stays, and so its id is not used again."""
        self._transport.call("DELETE", "/v1/tenants/{id}", "", request)

    def delete_volume(
        self, **request: Unpack[models.DeleteVolumeRequest]
    ) -> None:
        """Deletes a volume that no sandbox has attached. Snapshots and forks keep their copies."""
        self._transport.call("DELETE", "/v1/volumes/{id}", "", request)

    def delete_watcher(
        self, **request: Unpack[models.DeleteWatcherRequest]
    ) -> None:
        """Ends a watcher, and drops its events."""
        self._transport.call("DELETE", "/v1/sandboxes/{sandbox_id}/watchers/{watcher_id}", "", request)

    def delete_webhook(
        self, **request: Unpack[models.DeleteWebhookRequest]
    ) -> None:
        """Deletes a webhook, with the events that it has not yet been sent."""
        self._transport.call("DELETE", "/v1/webhooks/{id}", "", request)

    def delete_worker(
        self, **request: Unpack[models.DeleteWorkerRequest]
    ) -> None:
        """Removes a worker that is empty or lost, for good. Its lost sandboxes fail, and
        can then be rolled back: so make sure first that its machine is off."""
        self._transport.call("DELETE", "/v1/workers/{name}", "", request)

    def discard_sandbox(
        self, **request: Unpack[models.DiscardSandboxRequest]
    ) -> None:
        """Destroys one of a worker's `unknown_sandboxes`."""
        self._transport.call("POST", "/v1/workers/{name}/discard", "*", request)

    def drain_worker(
        self, **request: Unpack[models.DrainWorkerRequest]
    ) -> models.DrainWorkerResponse:
        """Closes a worker to new sandboxes, and moves those that it has, with their
        processes. Paused ones are left suspended. It answers when each has been tried."""
        answer = self._transport.call("POST", "/v1/workers/{name}/drain", "*", request)
        return cast(models.DrainWorkerResponse, answer)

    def exec(
        self, **request: Unpack[models.ExecRequest]
    ) -> models.ExecResponse:
        """Runs a command to its end, and returns its output."""
        answer = self._transport.call("POST", "/v1/sandboxes/{sandbox_id}/exec", "*", request)
        return cast(models.ExecResponse, answer)

    def fork_sandbox(
        self, **request: Unpack[models.ForkSandboxRequest]
    ) -> models.ForkSandboxResponse:
        """Starts copies of a sandbox, which all carry on from one instant."""
        answer = self._transport.call("POST", "/v1/sandboxes/{id}/fork", "*", request)
        return cast(models.ForkSandboxResponse, answer)

    def get_build(
        self, **request: Unpack[models.GetBuildRequest]
    ) -> models.Build:
        """Gets one build."""
        answer = self._transport.call("GET", "/v1/builds/{id}", "", request)
        return cast(models.Build, answer)

    def get_process(
        self, **request: Unpack[models.GetProcessRequest]
    ) -> models.Process:
        """Gets one process."""
        answer = self._transport.call("GET", "/v1/sandboxes/{sandbox_id}/processes/{process_id}", "", request)
        return cast(models.Process, answer)

    def get_sandbox(
        self, **request: Unpack[models.GetSandboxRequest]
    ) -> models.Sandbox:
        """Gets one sandbox."""
        answer = self._transport.call("GET", "/v1/sandboxes/{id}", "", request)
        return cast(models.Sandbox, answer)

    def get_secret(
        self, **request: Unpack[models.GetSecretRequest]
    ) -> models.Secret:
        """Describes a secret."""
        answer = self._transport.call("GET", "/v1/secrets/{name}", "", request)
        return cast(models.Secret, answer)

    def get_server(
        self, **request: Unpack[models.GetServerRequest]
    ) -> models.Server:
        """Says what it is, and whom it takes the caller for."""
        answer = self._transport.call("GET", "/v1/server", "", request)
        return cast(models.Server, answer)

    def get_snapshot(
        self, **request: Unpack[models.GetSnapshotRequest]
    ) -> models.Snapshot:
        """Gets one snapshot."""
        answer = self._transport.call("GET", "/v1/snapshots/{id}", "", request)
        return cast(models.Snapshot, answer)

    def get_template(
        self, **request: Unpack[models.GetTemplateRequest]
    ) -> models.Template:
        """Gets the version that a reference leads to."""
        answer = self._transport.call("GET", "/v1/templates/{name}", "", request)
        return cast(models.Template, answer)

    def get_tenant(
        self, **request: Unpack[models.GetTenantRequest]
    ) -> models.Tenant:
        """Gets one tenant, with its usage."""
        answer = self._transport.call("GET", "/v1/tenants/{id}", "", request)
        return cast(models.Tenant, answer)

    def get_upload(
        self, **request: Unpack[models.GetUploadRequest]
    ) -> models.Upload:
        """Says whether an upload is still there, and so need not be sent again."""
        answer = self._transport.call("GET", "/v1/uploads/{sha256}", "", request)
        return cast(models.Upload, answer)

    def get_usage(
        self, **request: Unpack[models.GetUsageRequest]
    ) -> models.Usage:
        """Measures a sandbox from outside its VM."""
        answer = self._transport.call("GET", "/v1/sandboxes/{sandbox_id}/usage", "", request)
        return cast(models.Usage, answer)

    def get_volume(
        self, **request: Unpack[models.GetVolumeRequest]
    ) -> models.Volume:
        """Gets one volume."""
        answer = self._transport.call("GET", "/v1/volumes/{id}", "", request)
        return cast(models.Volume, answer)

    def get_watcher_events(
        self, **request: Unpack[models.GetWatcherEventsRequest]
    ) -> models.GetWatcherEventsResponse:
        """Takes the events that a watcher holds. Each is given once, even if the answer is lost.
        If the watcher had no room for some, the call fails once it has given those before them."""
        answer = self._transport.call("POST", "/v1/sandboxes/{sandbox_id}/watchers/{watcher_id}/events", "*", request)
        return cast(models.GetWatcherEventsResponse, answer)

    def list_approvals(
        self, **request: Unpack[models.ListApprovalsRequest]
    ) -> models.ListApprovalsResponse:
        """Lists the requests that are waiting, oldest first."""
        answer = self._transport.call("GET", "/v1/egress/approvals", "", request)
        return cast(models.ListApprovalsResponse, answer)

    def iter_approvals(
        self, **request: Unpack[models.ListApprovalsRequest]
    ) -> Iterator[models.Approval]:
        return self._transport.pages("/v1/egress/approvals", "approvals", request)

    def list_audit_log(
        self, **request: Unpack[models.ListAuditLogRequest]
    ) -> models.ListAuditLogResponse:
        """Lists entries, newest first. An operator gets all tenants', and others those of
        their own tenant's keys, less any operator's."""
        answer = self._transport.call("GET", "/v1/audit-log", "", request)
        return cast(models.ListAuditLogResponse, answer)

    def iter_audit_log(
        self, **request: Unpack[models.ListAuditLogRequest]
    ) -> Iterator[models.AuditEntry]:
        return self._transport.pages("/v1/audit-log", "entries", request)

    def list_build_log(
        self, **request: Unpack[models.ListBuildLogRequest]
    ) -> models.ListBuildLogResponse:
        """Lists or follows a build's log."""
        answer = self._transport.call("GET", "/v1/builds/{id}/log", "", request)
        return cast(models.ListBuildLogResponse, answer)

    def iter_build_log(
        self, **request: Unpack[models.ListBuildLogRequest]
    ) -> Iterator[models.BuildLogEntry]:
        return self._transport.pages("/v1/builds/{id}/log", "entries", request)

    def list_builds(
        self, **request: Unpack[models.ListBuildsRequest]
    ) -> models.ListBuildsResponse:
        """Lists the builds of the last seven days, oldest first."""
        answer = self._transport.call("GET", "/v1/builds", "", request)
        return cast(models.ListBuildsResponse, answer)

    def iter_builds(
        self, **request: Unpack[models.ListBuildsRequest]
    ) -> Iterator[models.Build]:
        return self._transport.pages("/v1/builds", "builds", request)

    def list_changes(
        self, **request: Unpack[models.ListChangesRequest]
    ) -> models.ListChangesResponse:
        """Lists what differs from the template's files, each folder before what is in it."""
        answer = self._transport.call("GET", "/v1/sandboxes/{sandbox_id}/files/changes", "", request)
        return cast(models.ListChangesResponse, answer)

    def iter_changes(
        self, **request: Unpack[models.ListChangesRequest]
    ) -> Iterator[models.Change]:
        return self._transport.pages("/v1/sandboxes/{sandbox_id}/files/changes", "changes", request)

    def list_egress_log(
        self, **request: Unpack[models.ListEgressLogRequest]
    ) -> models.ListEgressLogResponse:
        """Lists a sandbox's decisions, oldest first. It works after the sandbox is gone."""
        answer = self._transport.call("GET", "/v1/sandboxes/{sandbox_id}/egress/log", "", request)
        return cast(models.ListEgressLogResponse, answer)

    def iter_egress_log(
        self, **request: Unpack[models.ListEgressLogRequest]
    ) -> Iterator[models.EgressLogEntry]:
        return self._transport.pages("/v1/sandboxes/{sandbox_id}/egress/log", "entries", request)

    def list_egress_profiles(
        self, **request: Unpack[models.ListEgressProfilesRequest]
    ) -> models.ListEgressProfilesResponse:
        """Lists profiles, by name."""
        answer = self._transport.call("GET", "/v1/egress/profiles", "", request)
        return cast(models.ListEgressProfilesResponse, answer)

    def iter_egress_profiles(
        self, **request: Unpack[models.ListEgressProfilesRequest]
    ) -> Iterator[models.EgressProfile]:
        return self._transport.pages("/v1/egress/profiles", "profiles", request)

    def list_egress_suggestions(
        self, **request: Unpack[models.ListEgressSuggestionsRequest]
    ) -> models.ListEgressSuggestionsResponse:
        """Lists the narrowest rules that would allow what a sandbox was refused, and still
        would be. It works after the sandbox is gone."""
        answer = self._transport.call("GET", "/v1/sandboxes/{sandbox_id}/egress/suggestions", "", request)
        return cast(models.ListEgressSuggestionsResponse, answer)

    def list_events(
        self, **request: Unpack[models.ListEventsRequest]
    ) -> models.ListEventsResponse:
        """Lists a sandbox's last 256 events, oldest first. They outlast it by a week."""
        answer = self._transport.call("GET", "/v1/sandboxes/{sandbox_id}/events", "", request)
        return cast(models.ListEventsResponse, answer)

    def list_files(
        self, **request: Unpack[models.ListFilesRequest]
    ) -> models.ListFilesResponse:
        """Lists a folder, in the order of the names' bytes."""
        answer = self._transport.call("GET", "/v1/sandboxes/{sandbox_id}/files/list", "", request)
        return cast(models.ListFilesResponse, answer)

    def iter_files(
        self, **request: Unpack[models.ListFilesRequest]
    ) -> Iterator[models.FileInfo]:
        return self._transport.pages("/v1/sandboxes/{sandbox_id}/files/list", "files", request)

    def list_keys(
        self, **request: Unpack[models.ListKeysRequest]
    ) -> models.ListKeysResponse:
        """Lists keys, revoked ones too, oldest first."""
        answer = self._transport.call("GET", "/v1/keys", "", request)
        return cast(models.ListKeysResponse, answer)

    def iter_keys(
        self, **request: Unpack[models.ListKeysRequest]
    ) -> Iterator[models.Key]:
        return self._transport.pages("/v1/keys", "keys", request)

    def list_pools(
        self, **request: Unpack[models.ListPoolsRequest]
    ) -> models.ListPoolsResponse:
        """Lists all pools."""
        answer = self._transport.call("GET", "/v1/pools", "", request)
        return cast(models.ListPoolsResponse, answer)

    def list_processes(
        self, **request: Unpack[models.ListProcessesRequest]
    ) -> models.ListProcessesResponse:
        """Lists the running and the recently ended processes, oldest first."""
        answer = self._transport.call("GET", "/v1/sandboxes/{sandbox_id}/processes", "", request)
        return cast(models.ListProcessesResponse, answer)

    def list_sandboxes(
        self, **request: Unpack[models.ListSandboxesRequest]
    ) -> models.ListSandboxesResponse:
        """Lists sandboxes, oldest first."""
        answer = self._transport.call("GET", "/v1/sandboxes", "", request)
        return cast(models.ListSandboxesResponse, answer)

    def iter_sandboxes(
        self, **request: Unpack[models.ListSandboxesRequest]
    ) -> Iterator[models.Sandbox]:
        return self._transport.pages("/v1/sandboxes", "sandboxes", request)

    def list_secrets(
        self, **request: Unpack[models.ListSecretsRequest]
    ) -> models.ListSecretsResponse:
        """Lists all secrets, by name."""
        answer = self._transport.call("GET", "/v1/secrets", "", request)
        return cast(models.ListSecretsResponse, answer)

    def iter_secrets(
        self, **request: Unpack[models.ListSecretsRequest]
    ) -> Iterator[models.Secret]:
        return self._transport.pages("/v1/secrets", "secrets", request)

    def list_snapshots(
        self, **request: Unpack[models.ListSnapshotsRequest]
    ) -> models.ListSnapshotsResponse:
        """Lists snapshots and checkpoints, oldest first."""
        answer = self._transport.call("GET", "/v1/snapshots", "", request)
        return cast(models.ListSnapshotsResponse, answer)

    def iter_snapshots(
        self, **request: Unpack[models.ListSnapshotsRequest]
    ) -> Iterator[models.Snapshot]:
        return self._transport.pages("/v1/snapshots", "snapshots", request)

    def list_templates(
        self, **request: Unpack[models.ListTemplatesRequest]
    ) -> models.ListTemplatesResponse:
        """Lists versions, oldest first, after "base"."""
        answer = self._transport.call("GET", "/v1/templates", "", request)
        return cast(models.ListTemplatesResponse, answer)

    def iter_templates(
        self, **request: Unpack[models.ListTemplatesRequest]
    ) -> Iterator[models.Template]:
        return self._transport.pages("/v1/templates", "templates", request)

    def list_tenants(
        self, **request: Unpack[models.ListTenantsRequest]
    ) -> models.ListTenantsResponse:
        """Lists tenants by id, without their usage."""
        answer = self._transport.call("GET", "/v1/tenants", "", request)
        return cast(models.ListTenantsResponse, answer)

    def iter_tenants(
        self, **request: Unpack[models.ListTenantsRequest]
    ) -> Iterator[models.Tenant]:
        return self._transport.pages("/v1/tenants", "tenants", request)

    def list_volumes(
        self, **request: Unpack[models.ListVolumesRequest]
    ) -> models.ListVolumesResponse:
        """Lists volumes, oldest first."""
        answer = self._transport.call("GET", "/v1/volumes", "", request)
        return cast(models.ListVolumesResponse, answer)

    def iter_volumes(
        self, **request: Unpack[models.ListVolumesRequest]
    ) -> Iterator[models.Volume]:
        return self._transport.pages("/v1/volumes", "volumes", request)

    def list_webhooks(
        self, **request: Unpack[models.ListWebhooksRequest]
    ) -> models.ListWebhooksResponse:
        """Lists all webhooks, oldest first."""
        answer = self._transport.call("GET", "/v1/webhooks", "", request)
        return cast(models.ListWebhooksResponse, answer)

    def iter_webhooks(
        self, **request: Unpack[models.ListWebhooksRequest]
    ) -> Iterator[models.Webhook]:
        return self._transport.pages("/v1/webhooks", "webhooks", request)

    def list_workers(
        self, **request: Unpack[models.ListWorkersRequest]
    ) -> models.ListWorkersResponse:
        """Lists workers by name."""
        answer = self._transport.call("GET", "/v1/workers", "", request)
        return cast(models.ListWorkersResponse, answer)

    def iter_workers(
        self, **request: Unpack[models.ListWorkersRequest]
    ) -> Iterator[models.Worker]:
        return self._transport.pages("/v1/workers", "workers", request)

    def make_folder(
        self, **request: Unpack[models.MakeFolderRequest]
    ) -> models.FileInfo:
        """Makes a folder, and those above it. One that exists is left as it is."""
        answer = self._transport.call("POST", "/v1/sandboxes/{sandbox_id}/files/mkdir", "*", request)
        return cast(models.FileInfo, answer)

    def move_file(
        self, **request: Unpack[models.MoveFileRequest]
    ) -> models.FileInfo:
        """Renames a file or folder, and makes the folders above its new place."""
        answer = self._transport.call("POST", "/v1/sandboxes/{sandbox_id}/files/move", "*", request)
        return cast(models.FileInfo, answer)

    def pause_sandbox(
        self, **request: Unpack[models.PauseSandboxRequest]
    ) -> models.Sandbox:
        """Stops a sandbox's CPUs, and keeps its memory on the worker. One that is paused
        or suspended stays as it is."""
        answer = self._transport.call("POST", "/v1/sandboxes/{id}/pause", "*", request)
        return cast(models.Sandbox, answer)

    def reject_egress(
        self, **request: Unpack[models.RejectEgressRequest]
    ) -> models.Approval:
        """Has one request refused."""
        answer = self._transport.call("POST", "/v1/egress/approvals/{id}/reject", "*", request)
        return cast(models.Approval, answer)

    def remove_file(
        self, **request: Unpack[models.RemoveFileRequest]
    ) -> None:
        """Removes a file, link or folder."""
        self._transport.call("DELETE", "/v1/sandboxes/{sandbox_id}/files", "", request)

    def resize_sandbox(
        self, **request: Unpack[models.ResizeSandboxRequest]
    ) -> models.Sandbox:
        """Changes a sandbox's size, and leaves it running. If that fails, it keeps its size and its processes."""
        answer = self._transport.call("POST", "/v1/sandboxes/{id}/resize", "*", request)
        return cast(models.Sandbox, answer)

    def resize_terminal(
        self, **request: Unpack[models.ResizeTerminalRequest]
    ) -> None:
        """Changes the size of a process's terminal."""
        self._transport.call("POST", "/v1/sandboxes/{sandbox_id}/processes/{process_id}/resize", "*", request)

    def resize_volume(
        self, **request: Unpack[models.ResizeVolumeRequest]
    ) -> models.Volume:
        """Grows a volume. Its writer has the room when this answers, or if that is not running, once it is."""
        answer = self._transport.call("POST", "/v1/volumes/{id}/resize", "*", request)
        return cast(models.Volume, answer)

    def restart_sandbox(
        self, **request: Unpack[models.RestartSandboxRequest]
    ) -> models.Sandbox:
        """Boots a sandbox, even a failed one, from its own disk. One that runs is shut down first.
        It answers once the template's start command is ready, or `problem` says why that is not."""
        answer = self._transport.call("POST", "/v1/sandboxes/{id}/restart", "*", request)
        return cast(models.Sandbox, answer)

    def resume_sandbox(
        self, **request: Unpack[models.ResumeSandboxRequest]
    ) -> models.Sandbox:
        """Lets a paused or suspended sandbox run again."""
        answer = self._transport.call("POST", "/v1/sandboxes/{id}/resume", "*", request)
        return cast(models.Sandbox, answer)

    def revoke_key(
        self, **request: Unpack[models.RevokeKeyRequest]
    ) -> models.Key:
        """Revokes a key and the tokens that it made, and ends their calls in progress."""
        answer = self._transport.call("POST", "/v1/keys/{id}/revoke", "*", request)
        return cast(models.Key, answer)

    def rollback_sandbox(
        self, **request: Unpack[models.RollbackSandboxRequest]
    ) -> models.Sandbox:
        """Returns a sandbox, even a failed one, to a snapshot of its template, and runs it.
        Its id, size, variables, rules and secrets stay as they are now."""
        answer = self._transport.call("POST", "/v1/sandboxes/{id}/rollback", "*", request)
        return cast(models.Sandbox, answer)

    def rotate_authority(
        self, **request: Unpack[models.RotateAuthorityRequest]
    ) -> None:
        """Makes a new root for the certificates that guests are shown."""
        self._transport.call("POST", "/v1/authority/rotate", "*", request)

    def rotate_master_key(
        self, **request: Unpack[models.RotateMasterKeyRequest]
    ) -> None:
        """Makes a new master key, and moves all that is stored under it."""
        self._transport.call("POST", "/v1/master-key/rotate", "*", request)

    def set_egress_profile(
        self, **request: Unpack[models.SetEgressProfileRequest]
    ) -> models.EgressProfile:
        """Creates a profile, or replaces all its rules. They are in force in the sandboxes
        that use it when it answers."""
        answer = self._transport.call("PUT", "/v1/egress/profiles/{name}", "rules", request)
        return cast(models.EgressProfile, answer)

    def set_pool(
        self, **request: Unpack[models.SetPoolRequest]
    ) -> models.Pool:
        """Sets how many warm VMs of one template and size each worker keeps."""
        answer = self._transport.call("PUT", "/v1/pools/{template}", "*", request)
        return cast(models.Pool, answer)

    def set_secret(
        self, **request: Unpack[models.SetSecretRequest]
    ) -> models.Secret:
        """Creates a secret, or replaces all of it. The next request gets the new value."""
        answer = self._transport.call("PUT", "/v1/secrets/{name}", "*", request)
        return cast(models.Secret, answer)

    def set_source_secret(
        self, **request: Unpack[models.SetSourceSecretRequest]
    ) -> models.Secret:
        """Creates or updates a source: a value with no hosts, which goes only where other secrets
        that name it in `value_from` send it. Their next request gets the new value."""
        answer = self._transport.call("POST", "/v1/secrets/{name}/source", "*", request)
        return cast(models.Secret, answer)

    def signal_process(
        self, **request: Unpack[models.SignalProcessRequest]
    ) -> None:
        """Sends a signal to a process and all that it started."""
        self._transport.call("POST", "/v1/sandboxes/{sandbox_id}/processes/{process_id}/signal", "*", request)

    def start_process(
        self, **request: Unpack[models.StartProcessRequest]
    ) -> models.Process:
        """Starts a command and returns at once."""
        answer = self._transport.call("POST", "/v1/sandboxes/{sandbox_id}/processes", "*", request)
        return cast(models.Process, answer)

    def stat_file(
        self, **request: Unpack[models.StatFileRequest]
    ) -> models.FileInfo:
        """Describes a file, folder or link."""
        answer = self._transport.call("GET", "/v1/sandboxes/{sandbox_id}/files/stat", "", request)
        return cast(models.FileInfo, answer)

    def suspend_sandbox(
        self, **request: Unpack[models.SuspendSandboxRequest]
    ) -> models.Sandbox:
        """Moves a sandbox to the object store, and releases its VM. If that fails, the
        sandbox is left as it was."""
        answer = self._transport.call("POST", "/v1/sandboxes/{id}/suspend", "*", request)
        return cast(models.Sandbox, answer)

    def tag_template(
        self, **request: Unpack[models.TagTemplateRequest]
    ) -> models.Template:
        """Moves a name and tag to a version."""
        answer = self._transport.call("POST", "/v1/templates/{name}/tags", "*", request)
        return cast(models.Template, answer)

    def undrain_worker(
        self, **request: Unpack[models.UndrainWorkerRequest]
    ) -> None:
        """Opens a drained worker again."""
        self._transport.call("POST", "/v1/workers/{name}/undrain", "*", request)

    def update_egress_rules(
        self, **request: Unpack[models.UpdateEgressRulesRequest]
    ) -> models.EgressPolicy:
        """Adds and removes rules at one stroke, and keeps the others. It answers with all
        the sandbox's rules, once they are in force."""
        answer = self._transport.call("POST", "/v1/sandboxes/{sandbox_id}/egress/rules", "*", request)
        return cast(models.EgressPolicy, answer)

    def update_file(
        self, **request: Unpack[models.UpdateFileRequest]
    ) -> models.FileInfo:
        """Changes the mode or the owner of a file or folder, or of what a link points to."""
        answer = self._transport.call("PATCH", "/v1/sandboxes/{sandbox_id}/files/stat", "*", request)
        return cast(models.FileInfo, answer)

    def update_sandbox(
        self, **request: Unpack[models.UpdateSandboxRequest]
    ) -> models.Sandbox:
        """Changes a sandbox's settings. New rules are in force when it answers."""
        answer = self._transport.call("PATCH", "/v1/sandboxes/{id}", "sandbox", request)
        return cast(models.Sandbox, answer)

    def update_tenant(
        self, **request: Unpack[models.UpdateTenantRequest]
    ) -> models.Tenant:
        """Changes a tenant's limits. A lower quota ends nothing that exists. A new cap
        is in force for all its sandboxes when this answers."""
        answer = self._transport.call("PATCH", "/v1/tenants/{id}", "tenant", request)
        return cast(models.Tenant, answer)

    def wait_process(
        self, **request: Unpack[models.WaitProcessRequest]
    ) -> models.Process:
        """Answers when the process has ended."""
        answer = self._transport.call("POST", "/v1/sandboxes/{sandbox_id}/processes/{process_id}/wait", "*", request)
        return cast(models.Process, answer)
