// Package process runs the sandbox's commands. Each gets a cgroup of its own,
// by which its whole tree can be ended, and a log that outlives its callers.
package process

import (
	"bytes"
	"context"
	"crypto/rand"
	"maps"
	"runtime/debug"
	"slices"
	"strings"
	"sync"
	"sync/atomic"

	"golang.org/x/sync/semaphore"
	"golang.org/x/sys/unix"

	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/apierr"
	"github.com/airlock/airlock/pkg/guest"
	"github.com/airlock/airlock/pkg/limits"
	"github.com/airlock/airlock/pkg/rpcmeta"
	"github.com/airlock/airlock/services/agent/internal/output"
	"github.com/airlock/airlock/services/agent/internal/trust"
)

const (
	maxRunning = 256
	// maxEnded is how many ended processes are remembered, with their keys.
	maxEnded = 1024
	// keptOutputBytes is the most output kept of one process. All together get
	// one part in keptOutputShare of the guest's memory.
	keptOutputBytes = 4 << 20
	keptOutputShare = 32
	// baseHeapBytes is for all else that the agent holds.
	baseHeapBytes = 14 << 20
)

// Service implements airlockv1.ProcessServiceServer.
type Service struct {
	airlockv1.UnimplementedProcessServiceServer
	groups *groups
	reaper *reaper
	logs   *output.Store
	// execRoom is the memory for the output of all Exec calls in progress.
	execRoom *semaphore.Weighted
	// systemd is nil in a guest that runs none.
	systemd atomic.Pointer[systemd]
	// stopping is set once the guest is shutting down.
	stopping atomic.Bool

	mu    sync.Mutex
	env   map[string]string
	epoch int32
	byID  map[string]*process
	byKey map[string]*process
	ended []*process
}

// NewService takes charge of all of this process's children.
func NewService() (*Service, error) {
	var info unix.Sysinfo_t
	if err := unix.Sysinfo(&info); err != nil {
		return nil, err
	}
	outputBudget := int(info.Totalram / keptOutputShare)
	// Left alone, the heap would grow to twice the output that is kept. The
	// limit is soft: past it the collector only works harder.
	agentBytes := baseHeapBytes + outputBudget*5/4
	debug.SetMemoryLimit(int64(agentBytes))
	groups, err := newGroups(int(info.Freeram) - agentBytes)
	if err != nil {
		return nil, err
	}
	// The worker hangs up on a guest whose replies on their way pass SandboxArrivingBytes.
	execBytes := min(max(8<<20, 2*outputBudget), limits.SandboxArrivingBytes/2)
	return &Service{
		groups: groups, reaper: newReaper(), logs: output.NewStore(keptOutputBytes, outputBudget),
		execRoom: semaphore.NewWeighted(int64(execBytes)),
		byID:     map[string]*process{}, byKey: map[string]*process{},
	}, nil
}

// Configure sets the variables of later commands, and the epoch of positions.
func (s *Service) Configure(env map[string]string, epoch int32, forgetEnded bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.env, s.epoch = env, epoch
	if forgetEnded {
		s.forgetAllBut(0)
	}
}

// ChangeEnv changes the variables of later commands.
func (s *Service) ChangeEnv(set map[string]string, unset []string) {
	s.mu.Lock()
	defer s.mu.Unlock()
	env := map[string]string{} // Commands that are starting still read the old one.
	maps.Copy(env, s.env)
	for _, name := range unset {
		delete(env, name)
	}
	maps.Copy(env, set)
	s.env = env
}

// Env is the variables that a command gets if it names none, less those of its user.
func (s *Service) Env() map[string]string {
	env := map[string]string{"PATH": guest.DefaultPath}
	maps.Copy(env, trust.Env)
	s.mu.Lock()
	defer s.mu.Unlock()
	maps.Copy(env, s.env)
	return env
}

// ForgetKeys frees the idempotency keys, which in a fork are another sandbox's.
func (s *Service) ForgetKeys() {
	s.mu.Lock()
	defer s.mu.Unlock()
	clear(s.byKey)
}

func (s *Service) forgetAllBut(n int) {
	for len(s.ended) > n {
		s.forget(s.ended[0])
		s.ended = s.ended[1:]
	}
}

func (s *Service) forget(p *process) {
	delete(s.byID, p.id)
	if s.byKey[p.key] == p {
		delete(s.byKey, p.key)
	}
	p.log.Discard()
}

// start runs a command, or finds the one that the call's idempotency key ran.
// If lossless is set, it also returns a reader that has missed nothing.
func (s *Service) start(ctx context.Context, req request, opts options, lossless bool) (*process, *output.Reader, error) {
	s.haltIfStopping(false)
	p, fresh, err := s.admit(rpcmeta.Get(ctx, rpcmeta.IdempotencyKey), req)
	if err != nil {
		return nil, nil, err
	}
	reader := p.log.Follow(0, lossless)
	if fresh {
		s.mu.Lock()
		env := s.env
		s.mu.Unlock()
		if p.refusal = s.launch(p, req, opts, env); p.refusal != nil {
			s.mu.Lock()
			s.forget(p)
			s.mu.Unlock()
		}
		close(p.launched)
	}
	<-p.launched
	if p.refusal != nil {
		reader.Close()
		return nil, nil, p.refusal
	}
	return p, reader, nil
}

func (s *Service) admit(key string, req request) (p *process, fresh bool, err error) {
	var fingerprint []byte
	if key != "" {
		fingerprint = rpcmeta.Fingerprint(req)
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if p := s.byKey[key]; p != nil {
		if !bytes.Equal(p.fingerprint, fingerprint) {
			return nil, false, apierr.KeyReused.New("the idempotency key %q started another command; use a new key for each", key)
		}
		return p, false, nil
	}
	if len(s.byID)-len(s.ended) >= maxRunning {
		return nil, false, apierr.LimitReached.New("the sandbox already runs %d commands; wait for one or kill one", maxRunning)
	}
	p = &process{
		id: "p" + strings.ToLower(rand.Text()[:11]), key: key, fingerprint: fingerprint,
		log: s.logs.NewLog(), launched: make(chan struct{}), done: make(chan struct{}),
	}
	s.byID[p.id] = p
	if key != "" {
		s.byKey[key] = p
	}
	return p, true, nil
}

// end publishes a process's exit. All its output must be in the log.
func (s *Service) end(p *process, exit *airlockv1.Exit) {
	p.exit = exit
	s.mu.Lock()
	s.ended = append(s.ended, p)
	s.forgetAllBut(maxEnded)
	s.mu.Unlock()
	close(p.done)
	p.log.Close()
}

func (s *Service) find(id string) (*process, error) {
	s.mu.Lock()
	p := s.byID[id]
	s.mu.Unlock()
	if p == nil || !p.visible() {
		return nil, apierr.NoProcess.New("the sandbox has no process %q; `airlock ps` lists those that it remembers", id)
	}
	return p, nil
}

func (s *Service) all() []*process {
	s.mu.Lock()
	all := slices.Collect(maps.Values(s.byID))
	s.mu.Unlock()
	all = slices.DeleteFunc(all, func(p *process) bool { return !p.visible() })
	slices.SortFunc(all, func(a, b *process) int { return a.startTime.Compare(b.startTime) })
	return all
}

func (s *Service) position(offset int64) *airlockv1.Position {
	s.mu.Lock()
	defer s.mu.Unlock()
	return &airlockv1.Position{Epoch: s.epoch, Offset: offset}
}
