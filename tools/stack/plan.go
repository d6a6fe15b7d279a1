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
	"strings"
	"sync"
	"syscall"

	"github.com/airlock/airlock/pkg/api/fleetv1"
	"github.com/airlock/airlock/pkg/bus"
	"github.com/airlock/airlock/pkg/confine"
	"github.com/airlock/airlock/pkg/home"
	"github.com/airlock/airlock/pkg/mtls"
	"github.com/airlock/airlock/pkg/settings"
	"github.com/airlock/airlock/pkg/sparse"
)

// The services' users, as offsets into the home's block.
const (
	userPostgres = 1 + iota
	userScheduler
	userGateway
)

// sandboxedTmp is where an unprivileged service finds its files. Each gets a
// private one, so the home may lie where only root can reach.
const sandboxedTmp = "/tmp"

// plan starts the parts of a stack, and remembers how to stop them.
type plan struct {
	dir       string
	access    home.Access
	authority *mtls.Authority
	// exits receives the first end of a service that was not asked for.
	exits       chan error
	workerHeard chan struct{}
	undo        []func()
}

func (p *plan) stop() {
	for _, undo := range slices.Backward(p.undo) {
		undo()
	}
}

func (p *plan) runDir() string { return filepath.Join(p.dir, "run") }

func (p *plan) user(offset int) int { return confine.UserBlock(p.dir) + offset }

func (p *plan) start(ctx context.Context) (err error) {
	api, apiAddress, err := p.listen(ctx, settings.Listen())
	if err != nil {
		return fmt.Errorf("%w; stop what listens there, or set AIRLOCK_LISTEN to another address", err)
	}
	schedulerSocket, schedulerAddress, err1 := p.listen(ctx, "127.0.0.1:0")
	workerSocket, _, err2 := p.listen(ctx, "127.0.0.1:0")
	if err := errors.Join(err1, err2, os.RemoveAll(p.runDir()), os.Mkdir(p.runDir(), 0o700)); err != nil {
		return err
	}
	if err := p.copyProgram(); err != nil {
		return err
	}
	if p.access, err = publishAccess(p.dir, "http://"+apiAddress); err != nil {
		return err
	}
	if p.authority, err = mtls.NewAuthority(); err != nil {
		return err
	}

	natsURL := os.Getenv("AIRLOCK_NATS_URL")
	if natsURL == "" {
		if natsURL, err = p.startNATS(); err != nil {
			return err
		}
	}
	workerName := cmp.Or(os.Getenv("AIRLOCK_WORKER_NAME"), "local")
	if err := p.listenForWorker(natsURL, workerName); err != nil {
		return err
	}
	var databaseBinds []confine.Bind
	databaseURL := os.Getenv("AIRLOCK_DATABASE_URL")
	if databaseURL == "" {
		if databaseURL, databaseBinds, err = p.startPostgres(ctx); err != nil {
			return err
		}
	}

	if err := p.startService(mtls.Scheduler, p.user(userScheduler), schedulerSocket, databaseBinds,
		"AIRLOCK_SCHEDULER_LISTEN=fd:3", "AIRLOCK_DATABASE_URL="+databaseURL, "AIRLOCK_NATS_URL="+natsURL,
		fmt.Sprintf("AIRLOCK_FIRST_KEY_SHA256=%x", sha256.Sum256([]byte(p.access.APIKey))),
	); err != nil {
		return err
	}
	workerEnv, err := workerSettings()
	if err != nil {
		return err
	}
	if err := p.startService(mtls.Worker, 0, workerSocket, nil, append(workerEnv,
		"AIRLOCK_WORKER_LISTEN=fd:3", "AIRLOCK_WORKER_NAME="+workerName, "AIRLOCK_HOME="+p.dir, "AIRLOCK_NATS_URL="+natsURL,
	)...); err != nil {
		return err
	}
	return p.startService(mtls.Gateway, p.user(userGateway), api, nil, "AIRLOCK_LISTEN=fd:3", "AIRLOCK_SCHEDULER_ADDRESS="+schedulerAddress)
}

