package machine

import (
	"bytes"
	"cmp"
	"context"
	"crypto/rand"
	"crypto/sha256"
	"encoding/hex"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"sync/atomic"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/backoff"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/connectivity"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/status"

	"github.com/airlock/airlock/pkg/api/agentv1"
	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/apierr"
	"github.com/airlock/airlock/pkg/budget"
	"github.com/airlock/airlock/pkg/grpcmeter"
	"github.com/airlock/airlock/pkg/limits"
	"github.com/airlock/airlock/pkg/vmnet"
)

// agentLine is the gRPC connection to a guest. It needs no credentials: nothing
// else is in the namespace.
type agentLine struct {
	net  *vmnet.Namespace
	conn *grpc.ClientConn
	// account is charged for the replies that are still arriving. It is nil until the guest is a tenant's.
	account atomic.Pointer[budget.Account]
}

func newAgentLine(ns *vmnet.Namespace) (l *agentLine, err error) {
	l = &agentLine{net: ns}
	l.conn, err = grpc.NewClient("passthrough:///agent", append(limits.DialOptions(),
		grpc.WithTransportCredentials(insecure.NewCredentials()),
		grpc.WithContextDialer(l.dial),
		grpc.WithConnectParams(grpc.ConnectParams{
			Backoff:           backoff.Config{BaseDelay: 20 * time.Millisecond, Multiplier: 1.2, MaxDelay: time.Second},
			MinConnectTimeout: 30 * time.Second,
		}),
		grpc.WithIdleTimeout(0),
		grpc.WithDisableRetry(),
	)...)
	return l, err
}

// dial starts over rather than waiting out TCP's back-off, since a guest that
// is booting or waking drops the first packets.
func (l *agentLine) dial(ctx context.Context, _ string) (net.Conn, error) {
	for patience := 50 * time.Millisecond; ; patience = min(patience*5/4, 2*time.Second) {
		attempt, cancel := context.WithTimeout(ctx, patience)
		conn, err := l.net.DialAgent(attempt)
		timedOut := attempt.Err() != nil || os.IsTimeout(err)
		cancel()
		if err == nil {
			return grpcmeter.Client(conn, l.currentAccount), nil
		}
		if !timedOut || ctx.Err() != nil {
			return nil, err
		}
	}
}

func (l *agentLine) currentAccount() budget.Account {
	if account := l.account.Load(); account != nil {
		return *account
	}
	return budget.Account{}
}

// ChargeRepliesTo counts the guest's unfinished replies against an account. A guest that
// exceeds it loses its connection, and with that its calls in progress.
func (m *Machine) ChargeRepliesTo(account budget.Account) { m.agent.account.Store(&account) }

func (l *agentLine) closed() bool { return l.conn.GetState() == connectivity.Shutdown }

// untilDone ends ctx when the VM ends, which no connection to it would notice.
func (m *Machine) untilDone(ctx context.Context) (context.Context, context.CancelFunc) {
	ctx, cancel := context.WithCancelCause(ctx)
	go func() {
		select {
		case <-m.exited:
			cancel(errEnded)
		case <-ctx.Done():
		}
	}()
	return ctx, func() { cancel(nil) }
}

// AwaitAgent waits until the agent answers.
func (m *Machine) AwaitAgent(ctx context.Context) error {
	ctx, cancel := m.untilDone(ctx)
	defer cancel()
	if _, err := agentv1.NewAgentServiceClient(m.Agent()).Ping(ctx, &agentv1.PingRequest{}, grpc.WaitForReady(true)); err != nil {
		return fmt.Errorf("the guest's agent did not answer: %w", cmp.Or(context.Cause(ctx), err))
	}
	return nil
}

// Identity is what sets a guest apart from the other clones of its origin.
type Identity struct {
	Hostname string
	Env      map[string]string
	Epoch    int32
	// User and Workdir are the template's. A guest keeps them, once it has been told.
	User, Workdir string
}

func (id Identity) defaults() *agentv1.Defaults {
	if id.User == "" && id.Workdir == "" {
		return nil
	}
	return &agentv1.Defaults{User: id.User, Workdir: id.Workdir}
}

// Configure gives the guest an identity and the host's time, and has it forget the
// commands that warmed it. A machine's first also gives it entropy and a machine id
// that no other clone has, so a pooled one gets those before anyone waits.
func (m *Machine) Configure(ctx context.Context, id Identity) error {
	ctx, cancel := m.untilDone(ctx)
	defer cancel()
	req := &agentv1.ConfigureRequest{
		UnixNanos: time.Now().UnixNano(), Hostname: id.Hostname, Env: id.Env, Epoch: id.Epoch, ForgetProcesses: true, Defaults: id.defaults(),
	}
	if !m.seeded.Load() {
		req.Entropy, req.MachineId = randomBytes(entropyBytes), newMachineID()
	}
	if _, err := agentv1.NewAgentServiceClient(m.Agent()).Configure(ctx, req, grpc.WaitForReady(true)); err != nil {
		return fmt.Errorf("configure the guest: %w", cmp.Or(context.Cause(ctx), err))
	}
	m.seeded.Store(true)
	return nil
}

const entropyBytes = 32

func newMachineID() string { return hex.EncodeToString(randomBytes(16)) }

func randomBytes(n int) []byte {
	random := make([]byte, n)
	rand.Read(random)
	return random
}

