package stack

import (
	"cmp"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"syscall"

	"github.com/airlock/airlock/pkg/bus"
	"github.com/airlock/airlock/pkg/confine"
	"github.com/airlock/airlock/pkg/mtls"
	"github.com/airlock/airlock/pkg/sparse"
)

// wiring is how the services reach each other.
type wiring struct {
	api, scheduler, broker, brokerForward socket
	natsURL, databaseURL                  string
	databaseBinds                         []confine.Bind
	store                                 storeAccess
}

// service is one run of `airlockd ROLE`. Each is told only what it needs.
type service struct {
	role mtls.Role
	// worker is the one that it belongs to, if any.
	worker string
	// uid is zero for root.
	uid int
	// sockets become descriptors 3 and up.
	sockets []socket
	binds   []confine.Bind
	env     []string
}

// name is that of its log.
func (s service) name() string {
	if s.worker == "" || s.worker == workerNames()[0] {
		return string(s.role)
	}
	return string(s.role) + "-" + s.worker
}

// otherWorkers is the folder of a home for the workers after the first.
const otherWorkers = "workers"

// downloadsDir is the folder of a home for the egress gateways' download caches.
const downloadsDir = "egress-cache"

func workerNames() []string {
	return strings.Split(cmp.Or(os.Getenv("AIRLOCK_WORKER_NAME"), "local"), ",")
}

