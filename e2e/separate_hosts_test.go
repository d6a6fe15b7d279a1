package e2e

import (
	"context"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/objects"
)

// site is a control host and two workers' machines, set up as docs/deploying.md says.
type site struct {
	*stack
	control computer
	workers map[string]computer
	// packages has today.deb and released.deb.
	packages string
}

// pack makes the .deb of a checkout's programs.
func pack(t *testing.T, checkout, bin, to string) {
	out := t.TempDir()
	cmd := exec.Command("tools/dist/package", bin, out)
	cmd.Dir = checkout
	made := finish(t, cmd)
	equal(t, made.stderr, made.status, 0)
	check(t, os.Rename(must(filepath.Glob(out + "/*.deb"))(t)[0], to))
}

func bootHost(t *testing.T, name string, number int, packages string) computer {
	flags := []string{
		"--volume", "/var/lib", "--volume", packages + ":/packages:ro",
		"--volume", os.Getenv("AIRLOCK_TEST_WEED") + ":/usr/local/bin/weed:ro",
	}
	// Without that word, systemd refuses a kernel with cgroup v1.
	c := startComputer(t, name, number, flags, "airlock-test-host", "/sbin/init", "SYSTEMD_CGROUP_ENABLE_LEGACY_FORCE=1")
	t.Cleanup(func() {
		if log, _ := c.try("journalctl --no-pager --lines 40"); t.Failed() {
			t.Logf("%s:\n%s\n%s", name, docker(t, "logs", name), log)
		}
	})
	c.awaitBoot()
	return c
}

func (c computer) awaitBoot() {
	c.t.Helper()
	eventually(c.t, c.name+" has booted", func() bool {
		state, _ := c.try("systemctl is-system-running")
		return state == "running" || state == "degraded"
	})
}

// startServers stands for an operator's own Postgres, NATS and store.
const startServers = `
pg_ctlcluster 17 main start
su postgres -c "psql -qc \"CREATE ROLE airlock LOGIN PASSWORD 'test'\" -c 'CREATE DATABASE airlock OWNER airlock'"
cd /root/fleet
systemd-run -d nats-server -c nats.conf --tls --tlscert nats.pem --tlskey nats.pem
echo '{"identities": [
  {"name": "writer", "credentials": [{"accessKey": "writer", "secretKey": "writer"}], "actions": ["Read", "Write", "List"]},
  {"name": "reader", "credentials": [{"accessKey": "reader", "secretKey": "reader"}], "actions": ["Read", "List"]}]}' >s3.json
mkdir /var/lib/store
systemd-run -d weed server -dir=/var/lib/store -ip=127.0.0.1 -ip.bind=127.0.0.1 -volume.max=0 -master.volumeSizeLimitMB=1024 \
	-s3 -s3.ip.bind=0.0.0.0 -s3.config=s3.json -s3.iam=false -s3.port.iceberg=0 -s3.cert.file=nats.pem -s3.key.file=nats.pem
until echo s3.bucket.list | weed shell | grep -q airlock; do echo s3.bucket.create -name airlock | weed shell; done
`

const giveFiles = `
install -d -m 700 -o airlock-scheduler /var/lib/airlock-scheduler
install -m 600 -o airlock-scheduler /root/fleet/authority.pem /var/lib/airlock-scheduler/
install -d -m 700 -o airlock-gateway /var/lib/airlock-gateway
install -m 600 -o airlock-gateway /root/fleet/gateway.pem /var/lib/airlock-gateway/
`

const storeURL = "s3://airlock?endpoint=https://" + machinePrefix + "10:8333"

