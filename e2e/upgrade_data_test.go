package e2e

import (
	"encoding/json"
	"os"
	"path/filepath"
	"reflect"
	"slices"
	"strings"

	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/apierr"
)

// callWithSecret gets 200 from TestUpgrade's mock host only if the secret's value arrives there.
const callWithSecret = `-H "Authorization: $API" https://api.test/private`

// releaseData is what a tenant has stored with a release. Every CLI command here is the release's own.
type releaseData struct {
	operator, tenant *stack
	// bin has the release's programs.
	bin string

	running, paused, suspended *box
	// checksum is that of a file in the running sandbox and in its snapshot.
	checksum       string
	templateDigest string
	revokedKey     string
	records        []record
}

// record is what a CLI command printed, as JSON, before the upgrade.
type record struct {
	caller *stack
	args   []string
	items  []map[string]any
}

func storeWithRelease(s *stack, bin string) *releaseData {
	d := &releaseData{operator: s.as(s.Access.APIKey), bin: bin}
	d.operator.UsePrograms(bin)
	d.operator.ok("tenant", "create", "acme", "--sandboxes", "20", "--memory", "16G")
	d.tenant = s.as(d.operator.ok("key", "create", "--tenant", "acme", "--name", "ci"))
	d.tenant.UsePrograms(bin)
	d.revokedKey = d.operator.ok("key", "create", "--tenant", "acme", "--name", "revoked")
	d.operator.ok("key", "revoke", d.revokedKey)
	d.tenant.setSecret("API", value, "--host", "api.test")
	d.templateDigest = d.buildTemplate("app:stable", "released")

	d.running = d.create("--secret", "API", "--env", "KEPT=yes", "--label", "job=7",
		"--allow", "other.test", "--ttl", "1h")
	d.running.withMind().tell("a", "a")
	d.checksum = d.running.sh("head -c 3M /dev/urandom >/root/data; sha256sum /root/data")
	d.running.wantCurl(callWithSecret, "200")
	d.tenant.ok("snapshot", "create", d.running.Id, "--name", "saved")
	d.running.tell("b", "ab")

	d.paused = d.create().withMind()
	d.paused.tell("p", "p")
	d.tenant.ok("pause", d.paused.Id)

	d.suspended = d.create("--template", "app:stable", "--secret", "API").withMind()
	d.suspended.tell("s", "s")
	d.tenant.ok("suspend", d.suspended.Id)

	d.running.logLines("api.test")
	d.note(d.tenant, "ls")
	d.note(d.tenant, "snapshot", "ls")
	d.note(d.tenant, "template", "ls")
	d.note(d.tenant, "template", "builds")
	d.note(d.tenant, "secret", "ls")
	d.note(d.tenant, "events", d.suspended.Id)
	d.note(d.operator, "tenant", "ls")
	d.note(d.operator, "key", "ls")
	d.note(d.operator, "audit", "--tenant", "acme", "-n", "0")
	return d
}

// create makes a sandbox that no idle rule pauses, however slow the test is.
func (d *releaseData) create(flags ...string) *box {
	d.tenant.t.Helper()
	id := d.tenant.ok(append([]string{"create", "--idle-pause", "never"}, flags...)...)
	return d.tenant.own(&airlockv1.Sandbox{Id: id})
}

func (d *releaseData) buildTemplate(name, word string) (digest string) {
	d.tenant.t.Helper()
	dir := files(d.tenant.t, "Dockerfile", "FROM base\nENV WORD="+word+"\nRUN echo $WORD >/built\n")
	digest, _ = d.tenant.build(name, "--dockerfile", dir)
	return digest
}

func (d *releaseData) note(caller *stack, args ...string) {
	caller.t.Helper()
	items := listedBy(caller, args)
	if len(items) == 0 {
		caller.t.Fatalf("airlock %q lists nothing to compare after the upgrade", args)
	}
	d.records = append(d.records, record{caller, args, items})
}

// listedBy runs a listing command, and leaves out what an upgrade may change.
func listedBy(caller *stack, args []string) (items []map[string]any) {
	caller.t.Helper()
	printed := caller.ok(slices.Concat(args, []string{"--json"})...)
	check(caller.t, json.Unmarshal([]byte(printed), &items))
	for _, item := range items {
		delete(item, "usage")
		if args[0] == "ls" {
			// `airlock down` suspends sandboxes, which takes them off their worker.
			delete(item, "state")
			delete(item, "worker")
		}
	}
	// The built-in template belongs to the programs.
	return slices.DeleteFunc(items, func(item map[string]any) bool { return item["name"] == "base" })
}

// awaitSecretInjected rides out the restart of any one service on the way to the mock host.
func (d *releaseData) awaitSecretInjected() {
	d.tenant.t.Helper()
	eventually(d.tenant.t, "the running sandbox's secret reaches its host", func() bool {
		resp, err := d.running.try(&airlockv1.ExecRequest{Command: "curl -sf -m 20 " + callWithSecret})
		return err == nil && resp.ExitCode == 0
	})
}

// moveThroughTheStore restores the snapshot, and suspends and wakes the result.
func (d *releaseData) moveThroughTheStore() {
	b := d.create("--from", "saved")
	d.tenant.ok("suspend", b.Id)
	b.tell("x", "ax")
	d.tenant.ok("rm", b.Id)
}

