package simulation

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"slices"
	"strings"
	"testing/synctest"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/airlock/airlock/pkg/api/airlockv1"
)

// row is what the checks read of a sandbox.
type row struct {
	ID, Tenant, State, Worker string
	Generation                int64
	Past                      []int64
	Epoch                     int32
	Allow                     []string
	Failure                   string
	// DiskWorker and DiskGeneration name its kept disk. HasDisk is also set if that is in the store.
	DiskWorker     string
	DiskGeneration int64
	HasDisk        bool
	// Unfinished is set while a capture or a resume is still owed.
	Unfinished bool
}

const selectRows = `SELECT id, tenant_id, state::text, worker, generation, past_generations, epoch, allow_rules, failure_reason,
	disk_worker, disk_generation, disk_generation > 0 OR disk_stored,
	capture_id IS NOT NULL OR (wants_resume OR restart_due_time IS NOT NULL) AND problem IS NULL FROM sandboxes `

func (f *fleet) row(id string) row {
	return readRows(f, pgx.RowToStructByPos[row], selectRows+"WHERE id = $1", id)[0]
}

func (f *fleet) rows() map[string]row {
	all := map[string]row{}
	for _, r := range readRows(f, pgx.RowToStructByPos[row], selectRows) {
		all[r.ID] = r
	}
	return all
}

// selectMiscounts lists what does not add up. A move or a recovery resumes a sandbox
// whatever the quota, so each that was moved may exceed it.
const selectMiscounts = `
SELECT format('worker %s counts %s sandboxes of %s, and has %s', name, used_sandboxes, w.sandboxes, held.count)
FROM workers w, LATERAL (
    SELECT count(*), coalesce(sum(cpus), 0) AS cpus, coalesce(sum(memory_mib), 0) AS memory
    FROM sandboxes WHERE worker = w.name AND placed(state)) held
WHERE (used_sandboxes, used_cpus, used_memory_mib) <> (held.count, held.cpus, held.memory)
    OR held.count > w.sandboxes OR held.cpus > w.cpus OR held.memory > w.memory_mib
UNION ALL
SELECT format('tenant %s has %s sandboxes and %s vCPUs, which is over its quota', t.id, has.count, has.cpus)
FROM tenants t, LATERAL (
    SELECT count(*), sum(cpus) FILTER (
        WHERE placed(state) AND recovered_from IS NULL AND id NOT IN (SELECT sandbox_id FROM events WHERE moving)) AS cpus
    FROM sandboxes WHERE tenant_id = t.id AND state <> 'deleted') has
WHERE has.count > t.max_sandboxes OR has.cpus > t.max_cpus
UNION ALL
SELECT format('one create has made %s', array_agg(id)) FROM sandboxes
WHERE state <> 'deleted' AND labels->>'call' <> '' GROUP BY labels->>'call' HAVING count(*) > 1`

// checkStep holds at every instant, whatever is broken. That no sandbox runs twice, and
// that none loses a write, the model checks as it happens.
func (f *fleet) checkStep() {
	synctest.Wait()
	miscounts := column[string](f, selectMiscounts)
	rows := f.rows()
	stored := f.readSnapshots()
	f.readVolume()
	f.with(func() {
		for _, miscount := range miscounts {
			f.fail("miscounted: %s", miscount)
		}
		f.checkPromises(rows, stored)
		f.checkVMsAreKnown(rows)
	})
	if panics := f.logged("recovered from a panic"); len(panics) > 0 && !f.expectPanics {
		f.with(func() { f.fail("%s", panics[0]) })
	}
	f.stopIfFailed()
}

