// Package identity serves the worker's own calls. Above all it makes a restored
// guest differ from the other clones of its snapshot.
package identity

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"log"
	"maps"
	"os"
	"path/filepath"
	"sync"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/airlock/airlock/pkg/api/agentv1"
	"github.com/airlock/airlock/pkg/apierr"
	"github.com/airlock/airlock/pkg/guest"
	"github.com/airlock/airlock/pkg/rawtext"
	"github.com/airlock/airlock/services/agent/internal/account"
	"github.com/airlock/airlock/services/agent/internal/boot"
	"github.com/airlock/airlock/services/agent/internal/environment"
	"github.com/airlock/airlock/services/agent/internal/power"
	"github.com/airlock/airlock/services/agent/internal/process"
	"github.com/airlock/airlock/services/agent/internal/replay"
	"github.com/airlock/airlock/services/agent/internal/trust"
	"github.com/airlock/airlock/services/agent/internal/volumes"
)

// Service implements the agent's own RPCs.
type Service struct {
	agentv1.UnimplementedAgentServiceServer
	Processes   *process.Service
	Callers     *Callers
	Replays     *replay.Memory
	Disk        *boot.Disk
	Volumes     *volumes.Set
	Power       *power.Switch
	Environment *environment.Publisher

	syncing sync.Mutex
}

// Ping implements agentv1.AgentServiceServer.
func (s *Service) Ping(context.Context, *agentv1.PingRequest) (*agentv1.PingResponse, error) {
	return &agentv1.PingResponse{Protocol: guest.Protocol}, nil
}

// Configure implements agentv1.AgentServiceServer.
func (s *Service) Configure(_ context.Context, req *agentv1.ConfigureRequest) (*agentv1.ConfigureResponse, error) {
	env, err := rawtext.DecodeEnv(req.Env)
	if err != nil {
		return nil, apierr.Invalid.New("env: %v", err)
	}
	now := unix.NsecToTimespec(req.UnixNanos)
	if err = unix.ClockSettime(unix.CLOCK_REALTIME, &now); len(req.Entropy) > 0 {
		err = errors.Join(err, reseed(req.Entropy), setMachineID(req.MachineId))
	}
	if err := errors.Join(
		err,
		unix.Sethostname([]byte(req.Hostname)),
		overwrite("/etc/hostname", req.Hostname+"\n"),
		overwrite("/etc/hosts", "127.0.0.1\tlocalhost\n::1\tlocalhost ip6-localhost ip6-loopback\n127.0.1.1\t"+req.Hostname+"\n"),
	); err != nil {
		return nil, apierr.Internal.New("%v", err)
	}
	account.SetDefaults(req.Defaults)
	s.Processes.Configure(env, req.Epoch, req.ForgetProcesses)
	s.publishEnv()
	return &agentv1.ConfigureResponse{}, nil
}

// Trust implements agentv1.AgentServiceServer.
func (s *Service) Trust(_ context.Context, req *agentv1.TrustRequest) (*agentv1.TrustResponse, error) {
	if err := trust.Install(req.Roots); err != nil {
		return nil, apierr.Internal.New("%v", err)
	}
	trust.InstallInBrowsers(req.Roots)
	return &agentv1.TrustResponse{}, nil
}

// ChangeEnv implements agentv1.AgentServiceServer.
func (s *Service) ChangeEnv(_ context.Context, req *agentv1.ChangeEnvRequest) (*agentv1.ChangeEnvResponse, error) {
	set, err := rawtext.DecodeEnv(req.SetEncoded)
	if err != nil {
		return nil, apierr.Invalid.New("env: %v", err)
	}
	maps.Copy(set, req.Set)
	unset := make([]string, len(req.Unset))
	for i, name := range req.Unset {
		unset[i], _ = rawtext.Decode(name) // One that is malformed was never set.
	}
	s.Processes.ChangeEnv(set, unset)
	s.publishEnv()
	return &agentv1.ChangeEnvResponse{}, nil
}

// publishEnv only logs a failure, since commands get their variables even with a full disk.
func (s *Service) publishEnv() {
	if err := s.Environment.Publish(s.Processes.Env()); err != nil {
		log.Print(err)
	}
}

// setMachineID keeps a running journald's files in reach, which journalctl looks for under the present id.
func setMachineID(id string) error {
	const file, journals = "/etc/machine-id", "/var/log/journal/"
	if before, _ := os.ReadFile(file); len(before) == len(id)+1 {
		if journal, err := filepath.EvalSymlinks(journals + string(before[:len(id)])); err == nil {
			_ = os.Symlink(filepath.Base(journal), journals+id) // Then journalctl shows nothing until a restart.
		}
	}
	return overwrite(file, id+"\n")
}

// overwrite writes in place, since truncating to nothing first would make ext4
// flush the file and double the cost of a claim.
func overwrite(path, text string) error {
	const flags = unix.O_WRONLY | unix.O_CREAT | unix.O_CLOEXEC | unix.O_NONBLOCK
	fd, err := unix.Open(path, flags, 0o644)
	if err != nil && os.RemoveAll(path) == nil { // An image may have a link to nowhere there.
		fd, err = unix.Open(path, flags, 0o644)
	}
	if err != nil {
		return &os.PathError{Op: "open", Path: path, Err: err}
	}
	defer unix.Close(fd)
	var st unix.Stat_t
	if _, err = unix.Write(fd, []byte(text)); err == nil {
		err = unix.Fstat(fd, &st)
	}
	if err == nil && st.Size > int64(len(text)) {
		err = unix.Ftruncate(fd, int64(len(text)))
	}
	if err != nil {
		return &os.PathError{Op: "write", Path: path, Err: err}
	}
	return nil
}

// reseed mixes entropy into the kernel's pool, and has the generator take it up
// at once rather than within a minute.
func reseed(entropy []byte) error {
	fd, err := unix.Open("/dev/urandom", unix.O_WRONLY|unix.O_CLOEXEC, 0)
	if err != nil {
		return fmt.Errorf("open /dev/urandom: %w", err)
	}
	defer unix.Close(fd)
	info := binary.NativeEndian.AppendUint32(nil, uint32(len(entropy)*8))
	info = append(binary.NativeEndian.AppendUint32(info, uint32(len(entropy))), entropy...)
	if _, _, errno := unix.Syscall(unix.SYS_IOCTL, uintptr(fd), unix.RNDADDENTROPY, uintptr(unsafe.Pointer(&info[0]))); errno != 0 {
		return fmt.Errorf("add entropy: %w", errno)
	}
	if err := unix.IoctlSetInt(fd, unix.RNDRESEEDCRNG, 0); err != nil {
		return fmt.Errorf("reseed: %w", err)
	}
	return nil
}