// newSite installs a package everywhere. That of the release has no units for a fleet, so it gets those of its checkout.
func newSite(t *testing.T, deb string) *site {
	inSuite(t, "hosts")
	serveTheWitness(t)
	release := must(filepath.Abs("../.build/releases/" + releasedCommits(t)[0]))(t)
	s := &site{packages: t.TempDir(), workers: map[string]computer{}}
	pack(t, "..", os.Getenv("AIRLOCK_TEST_BIN"), s.packages+"/today.deb")
	pack(t, release, release+"/bin", s.packages+"/released.deb")
	s.control = bootHost(t, "control", 10, s.packages)
	for i, name := range []string{"w1", "w2"} {
		s.workers[name] = bootHost(t, name, 11+i, s.packages)
	}
	for _, c := range s.hosts() {
		c.sh("apt-get install -y --no-install-recommends /packages/" + deb)
		if deb == "released.deb" {
			docker(t, "cp", release+"/deployments/systemd", c.name+":/root/")
			c.sh(`cd /root/systemd; sed -i s,/usr/local/bin,/usr/bin, *.service
				cp airlock-worker.service airlock@.service /etc/systemd/system
				systemd-sysusers $PWD/airlock.sysusers; install -d -m 700 /etc/airlock`)
		}
	}
	s.control.sh(fmt.Sprintf("airlockd init /root/fleet --nats control,%s --gateway %[1]s", s.control.address))
	s.control.sh(startServers + giveFiles)
	root := s.control.sh("cat /root/fleet/ca.pem")
	for _, c := range s.hosts() {
		c.write("/etc/fleet-ca.pem", root)
		c.write("/etc/mock-ca.pem", string(mocks.RootPEM()))
		c.sh("chmod 644 /etc/*-ca.pem")
	}
	s.configure(deb == "today.deb")
	s.control.sh("systemctl enable --now airlock@scheduler airlock@broker airlock@builder airlock@gateway")
	s.stack = connectTo(t, s.control.address+":7700", root, s.control.sh("cat /root/fleet/operator.key"))
	for _, c := range s.workers {
		c.sh("systemctl enable --now airlock-worker")
	}
	s.awaitReadyWorkers(2)
	s.ok("pool", "set", "base", "0")
	return s
}

func (s *site) hosts() []computer { return []computer{s.control, s.workers["w1"], s.workers["w2"]} }

// configure writes the settings. The release's workers need a key that can write.
func (s *site) configure(today bool) {
	const (
		member = "AIRLOCK_SCHEDULER_ADDRESS=control:7701\nAIRLOCK_BROKER_ADDRESS=control:7702\n"
		fleet  = "AIRLOCK_NATS_URL=tls://control:4222\nAIRLOCK_BLOB_URL=" + storeURL + "\n" +
			"AWS_CA_BUNDLE=/etc/fleet-ca.pem\nAWS_EC2_METADATA_DISABLED=true\n"
		database = "AIRLOCK_DATABASE_URL=postgres://airlock:test@127.0.0.1/airlock\n"
		writer   = "AWS_ACCESS_KEY_ID=writer\nAWS_SECRET_ACCESS_KEY=writer\n"
		reader   = "AWS_ACCESS_KEY_ID=reader\nAWS_SECRET_ACCESS_KEY=reader\nAIRLOCK_BLOB_READ_ONLY=true\n"
	)
	outbound := strings.Join(mocks.Settings[:2], "\n") + "\nAIRLOCK_EGRESS_CA_FILE=/etc/mock-ca.pem\n"
	token := func(role, name string) string {
		const command = "AIRLOCK_AUTHORITY_FILE=/root/fleet/authority.pem airlockd token "
		return "AIRLOCK_JOIN_TOKEN=" + s.control.sh(command+role+" "+name) + "\n"
	}
	s.control.write("/etc/airlock/scheduler.env", fleet+writer+database+`AIRLOCK_SCHEDULER_LISTEN=:7701
AIRLOCK_BROKER_ADDRESS=control:7702
AIRLOCK_AUTHORITY_FILE=/var/lib/airlock-scheduler/authority.pem
AIRLOCK_WORKER_LOST_AFTER=20s
AIRLOCK_FIRST_KEY_SHA256=`+s.control.sh("cat /root/fleet/operator.sha256")+"\n")
	s.control.write("/etc/airlock/broker.env", member+database+outbound+token("broker", "one")+`AIRLOCK_BROKER_LISTEN=:7702
AIRLOCK_BROKER_FORWARD_LISTEN=:7703
AIRLOCK_MASTER_KEY_FILE=/var/lib/airlock-broker/master-keys.json
`)
	s.control.write("/etc/airlock/builder.env", member+token("builder", "one")+"AIRLOCK_BUILDER_DIR=/var/lib/airlock-builder\n")
	s.control.write("/etc/airlock/gateway.env", member+token("gateway", "one")+`AIRLOCK_LISTEN=:7700
AIRLOCK_TLS_CERT_FILE=/var/lib/airlock-gateway/gateway.pem
`)
	key := writer
	if today {
		key = reader
	}
	for name, c := range s.workers {
		c.write("/etc/airlock/worker.env", member+fleet+key+token("worker", name)+
			"AIRLOCK_WORKER_LISTEN=:7704\nAIRLOCK_WORKER_ADDRESS="+name+":7704\nAIRLOCK_FIRECRACKER_DOWNLOAD=false\n")
		c.write("/etc/airlock/egress.env", member+outbound+`AIRLOCK_EGRESS_LISTEN=unix:/var/lib/airlock-egress/egress.sock
AIRLOCK_BROKER_FORWARD_ADDRESS=control:7703
`)
	}
}

