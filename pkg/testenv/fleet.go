package testenv

import (
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/nats-io/nats-server/v2/server"

	"github.com/airlock/airlock/pkg/authority"
	"github.com/airlock/airlock/pkg/confine"
	"github.com/airlock/airlock/pkg/home"
	"github.com/airlock/airlock/pkg/machine"
	"github.com/airlock/airlock/pkg/mtls"
	"github.com/airlock/airlock/pkg/natsserver"
	"github.com/airlock/airlock/pkg/objects"
)

// Fleet is the services as processes of their own, joined by tokens, on a Postgres
// and a NATS server that none of them manages. Nothing restarts by itself.
type Fleet struct {
	Dir       string
	Authority *authority.Authority
	Postgres  *Postgres
	NATSURL   string
	// Schedulers has their addresses, with commas between.
	Schedulers string
	Parts      map[string]*Part

	env      []string
	bin      string
	nats     *server.Server
	natsPort int
}

// Part is a process that can be ended and started again.
type Part struct {
	// Address is where it serves.
	Address string
	Process *confine.Process
	cmd     confine.Command
	log     string
}

// Start runs it.
func (p *Part) Start() error {
	log, err := os.OpenFile(p.log, os.O_WRONLY|os.O_APPEND|os.O_CREATE, 0o600)
	if err != nil {
		return err
	}
	defer log.Close()
	p.cmd.Files = []*os.File{nil, log, log}
	p.Process, err = confine.Start(p.cmd)
	return err
}

// Set adds settings, from its next start.
func (p *Part) Set(settings ...string) { p.cmd.Env = append(p.cmd.Env, settings...) }

// Stop sends it a signal, and waits for its end.
func (p *Part) Stop(signal syscall.Signal) {
	if p.Process != nil {
		p.Process.Signal(signal)
		<-p.Process.Done()
	}
}

// FreeAddress is a port of loopback, below those that connections are made from.
func FreeAddress() string {
	for {
		address := fmt.Sprint("127.0.0.1:", 20_000+lastPort.Add(1))
		if listener, err := net.Listen("tcp", address); err == nil {
			listener.Close()
			return address
		}
	}
}

var lastPort atomic.Int32

// NewFleet starts the control plane, with copies of each service. They are named
// scheduler-1, gateway-2 and so on. All get the settings.
func NewFleet(ctx context.Context, copies int, settings ...string) (_ *Fleet, err error) {
	f := &Fleet{Parts: map[string]*Part{}, natsPort: natsserver.AnyPort}
	if f.Dir, err = os.MkdirTemp("", "airlock-fleet-"); err != nil {
		return nil, err
	}
	defer func() {
		if err != nil {
			f.Close()
		}
	}()
	base, err := NewStack(f.Dir, settings...)
	if err != nil {
		return nil, err
	}
	f.bin, f.env = base.bin, slices.DeleteFunc(base.Env, func(pair string) bool {
		return strings.HasPrefix(pair, "AIRLOCK_HOME=") || strings.HasPrefix(pair, "AIRLOCK_LISTEN=")
	})
	if out, err := exec.CommandContext(ctx, filepath.Join(f.bin, "airlockd"), "init", f.path("")).CombinedOutput(); err != nil {
		return nil, fmt.Errorf("airlockd init: %w: %s", err, out)
	}
	if f.Authority, err = authority.Read(f.path("authority.pem")); err != nil {
		return nil, err
	}
	if err := errors.Join(os.Mkdir(f.path("logs"), 0o700), objects.InitFolder(f.path("objects")), f.StartNATS()); err != nil {
		return nil, err
	}
	if f.Postgres, err = StartPostgres(ctx, f.path("logs/postgres.log")); err != nil {
		return nil, err
	}
	return f, f.startServices(copies)
}

func (f *Fleet) path(name string) string { return filepath.Join(f.Dir, name) }

