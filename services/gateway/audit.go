package gateway

import (
	"cmp"
	"context"
	"fmt"
	"log/slog"
	"os"
	"path/filepath"
	"strings"

	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/api/fleetv1"
	"github.com/airlock/airlock/pkg/apierr"
	"github.com/airlock/airlock/pkg/daemon"
	"github.com/airlock/airlock/pkg/relay"
	"github.com/airlock/airlock/pkg/rpcmeta"
	"github.com/airlock/airlock/pkg/telemetry"
	"github.com/airlock/airlock/services/gateway/internal/audit"
)

const maxTargetBytes = 128

// openAuditLog keeps its journal in AIRLOCK_AUDIT_DIR, or else beside the identity file.
// Only a folder that the operator has named must be usable.
func openAuditLog(ctx context.Context, directory fleetv1.DirectoryServiceClient) (*audit.Log, error) {
	log := audit.New(func(ctx context.Context, entries []*fleetv1.AppendAuditRequest_Entry) error {
		_, err := directory.AppendAudit(ctx, &fleetv1.AppendAuditRequest{Entries: entries})
		return err
	})
	if dir := os.Getenv("AIRLOCK_AUDIT_DIR"); dir != "" {
		if err := log.OpenJournal(ctx, dir); err != nil {
			return nil, fmt.Errorf("AIRLOCK_AUDIT_DIR: %w", err)
		}
		return log, nil
	}
	dir := filepath.Join(filepath.Dir(os.Getenv("AIRLOCK_IDENTITY_FILE")), "audit")
	if err := log.OpenJournal(ctx, dir); err != nil {
		slog.Warn("there is no audit journal, so answers wait for the database; set AIRLOCK_AUDIT_DIR", "error", err)
	}
	return log, nil
}

// audited traces each call, and logs those that could change or reveal a sandbox's content.
// The entry is made before the handler returns, and so before the call's status is sent.
func (g *gateway) audited(next handler) handler {
	return func(ctx context.Context, call *relay.Call) (err error) {
		method, target, c := string(call.Method.Name()), targetOf(call.First), callerOf(ctx)
		ctx, endPhase := telemetry.Phase(telemetry.Continue(ctx, rpcmeta.Get(ctx, telemetry.Header)), "gateway."+method)
		if strings.Contains(target, "airlock_") {
			target = "(a key's secret)"
		} else if _, named := call.First.(interface{ GetSandboxId() string }); named {
			ctx = telemetry.WithSandbox(ctx, target)
		}
		entry := &airlockv1.AuditEntry{
			Time: timestamppb.Now(), Tenant: c.Tenant, KeyId: c.KeyId, Method: method, TraceId: telemetry.TraceID(ctx),
			Target: strings.ToValidUTF8(strings.Clone(target[:min(len(target), maxTargetBytes)]), "?"),
		}
		defer func() { endPhase(err) }()

		var made string
		switch call.First.(type) {
		case *airlockv1.CreateSandboxRequest:
			call.Overhear = overhearID(new(airlockv1.Sandbox), &made)
		case *airlockv1.CreateWebhookRequest:
			call.Overhear = overhearID(new(airlockv1.Webhook), &made)
		case *airlockv1.CreateKeyRequest, *airlockv1.CreateTokenRequest, *airlockv1.RevokeKeyRequest:
			call.Overhear = overhearID(new(airlockv1.Key), &made)
		}
		// Anyone could fill the log with visits to a public port.
		if strings.HasPrefix(method, "Get") || strings.HasPrefix(method, "List") || c.isVisitor() {
			defer func() {
				if apierr.Forbidden.Has(err) {
					entry.Outcome = telemetry.Outcome(err)
					g.auditLog.Add(entry)
				}
			}()
		} else {
			end := g.auditLog.Begin(entry)
			defer func() { end(cmp.Or(made, entry.Target), telemetry.Outcome(err)) }()
		}
		// Here, so that the entry of a call that panics has its outcome.
		defer daemon.Recover(ctx, method, &err)
		return publicError(ctx, method, next(ctx, call))
	}
}

func overhearID(reply interface {
	proto.Message
	GetId() string
}, id *string) func([]byte) {
	return func(wire []byte) {
		if proto.Unmarshal(wire, reply) == nil {
			*id = reply.GetId()
		}
	}
}

func targetOf(req proto.Message) string {
	switch req := req.(type) {
	case interface{ GetSandboxId() string }:
		return req.GetSandboxId()
	case interface{ GetId() string }:
		return req.GetId()
	case *airlockv1.CreateTenantRequest:
		return req.Tenant.GetId()
	case *airlockv1.SetPoolRequest:
		return req.Template
	case interface{ GetSha256() string }:
		return req.GetSha256()
	case interface{ GetName() string }:
		return req.GetName()
	}
	return ""
}