func (p *plan) program() string { return filepath.Join(p.runDir(), "airlockd") }

// copyProgram makes a copy of ourselves that other users may run, whatever umask
// we were built under.
func (p *plan) copyProgram() error {
	if err := sparse.Copy(p.program(), "/proc/self/exe"); err != nil {
		return err
	}
	return os.Chmod(p.program(), 0o555)
}

// listen opens a socket that stays ours while its service restarts, so that
// callers wait and no one else can take the port.
func (p *plan) listen(ctx context.Context, address string) (socket *os.File, reachAt string, err error) {
	listener, err := new(net.ListenConfig).Listen(ctx, "tcp", address)
	if err != nil {
		return nil, "", err
	}
	defer listener.Close()
	if socket, err = listener.(*net.TCPListener).File(); err != nil {
		return nil, "", err
	}
	p.undo = append(p.undo, func() { socket.Close() })
	at := *listener.Addr().(*net.TCPAddr)
	if at.IP.IsUnspecified() {
		at.IP = net.IPv4(127, 0, 0, 1)
	}
	return socket, at.String(), nil
}

// workerSettings passes on what is meant for the worker, and so no database URL.
// Paths are made absolute, since it runs in another folder.
func workerSettings() ([]string, error) {
	var env []string
	for _, name := range []string{"PATH", "AIRLOCK_VMM", "AIRLOCK_KERNEL_ARGS", "AIRLOCK_WORKER_CPUS", "AIRLOCK_WORKER_MEMORY", "AIRLOCK_WORKER_SANDBOXES"} {
		env = append(env, name+"="+os.Getenv(name))
	}
	for _, name := range []string{"AIRLOCK_CACHE", "AIRLOCK_KERNEL", "AIRLOCK_KERNEL_MODULES", "AIRLOCK_FIRECRACKER_DIR"} {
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

func (p *plan) listenForWorker(natsURL, name string) error {
	b, err := bus.Connect(natsURL, "supervisor")
	if err != nil {
		return err
	}
	p.undo = append(p.undo, b.Close)
	p.workerHeard = make(chan struct{})
	heard := sync.OnceFunc(func() {
		close(p.workerHeard)
		b.Close()
	})
	return b.OnReport(func(r *fleetv1.Report) *fleetv1.ReportReply {
		if r.Worker == name {
			heard()
		}
		return nil
	})
}

// startService runs `airlockd ROLE`, as root if uid is zero.
func (p *plan) startService(role mtls.Role, uid int, socket *os.File, binds []confine.Bind, env ...string) error {
	self, err1 := os.Executable()
	identity, err2 := p.authority.Issue(role)
	identityFile := filepath.Join(p.runDir(), string(role)+".pem")
	if err := errors.Join(err1, err2, os.WriteFile(identityFile, identity, 0o400), os.Chown(identityFile, uid, uid)); err != nil {
		return err
	}
	cmd := confine.Command{Path: self, Args: []string{"airlockd", string(role)}, UID: uid, Files: []*os.File{3: socket}}
	if uid != 0 {
		cmd.View = &confine.View{At: sandboxedTmp, Binds: append(binds,
			confine.Bind{Source: p.program(), Target: "airlockd"}, confine.Bind{Source: identityFile, Target: "identity.pem"})}
		cmd.Path, identityFile = sandboxedTmp+"/airlockd", sandboxedTmp+"/identity.pem"
	}
	cmd.Env = append(env, "AIRLOCK_IDENTITY_FILE="+identityFile)
	for _, pair := range os.Environ() {
		if strings.HasPrefix(pair, "SSL_CERT_") || strings.HasPrefix(pair, "GODEBUG=") {
			cmd.Env = append(cmd.Env, pair)
		}
	}
	return p.keepRunning(string(role), cmd, syscall.SIGTERM)
}
