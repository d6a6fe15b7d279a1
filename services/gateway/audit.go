package gateway

import (
	"cmp"
	"context"
	"math/rand/v2"
	"strconv"
	"strings"
	"sync"
	"time"

	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/api/fleetv1"
	"github.com/airlock/airlock/pkg/apierr"
	"github.com/airlock/airlock/pkg/batch"
	"github.com/airlock/airlock/pkg/relay"
	"github.com/airlock/airlock/pkg/rpcmeta"
	"github.com/airlock/airlock/pkg/telemetry"
)

const (
	// A call that lasts is logged at its start too, since we may not live to its end.
	auditStartAfter = time.Second
	maxTargetBytes  = 128
)

// auditor keeps the audit log. Calls go on while it cannot be stored.
type auditor struct {
	queue   *batch.Queue[*fleetv1.AppendAuditRequest_Entry]
	gateway int64

	mu       sync.Mutex
	sequence int64
	skipped  int
}

func newAuditor(directory fleetv1.DirectoryServiceClient) *auditor {
	return &auditor{gateway: rand.Int64(), queue: batch.New(func(ctx context.Context, entries []*fleetv1.AppendAuditRequest_Entry) error {
		_, err := directory.AppendAudit(ctx, &fleetv1.AppendAuditRequest{Entries: entries})
		return err
	})}
}

// watch traces each call, and logs those that could change or reveal a sandbox's content.
func (a *auditor) watch(next handler) handler {
	return func(ctx context.Context, call *relay.Call) (err error) {
		method, target, c, began := string(call.Method.Name()), targetOf(call.First), callerOf(ctx), timestamppb.Now()
		ctx, end := telemetry.Phase(telemetry.Continue(ctx, rpcmeta.Get(ctx, telemetry.Header)), "gateway."+method)
		if strings.Contains(target, "airlock_") {
			target = "(a key's secret)"
		} else if _, named := call.First.(interface{ GetSandboxId() string }); named {
			ctx = telemetry.WithSandbox(ctx, target)
		}
		log := func(target, outcome string) {
			a.add(&airlockv1.AuditEntry{
				Time: began, Tenant: c.Tenant, KeyId: c.KeyId, Method: method, Outcome: outcome, TraceId: telemetry.TraceID(ctx),
				Target: strings.ToValidUTF8(target[:min(len(target), maxTargetBytes)], "?"),
			})
		}
		// Anyone could fill the log with visits to a public port.
		reads, made := strings.HasPrefix(method, "Get") || strings.HasPrefix(method, "List") || c.KeyId == "public", ""
		if !reads {
			defer time.AfterFunc(auditStartAfter, func() { log(target, "STARTED") }).Stop()
		}
		switch call.First.(type) {
		case *airlockv1.CreateSandboxRequest:
			call.Overhear = overhearID(new(airlockv1.Sandbox), &made)
		case *airlockv1.CreateKeyRequest, *airlockv1.CreateTokenRequest, *airlockv1.RevokeKeyRequest:
			call.Overhear = overhearID(new(airlockv1.Key), &made)
		}
		err = publicError(ctx, method, next(ctx, call))
		if end(err); !reads || apierr.Forbidden.Has(err) {
			log(cmp.Or(made, target), telemetry.Outcome(err))
		}
		return err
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

func (a *auditor) add(e *airlockv1.AuditEntry) {
	a.mu.Lock()
	defer a.mu.Unlock()
	if a.skipped > 0 && a.put(&airlockv1.AuditEntry{Time: e.Time, Outcome: "SKIPPED", Target: strconv.Itoa(a.skipped)}) {
		a.skipped = 0
	}
	if !a.put(e) {
		a.skipped++
	}
}

func (a *auditor) put(e *airlockv1.AuditEntry) bool {
	a.sequence = max(a.sequence+1, time.Now().UnixMicro())
	return a.queue.Add(&fleetv1.AppendAuditRequest_Entry{Sequence: a.sequence, Gateway: a.gateway, Entry: e})
}