// Trust has the guest trust the interception CA's roots, unless it does already.
func (m *Machine) Trust(ctx context.Context, roots [][]byte) error {
	digest, note := rootsDigest(roots), filepath.Join(m.spec.Dir, trustedFile)
	if m.trusted.Load() == nil {
		noted, _ := os.ReadFile(note)
		m.trusted.CompareAndSwap(nil, new(string(noted)))
	}
	if len(roots) == 0 || *m.trusted.Load() == digest {
		return nil
	}
	ctx, cancel := m.untilDone(ctx)
	defer cancel()
	if _, err := agentv1.NewAgentServiceClient(m.Agent()).Trust(ctx, &agentv1.TrustRequest{Roots: roots}, grpc.WaitForReady(true)); err != nil {
		return fmt.Errorf("give the guest its roots: %w", cmp.Or(context.Cause(ctx), err))
	}
	m.trusted.Store(&digest)
	_ = os.WriteFile(note, []byte(digest), 0o600) // Without it the call is only made again.
	return nil
}

func rootsDigest(roots [][]byte) string {
	return fmt.Sprintf("%x", sha256.Sum256(bytes.Join(roots, nil)))
}

// Trusts reports whether Trust would have nothing to do in the clones of a saved machine.
func Trusts(saved string, roots [][]byte) bool {
	noted, _ := os.ReadFile(filepath.Join(saved, trustedFile))
	return len(roots) == 0 || string(noted) == rootsDigest(roots)
}

// Sync has the guest write its cached data to its disk.
func (m *Machine) Sync(ctx context.Context) error {
	ctx, cancel := m.untilDone(ctx)
	defer cancel()
	_, err := agentv1.NewAgentServiceClient(m.Agent()).Sync(ctx, &agentv1.SyncRequest{})
	return err
}

// SyncOwnDisk is Sync for the writable disk alone.
func (m *Machine) SyncOwnDisk(ctx context.Context) error {
	ctx, cancel := m.untilDone(ctx)
	defer cancel()
	_, err := agentv1.NewAgentServiceClient(m.Agent()).Sync(ctx, &agentv1.SyncRequest{OwnDiskOnly: true})
	return err
}

// DropCaches has the guest free its clean file cache, if the host would get that memory back.
func (m *Machine) DropCaches(ctx context.Context) error {
	ctx, cancel := m.untilDone(ctx)
	defer cancel()
	_, err := agentv1.NewAgentServiceClient(m.Agent()).DropCaches(ctx, &agentv1.DropCachesRequest{})
	return err
}

// ShutDown has the guest end its processes and write its disk. An agent that cannot only syncs.
func (m *Machine) ShutDown(ctx context.Context) error {
	ctx, cancel := m.untilDone(ctx)
	defer cancel()
	_, err := agentv1.NewAgentServiceClient(m.Agent()).ShutDown(ctx, &agentv1.ShutDownRequest{})
	if status.Code(err) == codes.Unimplemented {
		return m.Sync(ctx)
	}
	return err
}

// StartSystemd has a guest that has just booted start its systemd, and does not wait for that.
func (m *Machine) StartSystemd(ctx context.Context) error {
	ctx, cancel := m.untilDone(ctx)
	defer cancel()
	if _, err := agentv1.NewAgentServiceClient(m.Agent()).StartSystemd(ctx, &agentv1.StartSystemdRequest{}); err != nil {
		return apierr.StartFailed.New("systemd did not start: %.500s", apierr.Message(err))
	}
	return nil
}

// SetClock tells the time to a guest that has stood still.
func (m *Machine) SetClock(ctx context.Context) error { return m.resume(ctx, nil) }

// Moved tells a guest from a snapshot that it is in a new VM. It gets the time
// and fresh entropy, and if it is another sandbox now, a new machine id.
func (m *Machine) Moved(ctx context.Context, id Identity, another bool) error {
	moved := &agentv1.ResumeRequest_Moved{Entropy: randomBytes(entropyBytes), Env: id.Env, Epoch: id.Epoch, Hostname: id.Hostname, Defaults: id.defaults()}
	if another {
		moved.MachineId = newMachineID()
	}
	return m.resume(ctx, moved)
}

func (m *Machine) resume(ctx context.Context, moved *agentv1.ResumeRequest_Moved) error {
	ctx, cancel := m.untilDone(ctx)
	defer cancel()
	req := &agentv1.ResumeRequest{UnixNanos: time.Now().UnixNano(), Moved: moved}
	if _, err := agentv1.NewAgentServiceClient(m.Agent()).Resume(ctx, req, grpc.WaitForReady(true)); err != nil {
		return fmt.Errorf("wake the guest's agent: %w", cmp.Or(context.Cause(ctx), err))
	}
	return nil
}

// Try runs a command of the host's own, however it may end.
func (m *Machine) Try(ctx context.Context, req *airlockv1.ExecRequest) (*airlockv1.ExecResponse, error) {
	ctx, cancel := m.untilDone(ctx)
	defer cancel()
	resp, err := airlockv1.NewProcessServiceClient(m.Agent()).Exec(ctx, req, grpc.WaitForReady(true))
	if err != nil {
		return nil, cmp.Or(context.Cause(ctx), err)
	}
	return resp, nil
}

// Exec runs a command of the host's own, which must succeed, and returns its output.
func (m *Machine) Exec(ctx context.Context, req *airlockv1.ExecRequest) (string, error) {
	resp, err := m.Try(ctx, req)
	if err != nil {
		return "", err
	}
	if resp.ExitCode != 0 {
		return resp.Stdout, fmt.Errorf("exit status %d: %.500q", resp.ExitCode, resp.Stderr)
	}
	return resp.Stdout, nil
}