// services lists them in the order of starting. They stop in reverse.
func (p *plan) services(ctx context.Context, w wiring) ([]service, error) {
	keys, scratch, spool := filepath.Join(p.dir, "broker"), filepath.Join(p.runDir(), "builds"), filepath.Join(p.runDir(), "uploads")
	workerEnv, err1 := workerSettings()
	outboundEnv, outboundBinds, err2 := p.outboundSettings()
	tlsEnv, tlsBinds, err3 := p.tlsSettings()
	if err := errors.Join(err1, err2, err3, privateDir(keys, p.user(userBroker)), privateDir(scratch, p.user(userBuilder)), privateDir(spool, p.user(userGateway))); err != nil {
		return nil, err
	}
	// Not in the run folder, since the audit journal must outlast a crash of the stack.
	audit := filepath.Join(p.dir, "audit-journal")
	if err := privateDir(audit, p.user(userGateway)); err != nil {
		return nil, err
	}
	gatewayBinds := slices.Concat(tlsBinds, []confine.Bind{
		{Source: spool, Target: "uploads", Writable: true},
		{Source: audit, Target: "audit", Writable: true},
	})
	database, nats := "AIRLOCK_DATABASE_URL="+w.databaseURL, "AIRLOCK_NATS_URL="+w.natsURL
	scheduler, broker := "AIRLOCK_SCHEDULER_ADDRESS="+w.scheduler.address, "AIRLOCK_BROKER_ADDRESS="+w.broker.address
	all := []service{
		{mtls.Scheduler, "", p.user(userScheduler), []socket{w.scheduler},
			slices.Concat(w.databaseBinds, w.store.schedulerBinds, []confine.Bind{{Source: p.authorityFile(), Target: "authority.pem"}}),
			slices.Concat(w.store.schedulerEnv, passOn("AIRLOCK_WORKER_LOST_AFTER", "AIRLOCK_IDENTITY_LIFETIME", "AIRLOCK_AUDIT_RETENTION", "AIRLOCK_BUILD_CACHE", "AIRLOCK_BUILD_CACHE_RETENTION", "AIRLOCK_BUILDS_PER_TENANT"), []string{
				"AIRLOCK_AUTHORITY_FILE=" + sandboxedTmp + "/authority.pem",
				"AIRLOCK_SCHEDULER_LISTEN=fd:3", database, nats, broker, fmt.Sprintf("AIRLOCK_FIRST_KEY_SHA256=%x", sha256.Sum256([]byte(p.access.APIKey))),
			})},
		{mtls.Broker, "", p.user(userBroker), []socket{w.broker, w.brokerForward},
			slices.Concat(w.databaseBinds, outboundBinds, []confine.Bind{{Source: keys, Target: "keys", Writable: true}}),
			slices.Concat(outboundEnv, []string{
				"AIRLOCK_BROKER_LISTEN=fd:3", "AIRLOCK_BROKER_FORWARD_LISTEN=fd:4", database, scheduler,
				"AIRLOCK_MASTER_KEY_FILE=" + sandboxedTmp + "/keys/master-keys.json",
			})},
	}
	for i, name := range workerNames() {
		if !bus.WorkerName.MatchString(name) || slices.Index(workerNames(), name) != i {
			return nil, fmt.Errorf("AIRLOCK_WORKER_NAME: %q is there twice, or is not up to 63 letters, digits, '-' and '_'", name)
		}
		calls, err1 := p.listen(ctx, "127.0.0.1:0")
		egress, err2 := p.listenUnix(fmt.Sprint("egress", i, ".sock"))
		if err := errors.Join(err1, err2); err != nil {
			return nil, err
		}
		dir := p.dir
		if i > 0 {
			dir = filepath.Join(p.dir, otherWorkers, name)
		}
		downloads := filepath.Join(p.dir, downloadsDir, name)
		if err := privateDir(downloads, p.user(userEgress)); err != nil {
			return nil, err
		}
		egressBinds := append(slices.Clip(outboundBinds), confine.Bind{Source: downloads, Target: "downloads", Writable: true})
		egressEnv := passOn("AIRLOCK_SANDBOX_NETWORK_RATE", "AIRLOCK_APPROVAL_WAIT", "AIRLOCK_EGRESS_CACHE")
		all = append(all,
			service{mtls.Egress, name, p.user(userEgress), []socket{egress}, egressBinds, slices.Concat(outboundEnv, egressEnv, []string{
				"AIRLOCK_EGRESS_CACHE_DIR=" + sandboxedTmp + "/downloads",
				"AIRLOCK_EGRESS_LISTEN=fd:3", scheduler, broker, "AIRLOCK_BROKER_FORWARD_ADDRESS=" + w.brokerForward.address,
			})},
			service{mtls.Worker, name, 0, []socket{calls}, nil, slices.Concat(workerEnv, w.store.workerEnv, []string{
				"AIRLOCK_WORKER_LISTEN=fd:3", "AIRLOCK_WORKER_NAME=" + name, "AIRLOCK_HOME=" + dir, nats, scheduler, broker, "AIRLOCK_EGRESS_SOCKET=" + egress.address,
			})})
	}
	return append(all,
		service{mtls.Gateway, "", p.user(userGateway), []socket{w.api}, gatewayBinds,
			slices.Concat(tlsEnv, passOn("AIRLOCK_PREVIEW_DOMAIN"), []string{
				"AIRLOCK_LISTEN=fd:3", scheduler, broker,
				"TMPDIR=" + sandboxedTmp + "/uploads", "AIRLOCK_AUDIT_DIR=" + sandboxedTmp + "/audit",
			})},
		service{mtls.Builder, "", p.user(userBuilder), nil, append(slices.Clip(outboundBinds), confine.Bind{Source: scratch, Target: "builds", Writable: true}),
			slices.Concat(outboundEnv, passOn("AIRLOCK_BUILDER_JOBS", "AIRLOCK_TEMPLATE_MAX_SIZE"), []string{"AIRLOCK_BUILDER_DIR=" + sandboxedTmp + "/builds", scheduler})},
	), nil
}

// outboundSettings passes on the operator's word on where requests may go.
func (p *plan) outboundSettings() (env []string, binds []confine.Bind, err error) {
	env = passOn("AIRLOCK_EGRESS_RESOLVER", "AIRLOCK_EGRESS_ALLOW_PRIVATE", "AIRLOCK_EGRESS_DENY", "AIRLOCK_EGRESS_PROXY",
		"AIRLOCK_EGRESS_PROXY_NAMES")
	file := os.Getenv("AIRLOCK_EGRESS_CA_FILE")
	if file == "" {
		return env, nil, nil
	}
	// A copy, which their users can read.
	readable := filepath.Join(p.runDir(), "upstream-roots.pem")
	err = errors.Join(sparse.Copy(readable, file), os.Chmod(readable, 0o444))
	return append(env, "AIRLOCK_EGRESS_CA_FILE="+sandboxedTmp+"/roots.pem"), []confine.Bind{{Source: readable, Target: "roots.pem"}}, err
}