func (f *Fleet) startServices(copies int) error {
	var schedulers, brokers, forwards []string
	for range copies {
		schedulers, brokers, forwards = append(schedulers, FreeAddress()), append(brokers, FreeAddress()), append(forwards, FreeAddress())
	}
	f.Schedulers = strings.Join(schedulers, ",")
	f.env = append(f.env, "AIRLOCK_SCHEDULER_ADDRESS="+f.Schedulers, "AIRLOCK_BROKER_ADDRESS="+strings.Join(brokers, ","),
		"AIRLOCK_BROKER_FORWARD_ADDRESS="+strings.Join(forwards, ","), "AIRLOCK_BLOB_URL="+f.path("objects"))
	var errs []error
	for i := range copies {
		name, database, api := strconv.Itoa(i+1), "AIRLOCK_DATABASE_URL="+f.Postgres.URL, FreeAddress()
		forBroker, err1 := f.Authority.Token(mtls.Broker, name, time.Hour)
		forGateway, err2 := f.Authority.Token(mtls.Gateway, name, time.Hour)
		errs = append(errs, err1, err2,
			f.add(mtls.Scheduler, name, schedulers[i], "AIRLOCK_SCHEDULER_LISTEN="+schedulers[i], database, "AIRLOCK_NATS_URL="+f.NATSURL,
				"AIRLOCK_AUTHORITY_FILE="+f.path("authority.pem"), "AIRLOCK_FIRST_KEY_SHA256_FILE="+f.path("operator.sha256")),
			f.add(mtls.Broker, name, brokers[i], "AIRLOCK_BROKER_LISTEN="+brokers[i], "AIRLOCK_BROKER_FORWARD_LISTEN="+forwards[i], database,
				"AIRLOCK_MASTER_KEY_FILE="+f.path("master-keys.json"), "AIRLOCK_JOIN_TOKEN="+forBroker),
			f.add(mtls.Gateway, name, api, "AIRLOCK_LISTEN="+api, "AIRLOCK_JOIN_TOKEN="+forGateway))
	}
	return errors.Join(errs...)
}

// IdentityFile is that of a part.
func (f *Fleet) IdentityFile(part string) string { return f.path(part + ".pem") }

func (f *Fleet) add(role mtls.Role, name, address string, env ...string) error {
	name = string(role) + "-" + name
	f.Parts[name] = &Part{Address: address, log: home.LogFile(f.Dir, name), cmd: confine.Command{
		Path: filepath.Join(f.bin, "airlockd"), Args: []string{"airlockd", string(role)}, ParentDeath: syscall.SIGKILL,
		Env: slices.Concat(f.env, env, []string{"AIRLOCK_IDENTITY_FILE=" + f.IdentityFile(name)}),
	}}
	return f.Parts[name].Start()
}

// AddWorker starts worker-NAME and egress-NAME.
func (f *Fleet) AddWorker(name, token, natsURL string) error {
	address, socket := FreeAddress(), f.path(name+".sock")
	return errors.Join(
		f.add(mtls.Egress, name, socket, "AIRLOCK_EGRESS_LISTEN=unix:"+socket),
		f.add(mtls.Worker, name, address, "AIRLOCK_WORKER_LISTEN="+address, "AIRLOCK_HOME="+f.Host(name).Home, "AIRLOCK_NATS_URL="+natsURL,
			"AIRLOCK_JOIN_TOKEN="+token, "AIRLOCK_EGRESS_SOCKET="+socket, "AIRLOCK_EGRESS_IDENTITY_FILE="+f.IdentityFile("egress-"+name)))
}

// Host serves for looking at a worker's VMs.
func (f *Fleet) Host(worker string) *Stack { return &Stack{Home: f.path("hosts/" + worker)} }

// Through is the fleet as the operator sees it through one gateway.
func (f *Fleet) Through(gateway string) (*Stack, error) {
	key, err := os.ReadFile(f.path("operator.key"))
	if err != nil {
		return nil, err
	}
	return Remote(f.Dir, "http://"+f.Parts[gateway].Address, strings.TrimSpace(string(key)))
}

// StartNATS starts the server, on the port that it had before.
func (f *Fleet) StartNATS() error {
	config, err := os.ReadFile(f.path("nats.conf"))
	if err == nil {
		f.nats, err = natsserver.Start(string(config), f.natsPort)
	}
	if err == nil {
		f.natsPort, f.NATSURL = f.nats.Addr().(*net.TCPAddr).Port, f.nats.ClientURL()
	}
	return err
}

// StopNATS stops it.
func (f *Fleet) StopNATS() {
	if f.nats != nil {
		f.nats.Shutdown()
	}
}

// Wipe ends a worker with its VMs, and removes its disk.
func (f *Fleet) Wipe(worker string) error {
	f.Parts["worker-"+worker].Stop(syscall.SIGKILL)
	f.Parts["egress-"+worker].Stop(syscall.SIGKILL)
	host, err := machine.OpenHost(context.Background(), filepath.Join(f.Host(worker).Home, "worker", "machines"), nil)
	if err != nil {
		return err
	}
	return errors.Join(host.Clear(), os.RemoveAll(f.Host(worker).Home))
}

// Close ends and removes everything.
func (f *Fleet) Close() (err error) {
	for name, part := range f.Parts {
		if part.Stop(syscall.SIGKILL); strings.HasPrefix(name, "worker-") {
			err = errors.Join(err, f.Wipe(strings.TrimPrefix(name, "worker-")))
		}
	}
	if f.StopNATS(); f.Postgres != nil {
		err = errors.Join(err, f.Postgres.Close())
	}
	return errors.Join(err, os.RemoveAll(f.Dir))
}