// move drains the witness's worker, and opens it again.
func (s *site) move(w *witness) {
	s.t.Helper()
	from := w.worker()
	s.ok("worker", "drain", from)
	equal(s.t, "it has left "+from, w.worker() != from, true)
	s.ok("worker", "undrain", from)
	w.isWhole("after a move")
}

const delegated = "/system.slice/airlock-vms.service/airlock-"

func TestSeparateHosts(t *testing.T) {
	s := newSite(t, "today.deb")
	s.build("app", "--dockerfile", files(t, "Dockerfile", "FROM base\nRUN echo built >/built\n"))
	w := newWitness(s.stack, "--template", "app")
	s.move(w)
	w.want("cat /built", "built")
	host := s.workers[w.worker()]
	host.wantVMsUnder(delegated)
	wantNoChangeWithAWorkersKey(t)

	host.sh("pkill -KILL -xf '/bin/sleep infinity'; systemctl restart airlock-worker")
	w.isWhole("after its worker's restart")

	w.sh("sync")
	_, _ = host.try("systemctl reboot") // The connection may break first.
	docker(t, "wait", host.name)
	docker(t, "start", host.name)
	host.awaitBoot()
	w.awaitState(airlockv1.Sandbox_FAILED)
	s.awaitReadyWorkers(2)
	s.ok("restart", w.Id)
	w.want("cat /root/heard", w.heard)
	s.ok("rm", w.Id)

	w = newWitness(s.stack, "--checkpoint-every", "10s")
	w.awaitCheckpoint()
	host = s.workers[w.worker()]
	docker(t, "network", "disconnect", machineNetwork, host.name)
	eventually(t, "it is recovered elsewhere", func() bool { return w.worker() != host.name })
	w.isWhole("after a cut link")
	docker(t, "network", "connect", "--ip", host.address, machineNetwork, host.name)
	s.awaitReadyWorkers(2)
	eventually(t, "the old copy is gone", func() bool { return len(host.vmCgroups()) == 0 })

	s.ok("worker", "rm", host.name)
	eventually(t, "it has stopped for good", func() bool {
		return strings.Contains(host.sh("journalctl --unit airlock-worker --lines 20"), "removed")
	})
}

