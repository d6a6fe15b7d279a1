package scheduler

import (
	"bytes"
	"cmp"
	"context"
	"crypto/rand"
	"encoding/json"
	"errors"
	"strings"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/apierr"
	"github.com/airlock/airlock/pkg/rawtext"
	"github.com/airlock/airlock/pkg/record"
	"github.com/airlock/airlock/pkg/rpcmeta"
	"github.com/airlock/airlock/pkg/shape"
	"github.com/airlock/airlock/services/scheduler/internal/db"
)

const (
	idLength = 20
	// maxPlacementTries bounds the workers that one create asks the database about.
	maxPlacementTries = 8
)

type sized interface {
	GetTemplate() string
	GetCpus() int32
	GetMemoryMib() int32
	GetDiskMib() int32
}

// shapeOf fills in the defaults. The gateway has refused an explicit zero.
func shapeOf(req sized) shape.Shape {
	d := shape.Default
	return shape.Shape{
		Template: cmp.Or(req.GetTemplate(), d.Template), CPUs: cmp.Or(req.GetCpus(), d.CPUs),
		MemoryMiB: cmp.Or(req.GetMemoryMib(), d.MemoryMiB), DiskMiB: cmp.Or(req.GetDiskMib(), d.DiskMiB),
	}
}

func (s *scheduler) CreateSandbox(ctx context.Context, req *airlockv1.CreateSandboxRequest) (*airlockv1.Sandbox, error) {
	params, err := newSandbox(ctx, req)
	if err != nil {
		return nil, err
	}
	var row db.Sandbox
	if err = checkSecrets(ctx, s.db, params.TenantID, req.Secrets); err == nil {
		row, err = s.place(ctx, params, shapeOf(req))
	}
	// Whatever went wrong, a first try with this key may have gone right.
	if err != nil && params.IdempotencyKey != "" {
		if earlier, lookup := s.createdBy(ctx, params); !errors.Is(lookup, pgx.ErrNoRows) {
			row, err = earlier, lookup
		}
	}
	if err == nil && row.State == db.SandboxStateCreating {
		row, err = await(ctx, s.startSandbox(row))
	}
	switch {
	case err != nil:
		return nil, err
	case row.State == db.SandboxStateDeleted && row.FailureReason == reasonNoAnswer:
		return nil, apierr.Unavailable.New("the sandbox was not started: %s; try again", row.FailureReason)
	case row.State == db.SandboxStateDeleted && row.FailureReason != "":
		return nil, apierr.StartFailed.New("the sandbox did not start, and nothing of it is left: %s", row.FailureReason)
	case row.State == db.SandboxStateDeleted, row.State == db.SandboxStateDeleting:
		return nil, apierr.NoSandbox.New("this request created sandbox %s, which has since been deleted; use a new idempotency key for another", row.ID)
	}
	return toProto(row)
}

func newSandbox(ctx context.Context, req *airlockv1.CreateSandboxRequest) (p db.SandboxInsertParams, err error) {
	if _, err := rawtext.DecodeEnv(req.Env); err != nil {
		return p, apierr.Invalid.New("env: %v", err)
	}
	if err := checkExpireAction(req.ExpireAction); err != nil {
		return p, err
	}
	sh := shapeOf(req)
	p = db.SandboxInsertParams{
		ID: strings.ToLower(rand.Text()[:idLength]), TenantID: rpcmeta.Get(ctx, rpcmeta.Tenant),
		IdempotencyKey: rpcmeta.Get(ctx, rpcmeta.IdempotencyKey), Fingerprint: rpcmeta.Fingerprint(req),
		Template: sh.Template, Cpus: sh.CPUs, MemoryMib: sh.MemoryMiB, DiskMib: sh.DiskMiB,
		Env: encodeMap(req.Env), Labels: encodeMap(req.Labels), WakeOnUse: req.WakeOnUse == nil || *req.WakeOnUse,
	}
	for variable := range req.Secrets {
		if _, clash := req.Env[variable]; clash {
			return p, apierr.Invalid.New("the variable %q is given both a value and a secret", variable)
		}
	}
	p.Secrets = encodeMap(req.Secrets)
	if p.AllowRules, p.DenyRules, err = spellRules(req.Egress); err != nil {
		return p, err
	}
	if req.Ttl != nil {
		p.ExpireTime = new(time.Now().Add(req.Ttl.AsDuration()))
	}
	return p, nil
}

func checkExpireAction(action airlockv1.Sandbox_ExpireAction) error {
	if action == airlockv1.Sandbox_SUSPEND {
		return apierr.Invalid.New("expire_action: this server cannot suspend sandboxes; use DELETE")
	}
	return nil
}

func encodeMap(m map[string]string) []byte {
	if m == nil {
		return []byte("{}")
	}
	data, _ := json.Marshal(m) // Strings always marshal.
	return data
}

// place records the sandbox on the best worker that has room, in one statement.
func (s *scheduler) place(ctx context.Context, p db.SandboxInsertParams, sh shape.Shape) (db.Sandbox, error) {
	candidates, err := s.fleet.candidates(ctx, sh)
	if err != nil {
		return db.Sandbox{}, err
	}
	for _, c := range candidates[:min(len(candidates), maxPlacementTries)] {
		p.Worker, p.Vmm, p.Emulated = c.name, c.vmm, c.emulated
		row, err := s.db.SandboxInsert(ctx, p)
		if err == nil {
			s.fleet.placed(c.name, sh)
		}
		if !violates(err, "worker_capacity") {
			return row, err
		}
	}
	return db.Sandbox{}, apierr.NoCapacity.New(
		"no worker has room for %d vCPUs and %d MiB of memory; delete a sandbox, ask for a smaller one, or try again later", sh.CPUs, sh.MemoryMiB)
}

func (s *scheduler) createdBy(ctx context.Context, p db.SandboxInsertParams) (db.Sandbox, error) {
	key, err := s.db.IdempotencyKeyGet(ctx, db.IdempotencyKeyGetParams{TenantID: p.TenantID, Key: p.IdempotencyKey})
	if err != nil {
		return db.Sandbox{}, err
	}
	if !bytes.Equal(key.Fingerprint, p.Fingerprint) || key.SandboxID == nil {
		return db.Sandbox{}, record.KeyReused(key.Key)
	}
	return s.db.SandboxGet(ctx, db.SandboxGetParams{ID: *key.SandboxID, TenantID: p.TenantID})
}