func passOn(names ...string) (env []string) {
	for _, name := range names {
		env = append(env, name+"="+os.Getenv(name))
	}
	return env
}

var pathSettings = []string{
	"AIRLOCK_CACHE", "AIRLOCK_KERNEL", "AIRLOCK_KERNEL_MODULES", "AIRLOCK_FIRECRACKER_DIR", "AIRLOCK_EGRESS_CA_FILE", "AIRLOCK_TLS_CERT_FILE", "AIRLOCK_TLS_KEY_FILE",
}

// workerSettings passes on what is meant for the worker, and so no database URL.
// Paths are made absolute, since it runs in another folder.
func workerSettings() ([]string, error) {
	env := passOn("PATH", "AIRLOCK_VMM", "AIRLOCK_KERNEL_ARGS", "AIRLOCK_WORKER_CPUS", "AIRLOCK_WORKER_MEMORY", "AIRLOCK_WORKER_SANDBOXES",
		"AIRLOCK_WORKER_CACHE", "AIRLOCK_SANDBOX_DISK_RATE", "AIRLOCK_SANDBOX_DISK_IOPS", "AIRLOCK_STALL_LIMIT",
		"AIRLOCK_WORKER_OVERCOMMIT", "AIRLOCK_CGROUP", "AIRLOCK_FIRECRACKER_DOWNLOAD")
	for _, name := range pathSettings {
		if value := os.Getenv(name); value != "" {
			path, err := filepath.Abs(value)
			if err != nil {
				return nil, err
			}
			env = append(env, name+"="+path)
		}
	}
	return env, nil
}

// metricsSetting gives the nth service the nth port from the one that is set.
func metricsSetting(n int) (string, error) {
	first := os.Getenv("AIRLOCK_METRICS_LISTEN")
	if first == "" {
		return "", nil
	}
	host, portText, _ := net.SplitHostPort(first)
	port, err := strconv.ParseUint(portText, 10, 16)
	if err != nil || port == 0 {
		return "", fmt.Errorf("AIRLOCK_METRICS_LISTEN=%s: want host:port, such as 127.0.0.1:7710", first)
	}
	return net.JoinHostPort(host, strconv.Itoa(int(port)+n)), nil
}

func (p *plan) startService(s service, n int) error {
	self, err1 := os.Executable()
	own, err2 := p.issue(s)
	metrics, err3 := metricsSetting(n)
	if err := errors.Join(err1, err2, err3); err != nil {
		return err
	}
	cmd := confine.Command{Path: self, Args: []string{"airlockd", string(s.role)}, UID: s.uid, Files: make([]*os.File, 3)}
	for _, socket := range s.sockets {
		cmd.Files = append(cmd.Files, socket.file)
	}
	if s.uid != 0 {
		cmd.View = &confine.View{At: sandboxedTmp, Binds: append(slices.Clip(s.binds),
			confine.Bind{Source: p.program(), Target: "airlockd"}, confine.Bind{Source: own, Target: "own", Writable: true})}
		cmd.Path, own = sandboxedTmp+"/airlockd", sandboxedTmp+"/own"
	}
	cmd.Env = slices.Concat(s.env, passOn("AIRLOCK_LOG_FORMAT"), []string{"AIRLOCK_IDENTITY_FILE=" + own + "/identity.pem", "AIRLOCK_METRICS_LISTEN=" + metrics})
	for _, pair := range os.Environ() {
		if strings.HasPrefix(pair, "SSL_CERT_") || strings.HasPrefix(pair, "OTEL_") || strings.HasPrefix(pair, "GODEBUG=") {
			cmd.Env = append(cmd.Env, pair)
		}
	}
	return p.keepRunning(s.name(), cmd, syscall.SIGTERM, hangCheck(s))
}
