package stack

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"path/filepath"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/airlock/airlock/pkg/cgroup"
	"github.com/airlock/airlock/pkg/guestkit"
	"github.com/airlock/airlock/pkg/image"
	"github.com/airlock/airlock/pkg/outbound"
	"github.com/airlock/airlock/pkg/pgserver"
	"github.com/airlock/airlock/pkg/settings"
	"github.com/airlock/airlock/pkg/view"
	"github.com/airlock/airlock/pkg/vmm/qemu"
	"github.com/airlock/airlock/pkg/vmnet"
	"github.com/airlock/airlock/services/worker"
)

// finding is the result of one check.
type finding struct {
	Name string `json:"name"`
	// Status is "ok", "note" for what limits the stack, or "missing" for what stops it.
	Status string `json:"status"`
	Detail string `json:"detail"`
	Remedy string `json:"remedy"`
}

type findings []finding

const missing, note = "missing", "note"

// add records a check. If err is set, it has the given status and remedy.
func (f *findings) add(name, detail string, err error, status, remedy string) {
	if err == nil {
		*f = append(*f, finding{Name: name, Status: "ok", Detail: detail})
	} else {
		*f = append(*f, finding{Name: name, Status: status, Detail: strings.ReplaceAll(err.Error(), "\n", "; "), Remedy: remedy})
	}
}

func (f *findings) program(name, pkg, status string) {
	path, err := image.FindProgram(name)
	if err != nil {
		err = errors.New("not installed")
	}
	f.add(name, path, err, status, "apt-get install "+pkg)
}

// prerequisites checks what a stack cannot start without.
func prerequisites(ctx context.Context) (f findings) {
	config, err1 := guestkit.FromEnv(io.Discard)
	_, err2 := worker.Capacity()
	_, err3 := settings.Home()
	_, err4 := outbound.FromEnv()
	f.add("settings", "valid", errors.Join(err1, err2, err3, err4, checkStoreSetting(ctx)), missing, "correct or unset it; see docs/stack.md")

	_, err := os.Stat(config.Agent)
	f.add("agent", config.Agent, err, missing, "run `make build`, and keep the three programs in one folder")
	version, err := cgroup.Version()
	if err == nil && os.Geteuid() == 0 {
		err = cgroup.Check()
	}
	f.add("cgroups", fmt.Sprint("v", version), err, missing,
		"mount the memory, cpu and pids controllers, writable; in a container, share the host's cgroup namespace")
	_, err = os.Stat("/dev/net/tun")
	f.add("tun", "/dev/net/tun", err, missing, "modprobe tun; in a container, pass --device /dev/net/tun")
	f.add("FUSE", "/dev/fuse", view.Check(), missing, "modprobe fuse; in a container, pass --device /dev/fuse")
	if os.Geteuid() == 0 && err == nil {
		f.add("namespaces", "network namespaces, taps and nftables work", vmnet.Check(), missing,
			"modprobe nf_tables nft_tproxy nft_reject_inet; in a container, add the capabilities SYS_ADMIN and NET_ADMIN")
	}

	f.program("mkfs.ext4", "e2fsprogs", missing)
	f.program("debugfs", "e2fsprogs", missing)
	if config.VMM != "firecracker" && (config.VMM == "qemu" || !config.HasFirecracker(ctx)) {
		f.program(qemu.Program, "qemu-system-x86", missing)
	}
	if os.Getenv("AIRLOCK_DATABASE_URL") == "" {
		dir, err := pgserver.Find(ctx, "")
		f.add("postgres", dir, err, missing, "apt-get install postgresql, or set AIRLOCK_DATABASE_URL")
	}
	if !config.Cache.Filled(config.Kernel) {
		f.program("mmdebstrap", "mmdebstrap", missing)
		f.program("depmod", "kmod", missing)
		f.program("unshare", "util-linux", missing)
	}
	return f
}

func requirePrerequisites(ctx context.Context) error {
	if os.Geteuid() != 0 {
		return errors.New("this needs root; use sudo")
	}
	var lines []string
	for _, f := range prerequisites(ctx) {
		if f.Status == missing {
			lines = append(lines, fmt.Sprintf("\n  %s: %s\n    remedy: %s", f.Name, f.Detail, f.Remedy))
		}
	}
	if lines != nil {
		return errors.New("this machine is not ready:" + strings.Join(lines, ""))
	}
	return nil
}

// Doctor reports on all that a stack needs, and fails if something is missing.
func Doctor(ctx context.Context, out io.Writer, asJSON bool) error {
	f := prerequisites(ctx)
	f.addCircumstances(ctx)
	problems := 0
	for _, one := range f {
		if one.Status == missing {
			problems++
		}
		if !asJSON {
			fmt.Fprintf(out, "%-8s %-19s %s\n", one.Status, one.Name, one.Detail)
			if one.Remedy != "" {
				fmt.Fprintf(out, "%-28s remedy: %s\n", "", one.Remedy)
			}
		}
	}
	if asJSON {
		if err := json.NewEncoder(out).Encode(f); err != nil {
			return err
		}
	}
	if problems > 0 {
		return fmt.Errorf("%d of the checks failed", problems)
	}
	return nil
}

func (f *findings) addCircumstances(ctx context.Context) {
	if os.Geteuid() != 0 {
		f.add("root", "", errors.New("not root, so some checks were left out"), note, "sudo airlock doctor")
	} else {
		f.add("kvm", "/dev/kvm opens", guestkit.OpenKVM(), note, "enable virtualisation, or accept slow emulation")
		if config, err := guestkit.FromEnv(io.Discard); err == nil && config.Cache.Filled(config.Kernel) {
			kit, err := guestkit.Prepare(ctx, config)
			if err != nil {
				f.add("vmm", "", err, missing, "install QEMU or Firecracker, or unset AIRLOCK_VMM")
			} else {
				f.add("vmm", kit.Why, nil, "", "")
			}
		}
	}
	dir, err := settings.Home()
	if err != nil {
		return
	}
	f.add("disk", "over 4 GiB free for "+dir, checkSpace(dir), note, "free some space, or set AIRLOCK_HOME")
	if running, err := askSupervisor(ctx, dir, askReady); running {
		f.add("stack", "running in "+dir, err, missing, "airlock down, then airlock up")
		return
	}
	listener, err := new(net.ListenConfig).Listen(ctx, "tcp", settings.Listen())
	if err == nil {
		listener.Close()
	}
	f.add("port", settings.Listen()+" is free", err, missing, "stop what listens there, or set AIRLOCK_LISTEN")
}

func checkSpace(dir string) error {
	var st unix.Statfs_t
	for unix.Statfs(dir, &st) != nil && dir != "/" {
		dir = filepath.Dir(dir)
	}
	if free := st.Bavail * uint64(st.Bsize); free < 4<<30 {
		return fmt.Errorf("only %d MiB are free under %s", free>>20, dir)
	}
	return nil
}
