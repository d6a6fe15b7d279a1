package stack

import (
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"slices"

	"github.com/airlock/airlock/pkg/authority"
	"github.com/airlock/airlock/pkg/confine"
	"github.com/airlock/airlock/pkg/home"
	"github.com/airlock/airlock/pkg/mtls"
	"github.com/airlock/airlock/pkg/settings"
	"github.com/airlock/airlock/pkg/sparse"
	"github.com/airlock/airlock/pkg/unixsock"
)

// The services' users, as offsets into the home's block.
const (
	userPostgres = 1 + iota
	userScheduler
	userGateway
	userEgress
	userBroker
	userBuilder
)

// sandboxedTmp is where an unprivileged service finds its files. Each gets a
// private one, so the home may lie where only root can reach.
const sandboxedTmp = "/tmp"

// plan starts the parts of a stack, and remembers how to stop them.
type plan struct {
	dir       string
	access    home.Access
	authority *authority.Authority
	// exits receives the first end of a service that was not asked for.
	exits chan error
	undo  []func()
	// beforeGateway is the length that undo had before the gateway and the builder, which bring in work.
	beforeGateway int
	// These are addresses.
	scheduler, broker string
}

// stopSince stops what was started after the first n steps.
func (p *plan) stopSince(n int) {
	for _, undo := range slices.Backward(p.undo[n:]) {
		undo()
	}
	p.undo = p.undo[:n]
}

func (p *plan) runDir() string { return filepath.Join(p.dir, "run") }

func (p *plan) user(offset int) int { return confine.UserBlock(p.dir) + offset }

func (p *plan) start(ctx context.Context) (err error) {
	api, err := p.listen(ctx, settings.Listen())
	if err != nil {
		return fmt.Errorf("%w; stop what listens there, or set AIRLOCK_LISTEN to another address", err)
	}
	if err := errors.Join(os.RemoveAll(p.runDir()), os.Mkdir(p.runDir(), 0o700), p.copyProgram()); err != nil {
		return err
	}
	if p.access, err = publishAccess(p.dir, "http://"+api.address); err != nil {
		return err
	}
	if err := p.makeAuthority(); err != nil {
		return err
	}

	w := wiring{api: api, natsURL: os.Getenv("AIRLOCK_NATS_URL"), databaseURL: os.Getenv("AIRLOCK_DATABASE_URL")}
	for _, s := range []*socket{&w.scheduler, &w.broker, &w.brokerForward} {
		if *s, err = p.listen(ctx, "127.0.0.1:0"); err != nil {
			return err
		}
	}
	if w.store, err = p.prepareStore(); err != nil {
		return err
	}
	if w.natsURL == "" {
		if w.natsURL, err = p.startNATS(); err != nil {
			return err
		}
	}
	if w.databaseURL == "" {
		if w.databaseURL, w.databaseBinds, err = p.startPostgres(ctx); err != nil {
			return err
		}
	}
	p.scheduler, p.broker = w.scheduler.address, w.broker.address
	services, err := p.services(ctx, w)
	for i := 0; i < len(services) && err == nil; i++ {
		if services[i].role == mtls.Gateway {
			p.beforeGateway = len(p.undo)
		}
		err = p.startService(services[i], i)
	}
	return err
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

// socket stays ours while its service restarts, so that callers wait and no one
// else can take its address.
type socket struct {
	file    *os.File
	address string
}

func (p *plan) hold(listener interface {
	net.Listener
	File() (*os.File, error)
}, address string) (socket, error) {
	defer listener.Close()
	file, err := listener.File()
	p.undo = append(p.undo, func() { file.Close() })
	return socket{file, address}, err
}

func (p *plan) listen(ctx context.Context, address string) (socket, error) {
	listener, err := new(net.ListenConfig).Listen(ctx, "tcp", address)
	if err != nil {
		return socket{}, err
	}
	at := *listener.Addr().(*net.TCPAddr)
	if at.IP.IsUnspecified() {
		at.IP = net.IPv4(127, 0, 0, 1)
	}
	return p.hold(listener.(*net.TCPListener), at.String())
}

// listenUnix makes a socket that only root can reach.
func (p *plan) listenUnix(name string) (socket, error) {
	path := filepath.Join(p.runDir(), name)
	listener, err := unixsock.Listen(path)
	if err != nil {
		return socket{}, err
	}
	return p.hold(listener, path)
}