// checkPromises needs f.mu.
func (f *fleet) checkPromises(rows map[string]row, stored map[string]string) {
	for _, s := range f.model.created {
		switch r := rows[s.id]; {
		case r.State == "" || r.State == "deleting" || r.State == "deleted":
			f.fail("lost sandbox: %s is %q, and no one deleted it", s.id, r.State)
		case r.State == "failed" && !r.HasDisk && s.active != nil:
			f.fail("lost disk: %s has failed (%s), and no fault has taken its disk", s.id, r.Failure)
		case r.State == "failed" && !s.crashed && !s.restarted:
			f.fail("lost sandbox: %s has failed (%s), and no fault ended its VM", s.id, r.Failure)
		case ruleNumber(r.Allow) < s.rule:
			f.fail("lost rules: %s has %v, and rule %d was acknowledged", s.id, r.Allow, s.rule)
		}
	}
	for id, want := range f.model.snapshots {
		if got, ok := stored[id]; !ok || got != want {
			f.fail("lost snapshot: %s has %q, and had %q", id, got, want)
		}
	}
}

// checkVMsAreKnown needs f.mu. A VM that the record never gave out would be kept for ever.
func (f *fleet) checkVMsAreKnown(rows map[string]row) {
	for _, h := range f.hosts {
		for v := range h.vms {
			if r := rows[v.ID]; v.owner != nil && v.Generation != r.Generation && !slices.Contains(r.Past, v.Generation) {
				f.fail("left behind: %s is not on record", v)
			}
		}
	}
}

// readSnapshots gives the writes of each snapshot that the store has. It fails the test
// if the store lacks any capture that the record needs.
func (f *fleet) readSnapshots() map[string]string {
	type capture struct{ Snapshot, Digest string }
	stored := map[string]string{}
	for _, c := range readRows(f, pgx.RowToStructByPos[capture], `
		SELECT coalesce(n.id, ''), i.digest FROM live_images i LEFT JOIN snapshots n ON n.image_id = i.id WHERE i.digest <> ''`) {
		m, err := f.space.GetManifest(context.Background(), c.Digest)
		if err != nil {
			f.with(func() { f.fail("lost capture: %v", err) })
			continue
		}
		stored[c.Snapshot] = writesOf(m)
	}
	return stored
}

// settle waits, with no fault in force, until the record and the machines agree.
func (f *fleet) settle() {
	f.with(func() {
		f.note("settling")
		f.weather = perfectBus
		for _, c := range f.schedulers {
			if c.process != nil {
				c.process.trap = nil
			}
		}
	})
	f.startAll()
	f.calls.Wait()
	for _, h := range f.hosts {
		_, err := f.client.UndrainWorker(as("default"), &airlockv1.UndrainWorkerRequest{Name: h.name})
		check(f.t, err)
	}
	f.await("the record and the machines agree", func() string {
		synctest.Wait()
		if why := f.unreadyWorker(); why != "" {
			return why
		}
		rows := f.rows()
		return locked(f, func() string { return f.disagreement(rows) })
	})
	f.checkStep()
}

func (f *fleet) unreadyWorker() string {
	resp, err := f.client.ListWorkers(as("default"), &airlockv1.ListWorkersRequest{})
	if err != nil || len(resp.Workers) < len(f.hosts) {
		return fmt.Sprint("the workers are ", resp, err)
	}
	for _, w := range resp.Workers {
		if w.State != airlockv1.Worker_READY || len(w.UnknownSandboxes) > 0 {
			return fmt.Sprint("a worker is ", w)
		}
	}
	return ""
}

// disagreement needs f.mu.
func (f *fleet) disagreement(rows map[string]row) string {
	hasVM := map[string]bool{}
	for _, h := range f.hosts {
		sandboxes, disks := 0, 0
		for v := range h.vms {
			if v.owner == nil {
				continue
			}
			r := rows[v.ID]
			if r.DiskWorker == h.name && r.DiskGeneration == v.Generation && v.life.Err() != nil {
				disks++
				continue
			}
			wanted := r.Worker == h.name && r.Generation == v.Generation && v.life.Err() == nil
			switch policy := h.egress.letsOut(v); {
			case !wanted, r.State != "running" && r.State != "paused":
				return fmt.Sprintf("left behind: %s, of a sandbox that is %s on %s", v, r.State, r.Worker)
			case v.paused != (r.State == "paused"):
				return fmt.Sprintf("%s is not %s", v, r.State)
			case r.State == "running" && (policy == nil || !slices.Equal(policy.Rules.GetAllow(), r.Allow)):
				return fmt.Sprintf("%s has the policy %v, and the record %v", v, policy, r.Allow)
			}
			hasVM[v.ID] = true
			sandboxes++
		}
		if vms := len(h.vms) - disks; vms > hostSandboxes || vms > sandboxes+1 || len(h.egress.served) != sandboxes {
			return fmt.Sprintf("left behind: %s has %d VMs and %d networks for %d sandboxes", h.name, len(h.vms),
				len(h.egress.served), sandboxes)
		}
	}
	for _, r := range rows {
		atRest := hasVM[r.ID] || r.State == "suspended" || r.State == "failed" || r.State == "deleted"
		if !atRest || r.Unfinished {
			return fmt.Sprintf("not at rest: %+v", r)
		}
	}
	return ""
}

