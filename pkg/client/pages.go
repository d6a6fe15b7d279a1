package client

import (
	"context"
	"iter"

	"google.golang.org/protobuf/proto"

	"github.com/airlock/airlock/pkg/api/airlockv1"
)

// Sandboxes lists all the sandboxes that match, page by page.
func (c *Client) Sandboxes(ctx context.Context, req *airlockv1.ListSandboxesRequest) iter.Seq2[*airlockv1.Sandbox, error] {
	return pages(func(token string) ([]*airlockv1.Sandbox, string, error) {
		page := proto.CloneOf(req)
		page.PageToken = token
		resp, err := c.ListSandboxes(ctx, page)
		return resp.GetSandboxes(), resp.GetNextPageToken(), err
	})
}

// Snapshots lists all snapshots, or those of one sandbox, page by page.
func (c *Client) Snapshots(ctx context.Context, sandbox string) iter.Seq2[*airlockv1.Snapshot, error] {
	return pages(func(token string) ([]*airlockv1.Snapshot, string, error) {
		resp, err := c.ListSnapshots(ctx, &airlockv1.ListSnapshotsRequest{SandboxId: sandbox, PageToken: token, PageSize: 1000})
		return resp.GetSnapshots(), resp.GetNextPageToken(), err
	})
}

// Volumes lists all volumes, page by page.
func (c *Client) Volumes(ctx context.Context) iter.Seq2[*airlockv1.Volume, error] {
	return pages(func(token string) ([]*airlockv1.Volume, string, error) {
		resp, err := c.ListVolumes(ctx, &airlockv1.ListVolumesRequest{PageToken: token, PageSize: 1000})
		return resp.GetVolumes(), resp.GetNextPageToken(), err
	})
}

// Templates lists all versions, or those under one name, page by page.
func (c *Client) Templates(ctx context.Context, name string) iter.Seq2[*airlockv1.Template, error] {
	return pages(func(token string) ([]*airlockv1.Template, string, error) {
		resp, err := c.ListTemplates(ctx, &airlockv1.ListTemplatesRequest{Name: name, PageToken: token, PageSize: 1000})
		return resp.GetTemplates(), resp.GetNextPageToken(), err
	})
}

// Builds lists all builds, page by page.
func (c *Client) Builds(ctx context.Context) iter.Seq2[*airlockv1.Build, error] {
	return pages(func(token string) ([]*airlockv1.Build, string, error) {
		resp, err := c.ListBuilds(ctx, &airlockv1.ListBuildsRequest{PageToken: token, PageSize: 1000})
		return resp.GetBuilds(), resp.GetNextPageToken(), err
	})
}

// BuildLog lists a build's log. With follow it goes on until the build has ended.
func (c *Client) BuildLog(ctx context.Context, build string, follow bool) iter.Seq2[*airlockv1.BuildLogEntry, error] {
	return pages(func(token string) ([]*airlockv1.BuildLogEntry, string, error) {
		resp, err := c.ListBuildLog(ctx, &airlockv1.ListBuildLogRequest{Id: build, PageToken: token, Follow: follow})
		return resp.GetEntries(), resp.GetNextPageToken(), err
	})
}

// Secrets lists all secrets, page by page.
func (c *Client) Secrets(ctx context.Context) iter.Seq2[*airlockv1.Secret, error] {
	return pages(func(token string) ([]*airlockv1.Secret, string, error) {
		resp, err := c.ListSecrets(ctx, &airlockv1.ListSecretsRequest{PageToken: token})
		return resp.GetSecrets(), resp.GetNextPageToken(), err
	})
}

// EgressLog lists a sandbox's decisions. With follow it goes on until the sandbox ends.
func (c *Client) EgressLog(ctx context.Context, sandbox string, follow bool) iter.Seq2[*airlockv1.EgressLogEntry, error] {
	return pages(func(token string) ([]*airlockv1.EgressLogEntry, string, error) {
		resp, err := c.ListEgressLog(ctx, &airlockv1.ListEgressLogRequest{SandboxId: sandbox, PageToken: token, Follow: follow})
		return resp.GetEntries(), resp.GetNextPageToken(), err
	})
}

