package sandboxes

import (
	"context"
	"encoding/json"
	"slices"
	"strings"
	"time"

	"github.com/airlock/airlock/services/scheduler/internal/database"
	"github.com/airlock/airlock/services/scheduler/internal/db"
)

// bursts groups the two statements of a create with those of other creates.
type bursts struct {
	inserts  database.Grouper[db.SandboxInsertParams, db.Sandbox]
	finishes database.Grouper[db.Sandbox, db.Sandbox]
}

func newBursts(r records) *bursts {
	b := new(bursts)
	b.inserts.One = r.db.SandboxInsert
	b.inserts.Many = r.insertAlike
	b.finishes.One = r.finish
	b.finishes.Many = r.finishCreates
	return b
}

// insert groups a row with those that differ from it only in the columns that insertAlike takes for each.
func (b *bursts) insert(ctx context.Context, p db.SandboxInsertParams) (db.Sandbox, error) {
	shared := p
	shared.ID, shared.Name, shared.Worker = "", "", ""
	shared.Env, shared.Labels = nil, nil
	shared.IdempotencyKey, shared.Fingerprint = "", nil
	shared.ExpireTime = nil
	key, err := json.Marshal(shared)
	if err != nil {
		return db.Sandbox{}, err
	}
	return b.inserts.Do(ctx, string(key), p)
}

// finish records that a sandbox has started from its template.
func (b *bursts) finish(ctx context.Context, row db.Sandbox) (db.Sandbox, error) {
	return b.finishes.Do(ctx, row.TenantID, row)
}

// insertAlike inserts all or none. After a refusal each tries alone, and so gets its own error.
func (r records) insertAlike(ctx context.Context, all []db.SandboxInsertParams) ([]*db.Sandbox, error) {
	p := paramsOfAlike(all[0])
	// Each row locks its worker's. Taking those in one order keeps two statements from deadlocking on them.
	byWorker := func(a, b db.SandboxInsertParams) int { return strings.Compare(a.Worker, b.Worker) }
	for _, one := range slices.SortedFunc(slices.Values(all), byWorker) {
		p.Ids = append(p.Ids, one.ID)
		p.Names = append(p.Names, one.Name)
		p.Workers = append(p.Workers, one.Worker)
		p.Envs = append(p.Envs, one.Env)
		p.Labels = append(p.Labels, one.Labels)
		p.IdempotencyKeys = append(p.IdempotencyKeys, one.IdempotencyKey)
		p.Fingerprints = append(p.Fingerprints, one.Fingerprint)
		var expires time.Time
		if one.ExpireTime != nil {
			expires = *one.ExpireTime
		}
		p.ExpireTimes = append(p.ExpireTimes, expires)
	}
	rows, err := r.db.SandboxInsertAlike(ctx, p)
	if database.IsRefusal(err) {
		return nil, nil
	}
	return inOrderOf(all, func(p db.SandboxInsertParams) string { return p.ID }, rows), err
}

func paramsOfAlike(p db.SandboxInsertParams) db.SandboxInsertAlikeParams {
	return db.SandboxInsertAlikeParams{
		TenantID:          p.TenantID,
		Template:          p.Template,
		Cpus:              p.Cpus,
		MemoryMib:         p.MemoryMib,
		DiskMib:           p.DiskMib,
		Vmm:               p.Vmm,
		Emulated:          p.Emulated,
		WakeOnUse:         p.WakeOnUse,
		AllowRules:        p.AllowRules,
		DenyRules:         p.DenyRules,
		Secrets:           p.Secrets,
		LoadingCaptureID:  p.LoadingCaptureID,
		FromDisk:          p.FromDisk,
		CheckpointMillis:  p.CheckpointMillis,
		CheckpointsKept:   p.CheckpointsKept,
		IdlePauseMillis:   p.IdlePauseMillis,
		IdleSuspendMillis: p.IdleSuspendMillis,
		ExpireSuspends:    p.ExpireSuspends,
		FromSnapshot:      p.FromSnapshot,
		ParentID:          p.ParentID,
		TemplateDigest:    p.TemplateDigest,
		PublicPorts:       p.PublicPorts,
		ExpireDiskOnly:    p.ExpireDiskOnly,
		KeptCaptureIDs:    p.KeptCaptureIDs,
		AutoRestart:       p.AutoRestart,
		Helper:            p.Helper,
		Ask:               p.Ask,
		Ancestors:         p.Ancestors,
	}
}

// finishCreates passes over the rows that are locked, or that something else has changed.
func (r records) finishCreates(ctx context.Context, all []db.Sandbox) ([]*db.Sandbox, error) {
	var p db.SandboxFinishCreatesParams
	for _, row := range all {
		p.Ids = append(p.Ids, row.ID)
		p.Steps = append(p.Steps, row.Step)
		p.Generations = append(p.Generations, row.Generation)
		p.PoolHits = append(p.PoolHits, row.PoolHit)
		p.TemplateDigests = append(p.TemplateDigests, row.TemplateDigest)
	}
	rows, err := r.db.Replanned().SandboxFinishCreates(ctx, p)
	if database.IsRefusal(err) {
		return nil, nil
	}
	return inOrderOf(all, func(row db.Sandbox) string { return row.ID }, rows), err
}

// inOrderOf gives the row for each of the writes, or nil.
func inOrderOf[In any](writes []In, id func(In) string, rows []db.Sandbox) []*db.Sandbox {
	byID := make(map[string]*db.Sandbox, len(rows))
	for i := range rows {
		byID[rows[i].ID] = &rows[i]
	}
	ordered := make([]*db.Sandbox, len(writes))
	for i, w := range writes {
		ordered[i] = byID[id(w)]
	}
	return ordered
}
