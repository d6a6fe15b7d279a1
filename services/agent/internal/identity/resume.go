package identity

import (
	"context"
	"errors"
	"log"
	"os"
	"regexp"
	"time"

	"golang.org/x/sys/unix"
	"google.golang.org/grpc/peer"

	"github.com/airlock/airlock/pkg/api/agentv1"
	"github.com/airlock/airlock/pkg/apierr"
	"github.com/airlock/airlock/pkg/rawtext"
	"github.com/airlock/airlock/services/agent/internal/account"
)

// Resume implements agentv1.AgentServiceServer.
func (s *Service) Resume(ctx context.Context, req *agentv1.ResumeRequest) (*agentv1.ResumeResponse, error) {
	// The time is a little old when it arrives, so it must not set back a clock that ran on.
	if now := unix.NsecToTimespec(req.UnixNanos); time.Now().UnixNano() < req.UnixNanos {
		if err := unix.ClockSettime(unix.CLOCK_REALTIME, &now); err != nil {
			return nil, apierr.Internal.New("set the clock: %v", err)
		}
	}
	moved := req.Moved
	if moved == nil {
		return &agentv1.ResumeResponse{}, nil
	}
	env, err := rawtext.DecodeEnv(moved.Env)
	if err != nil {
		return nil, apierr.Invalid.New("env: %v", err)
	}
	// The workload is running again. What it has done to the guest, such as filling
	// the disk or removing /dev/urandom, must not keep it from waking.
	problems := reseed(moved.Entropy)
	if moved.Hostname != "" {
		problems = errors.Join(problems, unix.Sethostname([]byte(moved.Hostname)))
	}
	if moved.MachineId != "" {
		problems = errors.Join(problems, rename(moved.Hostname, moved.MachineId))
		s.Processes.ForgetKeys()
		s.Replays.Forget()
	}
	account.SetDefaults(moved.Defaults)
	s.Processes.Configure(env, moved.Epoch, false)
	s.publishEnv()
	if caller, ok := peer.FromContext(ctx); ok {
		s.Callers.closeAllBut(caller.Addr)
	}
	if problems = errors.Join(problems, resetConnections()); problems != nil {
		log.Print(problems)
	}
	return &agentv1.ResumeResponse{}, nil
}

var ownAddress = regexp.MustCompile(`(?m)^127\.0\.1\.1[ \t]+\S+`)

// rename keeps what the workload has added to /etc/hosts.
func rename(hostname, machineID string) error {
	hosts, _ := os.ReadFile("/etc/hosts")
	line := "127.0.1.1\t" + hostname
	text := ownAddress.ReplaceAllLiteralString(string(hosts), line)
	if !ownAddress.Match(hosts) {
		text = line + "\n" + text
	}
	return errors.Join(setMachineID(machineID), overwrite("/etc/hostname", hostname+"\n"), overwrite("/etc/hosts", text))
}