// EgressProfiles lists all profiles, page by page.
func (c *Client) EgressProfiles(ctx context.Context) iter.Seq2[*airlockv1.EgressProfile, error] {
	return pages(func(token string) ([]*airlockv1.EgressProfile, string, error) {
		resp, err := c.ListEgressProfiles(ctx, &airlockv1.ListEgressProfilesRequest{PageToken: token})
		return resp.GetProfiles(), resp.GetNextPageToken(), err
	})
}

// Approvals lists all the requests that are waiting, or those of one sandbox, page by page.
func (c *Client) Approvals(ctx context.Context, sandbox string) iter.Seq2[*airlockv1.Approval, error] {
	return pages(func(token string) ([]*airlockv1.Approval, string, error) {
		resp, err := c.ListApprovals(ctx, &airlockv1.ListApprovalsRequest{SandboxId: sandbox, PageToken: token})
		return resp.GetApprovals(), resp.GetNextPageToken(), err
	})
}

// Webhooks lists all webhooks, page by page.
func (c *Client) Webhooks(ctx context.Context) iter.Seq2[*airlockv1.Webhook, error] {
	return pages(func(token string) ([]*airlockv1.Webhook, string, error) {
		resp, err := c.ListWebhooks(ctx, &airlockv1.ListWebhooksRequest{PageToken: token})
		return resp.GetWebhooks(), resp.GetNextPageToken(), err
	})
}

// Workers lists all workers, page by page.
func (c *Client) Workers(ctx context.Context) iter.Seq2[*airlockv1.Worker, error] {
	return pages(func(token string) ([]*airlockv1.Worker, string, error) {
		resp, err := c.ListWorkers(ctx, &airlockv1.ListWorkersRequest{PageToken: token, PageSize: 1000})
		return resp.GetWorkers(), resp.GetNextPageToken(), err
	})
}

// Tenants lists all tenants, page by page.
func (c *Client) Tenants(ctx context.Context) iter.Seq2[*airlockv1.Tenant, error] {
	return pages(func(token string) ([]*airlockv1.Tenant, string, error) {
		resp, err := c.ListTenants(ctx, &airlockv1.ListTenantsRequest{PageToken: token, PageSize: 1000})
		return resp.GetTenants(), resp.GetNextPageToken(), err
	})
}

// Keys lists all keys, or one tenant's, page by page.
func (c *Client) Keys(ctx context.Context, tenant string) iter.Seq2[*airlockv1.Key, error] {
	return pages(func(token string) ([]*airlockv1.Key, string, error) {
		resp, err := c.ListKeys(ctx, &airlockv1.ListKeysRequest{Tenant: tenant, PageToken: token, PageSize: 1000})
		return resp.GetKeys(), resp.GetNextPageToken(), err
	})
}

// AuditLog lists the entries that match, newest first, page by page.
func (c *Client) AuditLog(ctx context.Context, req *airlockv1.ListAuditLogRequest) iter.Seq2[*airlockv1.AuditEntry, error] {
	return pages(func(token string) ([]*airlockv1.AuditEntry, string, error) {
		page := proto.CloneOf(req)
		page.PageToken = token
		resp, err := c.ListAuditLog(ctx, page)
		return resp.GetEntries(), resp.GetNextPageToken(), err
	})
}

func pages[T any](fetch func(token string) (items []*T, next string, err error)) iter.Seq2[*T, error] {
	return func(yield func(*T, error) bool) {
		for token := ""; ; {
			items, next, err := fetch(token)
			if err != nil {
				yield(nil, err)
				return
			}
			for _, item := range items {
				if !yield(item, nil) {
					return
				}
			}
			if token = next; token == "" {
				return
			}
		}
	}
}