// hasFieldsOf allows for fields that the release did not have.
func hasFieldsOf(now, released map[string]any) bool {
	for name, value := range released {
		if present, ok := now[name]; !ok || !reflect.DeepEqual(present, value) {
			return false
		}
	}
	return true
}

// wantOldGuestsToRestart boots the disks of VMs that the release has started. Those are plain files
// where the worker has adopted the VM.
func (d *releaseData) wantOldGuestsToRestart() {
	b, today := d.paused, d.tenant.as(d.tenant.Access.APIKey) // The release's CLI lacks these commands.
	today.fails([]string{"diff", b.Id}, "airlock restart")
	today.ok("restart", b.Id)
	contains(today.t, "its changes", today.ok("diff", b.Id), "A /root/heard")
	today.fails([]string{"resize", b.Id, "--disk", "9G"}, "cannot grow")
	b.suspend()
	b.want("cat /root/heard", "pq")
}

// wantWhole checks all that storeWithRelease stored.
func (d *releaseData) wantWhole() {
	t := d.tenant.t
	for _, r := range d.records {
		now := listedBy(r.caller, r.args)
		for _, item := range r.items {
			if !slices.ContainsFunc(now, func(other map[string]any) bool { return hasFieldsOf(other, item) }) {
				t.Errorf("airlock %q no longer lists\n%s\nIt lists\n%s", r.args, jsonOf(t, item), jsonOf(t, now))
			}
		}
	}
	d.running.logLines("api.test")
	refused := d.tenant.http("GET", "/v1/sandboxes", "", "Authorization", "Bearer "+d.revokedKey)
	equal(t, "the revoked key", refused.status, 401)

	d.tenant.wantPolledWatch(d.running.Id)
	d.running.tell("c", "abc")
	d.running.want("sha256sum /root/data; echo $KEPT", d.checksum+"\nyes")
	d.running.wantCurl(callWithSecret, "200", "https://other.test/", "200")
	d.paused.tell("q", "pq")
	equal(t, "a sandbox with no rules reaches a host", d.paused.curl("https://other.test/") == "200", false)

	equal(t, "the suspended sandbox", d.suspended.state(), airlockv1.Sandbox_SUSPENDED)
	d.suspended.tell("t", "st")
	d.suspended.want("cat /built", "released")
	d.suspended.wantCurl(callWithSecret, "200")

	restored := d.create("--from", "saved")
	restored.tell("r", "ar")
	restored.want("sha256sum /root/data", d.checksum)

	fresh := d.create("--template", "app:stable", "--secret", "API")
	equal(t, "the template's digest", must(fresh.get())(t).TemplateDigest, d.templateDigest)
	fresh.want("echo $WORD; cat /built", "released\nreleased")
	fresh.wantCurl(callWithSecret, "200")

	// Today's worker must also be able to save a VM that the release's booted.
	d.tenant.ok("suspend", d.running.Id)
	d.running.tell("d", "abcd")
	d.wantOldGuestsToRestart()
	d.wantOldSnapshotsToTakeVolumes()
}

// wantOldSnapshotsToTakeVolumes boots one, since the release's guests have no spare drives.
func (d *releaseData) wantOldSnapshotsToTakeVolumes() {
	s := d.tenant
	must(s.Client.CreateVolume(s.ctx, &airlockv1.CreateVolumeRequest{Name: "data"}))(s.t)
	mounts := []*airlockv1.VolumeMount{{Volume: "data", Path: "/data"}}
	req := &airlockv1.CreateSandboxRequest{FromSnapshot: "saved", Volumes: mounts}
	_, err := s.Client.CreateSandbox(s.ctx, req)
	wantError(s.t, err, apierr.WrongState, "--boot-from-disk")
	req.BootFromDisk = true
	s.create(req).want("cp /root/data /data/; cmp /root/data /data/data && findmnt -no FSTYPE /data", "ext4")
}

// wantReleasedClientsToWork uses the release's Go example, and those of its commands that wantWhole does not.
func (d *releaseData) wantReleasedClientsToWork() {
	s, t := d.tenant, d.tenant.t
	equal(t, "the Go example", s.program(filepath.Join(d.bin, "example")), "42")
	equal(t, "run", s.cli("run", "--", "sh", "-c", "echo out; echo err >&2; exit 3"), result{"out\n", "err\n", 3})

	id := d.running.Id
	dir := files(t, "in", "copied")
	s.ok("cp", dir+"/in", id+":/root/in")
	s.ok("cp", id+":/root/in", dir+"/out")
	equal(t, "cp, in and out", string(must(os.ReadFile(dir+"/out"))(t)), "copied")

	child := s.own(&airlockv1.Sandbox{Id: s.ok("fork", id)})
	equal(t, "exec in a fork", s.ok("exec", child.Id, "--", "cat", "/root/in"), "copied")
	s.ok("rollback", id, "saved")
	d.running.tell("z", "az")

	d.buildTemplate("app:next", "upgraded")
	equal(t, "a new template", s.ok("run", "--template", "app:next", "--", "cat", "/built"), "upgraded")

	s.ok("snapshot", "rm", "saved")
	equal(t, "the removed snapshot is listed", strings.Contains(s.ok("snapshot", "ls"), "saved"), false)
	s.fails([]string{"get", "missing"}, "missing")
	contains(t, "worker ls", d.operator.ok("worker", "ls"), "ready")
}
