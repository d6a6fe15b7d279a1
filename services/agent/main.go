// Command airlock-agent is PID 1 of every guest. It sets the machine up, then
// runs commands and moves files for the host.
package main

import (
	"fmt"
	"log"
	"os"
	"os/signal"
	"slices"
	"syscall"

	"google.golang.org/grpc"

	"github.com/airlock/airlock/pkg/api/agentv1"
	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/limits"
	"github.com/airlock/airlock/pkg/recovery"
	"github.com/airlock/airlock/services/agent/internal/boot"
	"github.com/airlock/airlock/services/agent/internal/changes"
	"github.com/airlock/airlock/services/agent/internal/environment"
	"github.com/airlock/airlock/services/agent/internal/files"
	"github.com/airlock/airlock/services/agent/internal/identity"
	"github.com/airlock/airlock/services/agent/internal/ports"
	"github.com/airlock/airlock/services/agent/internal/power"
	"github.com/airlock/airlock/services/agent/internal/process"
	"github.com/airlock/airlock/services/agent/internal/replay"
	"github.com/airlock/airlock/services/agent/internal/trust"
	"github.com/airlock/airlock/services/agent/internal/unread"
	"github.com/airlock/airlock/services/agent/internal/volumes"
)

// unreadShare is the part of the guest's memory that replies may take while they wait for readers.
const unreadShare = 4

// ownFiles are those that the agent writes or mounts, which are no change of the user's.
var ownFiles = slices.Concat(trust.Files, environment.Files, boot.ContainerFolders, []string{
	"/etc/hosts", "/etc/hostname", "/etc/resolv.conf", "/etc/machine-id",
	"/dev", "/proc", "/sys", "/run", "/lib/modules", "/usr/lib/modules",
})

func init() { limits.FitBuffersToChunks() }

func main() {
	log.SetFlags(0)
	log.SetPrefix("airlock-agent: ")
	if os.Args[0] == process.SystemdLauncher {
		process.RunSystemd(os.Args[1:])
		os.Exit(1)
	}
	if os.Getpid() != 1 {
		os.Exit(runCommand(os.Args[1:]))
	}
	// Its exit panics the kernel, and the host reports the console.
	log.Fatal(run())
}

func run() error {
	// A stray `kill 1` must not end the machine. Ignoring the signals outright
	// would be inherited by every command.
	signal.Notify(make(chan os.Signal, 1), syscall.SIGHUP, syscall.SIGINT, syscall.SIGQUIT, syscall.SIGTERM, syscall.SIGABRT, syscall.SIGPIPE)

	disk, err := boot.Filesystems()
	if err != nil {
		return fmt.Errorf("set up filesystems: %w", err)
	}
	drives, err := volumes.New()
	if err != nil {
		return fmt.Errorf("find the drives for volumes: %w", err)
	}
	processes, err := process.NewService()
	if err != nil {
		return fmt.Errorf("set up cgroups: %w", err)
	}
	listener, err := boot.Network()
	if err != nil {
		return fmt.Errorf("set up the network: %w", err)
	}
	var machine syscall.Sysinfo_t
	if err := syscall.Sysinfo(&machine); err != nil {
		return fmt.Errorf("read the size of memory: %w", err)
	}
	limitUnread := unread.Limit(int64(machine.Totalram / unreadShare))
	callers := identity.Track(listener)
	var replays replay.Memory
	server := grpc.NewServer(append(limits.ServerOptions(),
		grpc.StaticStreamWindowSize(limits.GuestWindowBytes),
		// A new goroutine would grow its stack anew in every call. Further calls still get one.
		grpc.NumStreamWorkers(1),
		// A panic would end the guest. The inner recovery lets a retry learn of the failure.
		grpc.ChainUnaryInterceptor(recovery.Unary, replays.Unary, recovery.Unary),
		grpc.ChainStreamInterceptor(recovery.Stream, replays.Stream, limitUnread, recovery.Stream),
	)...)
	agentv1.RegisterAgentServiceServer(server, &identity.Service{
		Processes:   processes,
		Callers:     callers,
		Replays:     &replays,
		Disk:        disk,
		Volumes:     drives,
		Power:       power.New(processes),
		Environment: &environment.Publisher{Systemctl: processes.Systemctl},
	})
	airlockv1.RegisterProcessServiceServer(server, processes)
	airlockv1.RegisterFileServiceServer(server, &files.Service{
		Trees: changes.Trees{Upper: disk.Upper, Template: disk.Template, Root: disk.Root, Hidden: ownFiles},
	})
	airlockv1.RegisterPortServiceServer(server, ports.Service{})
	return server.Serve(callers)
}