// wantNoChangeWithAWorkersKey tries all that a worker could, with its key and with a permit that it has been given.
func wantNoChangeWithAWorkersKey(t *testing.T) {
	ctx := t.Context()
	open := func(key string) objects.Store {
		t.Setenv("AWS_ACCESS_KEY_ID", key)
		t.Setenv("AWS_SECRET_ACCESS_KEY", key)
		t.Setenv("AWS_EC2_METADATA_DISABLED", "true")
		t.Setenv("AWS_CA_BUNDLE", os.Getenv("AIRLOCK_CA_FILE"))
		return must(objects.Open(ctx, storeURL))(t)
	}
	scheduler, worker := open("writer"), open("reader")
	const key = "test/object"
	permit := must(objects.Sign(ctx, scheduler, key))(t)
	withPermit := func(permit objects.Permit) objects.Store {
		sign := func(context.Context, string) (objects.Permit, error) { return permit, nil }
		return must(objects.WithSignedWrites(worker, sign))(t)
	}
	check(t, withPermit(permit).Put(ctx, key, []byte("first")))

	check(t, withPermit(permit).Put(ctx, key, []byte("with the permit again")))
	for what, err := range map[string]error{
		"replace":                worker.Put(ctx, key, []byte("with its own key")),
		"delete":                 worker.Delete(ctx, key),
		"move":                   worker.Move(ctx, key, "test/other"),
		"drop the permit's term": withPermit(objects.Permit{URL: permit.URL}).Put(ctx, key, []byte("with no condition")),
	} {
		contains(t, what, fmt.Sprint(err), "403")
	}
	object := must(worker.Open(ctx, key))(t)
	defer object.Close()
	equal(t, "the object", string(must(io.ReadAll(object))(t)), "first")
}

func TestSeparateHostsUpgrade(t *testing.T) {
	s := newSite(t, "released.deb")
	w := newWitness(s.stack)
	sleeper := s.create(&airlockv1.CreateSandboxRequest{}).withMind()
	sleeper.tell("a", "a")
	sleeper.suspend()

	for _, c := range s.hosts() {
		c.sh("rm /etc/systemd/system/airlock*.service; apt-get install -y /packages/today.deb; systemctl daemon-reload")
	}
	s.control.sh("systemctl reenable airlock@scheduler airlock@broker airlock@builder airlock@gateway")
	s.configure(true)
	for _, role := range []string{"scheduler", "broker", "gateway"} {
		s.control.sh("systemctl restart airlock@" + role)
		w.isWhole("with a new " + role)
	}
	for name, c := range s.workers {
		c.sh("systemctl reenable airlock-worker; systemctl restart airlock@egress airlock-worker")
		w.isWhole("with a new " + name)
	}
	s.control.sh("systemctl restart airlock@builder")

	s.awaitReadyWorkers(2)
	sleeper.tell("b", "ab")
	s.ok("rm", sleeper.Id)
	s.move(w)
	s.workers[w.worker()].wantVMsUnder(delegated)
}

func TestSeparateHostsEachCanRunAWholeStack(t *testing.T) {
	inSuite(t, "hosts")
	packages := t.TempDir()
	pack(t, "..", os.Getenv("AIRLOCK_TEST_BIN"), packages+"/today.deb")
	c := bootHost(t, "alone", 10, packages)
	c.write("/etc/default/airlock", "AIRLOCK_FIRECRACKER_DOWNLOAD=false\n")
	c.sh("apt-get install -y --no-install-recommends /packages/today.deb; systemctl enable --now airlock")
	eventually(t, "it runs a sandbox", func() bool {
		_, err := c.try("airlock create --name box --if-missing")
		return err == nil
	})
	bootID := func() (id string) {
		eventually(t, "the sandbox answers", func() bool {
			id, _ = c.try("airlock exec box -- cat /proc/sys/kernel/random/boot_id")
			return id != ""
		})
		return id
	}
	before := bootID()
	c.wantVMsUnder(delegated)
	for _, blow := range []string{"systemctl kill --kill-whom main --signal KILL airlock", "systemctl restart airlock"} {
		c.sh(blow)
		equal(t, "the guest's boot after "+blow, bootID(), before)
	}
}