// emptyAndCheck uses each sandbox once more, deletes everything, and sees that nothing is left.
func (f *fleet) emptyAndCheck() {
	f.settle()
	rows := slices.Collect(maps.Values(f.rows()))
	// Those on workers go first, which makes room for the others to resume in.
	slices.SortFunc(rows, func(a, b row) int { return cmp.Compare(onWorker(b), onWorker(a)) })
	for _, r := range rows {
		if r.State == "deleted" {
			continue
		}
		s := locked(f, func() *sandboxModel { return f.model.of(r.ID) })
		s.tenant = r.Tenant
		if s.promised && !s.doomed && r.State == "failed" && r.HasDisk {
			f.await(r.ID+" restarts", func() string { return describeError(f.restart(s, 0)) })
		}
		if s.promised && !s.doomed && (r.State != "failed" || r.HasDisk) {
			f.await(r.ID+" takes a write", func() string { return describeError(f.write(as(s.tenant), 0, s)) })
		}
		check(f.t, f.delete(s, 0))
	}
	f.with(func() { clear(f.model.snapshots) })
	for _, tenant := range tenants {
		for _, id := range column[string](f, "SELECT id FROM snapshots WHERE tenant_id = $1 AND kind = 'asked'", tenant) {
			_, err := f.client.DeleteSnapshot(as(tenant), &airlockv1.DeleteSnapshotRequest{Id: id})
			check(f.t, err)
		}
	}
	_, err := f.client.DeleteVolume(as(volumeTenant), &airlockv1.DeleteVolumeRequest{Id: volumeName})
	check(f.t, err)
	f.setPool(0)
	f.settle()

	// The snapshots of forks that were cut short go after some hours, which pass quickly with nothing running.
	f.with(func() {
		for _, c := range f.schedulers {
			c.kill()
		}
		for _, h := range f.hosts {
			h.killWorker()
		}
	})
	time.Sleep(4 * time.Hour)
	f.startAll()
	f.await("nothing is left behind", f.leftovers)
}

func onWorker(r row) int {
	if r.State == "running" || r.State == "paused" {
		return 1
	}
	return 0
}

func describeError(err error) string {
	if err == nil {
		return ""
	}
	return err.Error()
}

func (f *fleet) leftovers() string {
	left := column[string](f, `
		SELECT 'sandbox ' || id FROM sandboxes WHERE state <> 'deleted'
		UNION ALL SELECT 'snapshot ' || id FROM snapshots
		UNION ALL SELECT 'capture ' || id FROM images WHERE digest <> '' OR problem IS NULL
		UNION ALL SELECT 'room on ' || name FROM workers WHERE used_sandboxes + used_cpus + used_memory_mib > 0`)
	objects := slices.Sorted(maps.Keys(maps.Collect(f.store.List(context.Background(), "")))) // It never fails.
	left = append(left, objects...)
	f.with(func() {
		for _, h := range f.hosts {
			if len(h.vms)+len(h.cache)+len(h.egress.served) > 0 {
				left = append(left, fmt.Sprintf("%d VMs, %d snapshots and %d networks on %s", len(h.vms), len(h.cache),
					len(h.egress.served), h.name))
			}
		}
	})
	return strings.Join(left, ", ")
}
