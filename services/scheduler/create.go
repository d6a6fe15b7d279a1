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
	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/apierr"
	"github.com/airlock/airlock/pkg/rawtext"
	"github.com/airlock/airlock/pkg/record"
	"github.com/airlock/airlock/pkg/rpcmeta"
	"github.com/airlock/airlock/pkg/shape"
	"github.com/airlock/airlock/pkg/telemetry"
	"github.com/airlock/airlock/services/scheduler/internal/db"
	"github.com/airlock/airlock/services/scheduler/internal/lifecycle"
)

const (
	idLength = 20

	defaultIdlePause       = 5 * time.Minute
	defaultIdleSuspend     = 30 * time.Minute
	defaultCheckpointsKept = 3
	minCheckpointInterval  = 5 * time.Second
)

type sized interface {
	GetTemplate() string
	GetCpus() int32
	GetMemoryMib() int32
	GetDiskMib() int32
}

// shapeOf fills in the defaults. The gateway has refused an explicit zero.
func shapeOf(req sized) shape.Shape {
	sh := resize(shape.Default, req)
	sh.Template = cmp.Or(req.GetTemplate(), sh.Template)
	return sh
}

func resize(sh shape.Shape, req sized) shape.Shape {
	sh.CPUs, sh.MemoryMiB, sh.DiskMiB = cmp.Or(req.GetCpus(), sh.CPUs), cmp.Or(req.GetMemoryMib(), sh.MemoryMiB), cmp.Or(req.GetDiskMib(), sh.DiskMiB)
	return sh
}

func shapeOfRow(row db.Sandbox) shape.Shape {
	return shape.Shape{Template: row.Template, CPUs: row.Cpus, MemoryMiB: row.MemoryMib, DiskMiB: row.DiskMib}
}

func shapeOfImage(i db.Image) shape.Shape {
	return shape.Shape{Template: i.Template, CPUs: i.Cpus, MemoryMiB: i.MemoryMib, DiskMiB: i.DiskMib}
}

func (s *scheduler) CreateSandbox(ctx context.Context, req *airlockv1.CreateSandboxRequest) (*airlockv1.Sandbox, error) {
	var row db.Sandbox
	params, n, err := s.planCreate(ctx, req)
	if err == nil {
		row, err = s.place(telemetry.WithSandbox(ctx, params.ID), params, n)
	}
	// Whatever went wrong, a first try with this key may have gone right.
	if key := rpcmeta.Get(ctx, rpcmeta.IdempotencyKey); err != nil && key != "" {
		if earlier, lookup := s.createdBy(ctx, key, req); !errors.Is(lookup, pgx.ErrNoRows) {
			row, err = earlier, lookup
		}
	}
	return s.created(ctx, row, err)
}

// created waits for a sandbox that has been recorded.
func (s *scheduler) created(ctx context.Context, row db.Sandbox, err error) (*airlockv1.Sandbox, error) {
	if err == nil && row.State == lifecycle.Creating {
		row, err = s.drive(ctx, row).await(ctx)
	}
	if err == nil && lifecycle.Gone(row.State) {
		err = cmp.Or(apierr.FromProblem(decodeProblem(row.Problem)),
			apierr.NoSandbox.New("this request created sandbox %s, which has since been deleted; use a new idempotency key for another", row.ID))
	}
	return answer(row, err)
}

func newSandbox(ctx context.Context, req *airlockv1.CreateSandboxRequest) (p db.SandboxInsertParams, err error) {
	if _, err := rawtext.DecodeEnv(req.Env); err != nil {
		return p, apierr.Invalid.New("env: %v", err)
	}
	sh := shapeOf(req)
	p = db.SandboxInsertParams{
		ID: strings.ToLower(rand.Text()[:idLength]), TenantID: rpcmeta.Get(ctx, rpcmeta.Tenant),
		IdempotencyKey: rpcmeta.Get(ctx, rpcmeta.IdempotencyKey),
		Template:       sh.Template, Cpus: sh.CPUs, MemoryMib: sh.MemoryMiB, DiskMib: sh.DiskMiB,
		Env: encodeMap(req.Env), Labels: encodeMap(req.Labels), WakeOnUse: req.WakeOnUse == nil || *req.WakeOnUse,
		IdlePauseMillis: millis(req.IdlePause, defaultIdlePause), IdleSuspendMillis: millis(req.IdleSuspend, defaultIdleSuspend),
		CheckpointsKept: cmp.Or(req.CheckpointsKept, defaultCheckpointsKept), ExpireSuspends: req.ExpireAction == airlockv1.Sandbox_SUSPEND,
	}
	if p.CheckpointMillis, err = checkpointMillis(req.CheckpointInterval); err != nil {
		return p, err
	}
	for variable := range req.Secrets {
		if _, clash := req.Env[variable]; clash {
			return p, apierr.Invalid.New("the variable %q is given both a value and a secret", variable)
		}
	}
	p.Secrets = encodeMap(req.Secrets)
	if p.PublicPorts, err = checkPorts(req.PublicPorts); err != nil {
		return p, err
	}
	if p.AllowRules, p.DenyRules, err = spellRules(req.Egress); err != nil {
		return p, err
	}
	if req.Ttl != nil {
		p.ExpireTime = new(time.Now().Add(req.Ttl.AsDuration()))
	}
	return p, nil
}

// millis is a duration as it is stored, where zero means never.
func millis(d *durationpb.Duration, unset time.Duration) int64 {
	if d == nil {
		return unset.Milliseconds()
	}
	return (d.AsDuration() + time.Millisecond - 1).Milliseconds()
}

func checkpointMillis(d *durationpb.Duration) (int64, error) {
	if interval := d.AsDuration(); interval != 0 && interval < minCheckpointInterval {
		return 0, apierr.Invalid.New("checkpoint_interval: want at least %s, or zero for no checkpoints", minCheckpointInterval)
	}
	return millis(d, 0), nil
}

func encodeMap(m map[string]string) []byte {
	if m == nil {
		return []byte("{}")
	}
	data, _ := json.Marshal(m) // Strings always marshal.
	return data
}

func (s *scheduler) createdBy(ctx context.Context, idempotencyKey string, req *airlockv1.CreateSandboxRequest) (db.Sandbox, error) {
	tenant := rpcmeta.Get(ctx, rpcmeta.Tenant)
	key, err := s.db.IdempotencyKeyGet(ctx, db.IdempotencyKeyGetParams{TenantID: tenant, Key: idempotencyKey})
	if err != nil {
		return db.Sandbox{}, err
	}
	if !bytes.Equal(key.Fingerprint, rpcmeta.Fingerprint(req)) || key.SandboxID == nil {
		return db.Sandbox{}, record.KeyReused(key.Key)
	}
	return s.db.SandboxGet(ctx, db.SandboxGetParams{ID: *key.SandboxID, TenantID: tenant})
}
