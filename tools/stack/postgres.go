package stack

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"syscall"

	"github.com/airlock/airlock/pkg/confine"
	"github.com/airlock/airlock/pkg/home"
	"github.com/airlock/airlock/pkg/pgserver"
)

// startPostgres runs a server that listens on no port. Its socket is in a folder
// that only root can reach, and which the returned binds show to one service.
func (p *plan) startPostgres(ctx context.Context) (url string, access []confine.Bind, err error) {
	uid, dir, sockets := p.user(userPostgres), filepath.Join(p.dir, "postgres"), filepath.Join(p.runDir(), "postgres")
	if err := errors.Join(privateDir(dir, uid), privateDir(sockets, uid), os.Chmod(sockets, 0o755)); err != nil {
		return "", nil, err
	}
	// Postgres insists that its user has a name.
	passwd := filepath.Join(p.runDir(), "passwd")
	if err := os.WriteFile(passwd, fmt.Appendf(nil, "airlock:x:%d:%[1]d::/tmp:/bin/false\n", uid), 0o644); err != nil {
		return "", nil, err
	}
	access = []confine.Bind{{Source: sockets, Target: "sockets", Writable: true}}
	cmd := confine.Command{UID: uid, Env: []string{"PATH=/usr/bin:/bin", "TZ=UTC"}, View: &confine.View{
		At:    sandboxedTmp,
		Binds: append(access, confine.Bind{Source: dir, Target: "postgres", Writable: true}),
		Cover: map[string]string{"/etc/passwd": passwd},
	}}

	major, err := os.ReadFile(filepath.Join(dir, "data", "PG_VERSION"))
	fresh := errors.Is(err, fs.ErrNotExist)
	if err != nil && !fresh {
		return "", nil, err
	}
	bin, err := pgserver.Find(ctx, strings.TrimSpace(string(major)))
	if err == nil && fresh {
		err = p.initDatabase(ctx, cmd, bin, dir)
	}
	if err != nil {
		return "", nil, err
	}
	cmd.Path = filepath.Join(bin, "postgres")
	cmd.Args = []string{cmd.Path, "-D", sandboxedTmp + "/postgres/data", "-k", sandboxedTmp + "/sockets", "-c", "listen_addresses=",
		"-c", "dynamic_shared_memory_type=mmap", "-c", "jit=off", "-c", "log_checkpoints=off",
		// A full worker and a repeated idempotency key are errors to Postgres, and routine to us.
		"-c", "log_min_messages=log"}
	const fastShutdown = syscall.SIGINT
	address := "postgres:///postgres?user=airlock&host=" + sandboxedTmp + "/sockets"
	return address, access[:1:1], p.keepRunning("postgres", cmd, fastShutdown, nil)
}

// initDatabase works in a folder of another name, so an interrupted run leaves
// no half-made database.
func (p *plan) initDatabase(ctx context.Context, cmd confine.Command, bin, dir string) error {
	log, err := openLog(home.LogFile(p.dir, "postgres"))
	if err != nil {
		return err
	}
	defer log.Close()
	if err := os.RemoveAll(filepath.Join(dir, "new")); err != nil {
		return err
	}
	cmd.Path, cmd.Files, cmd.ParentDeath = filepath.Join(bin, "initdb"), []*os.File{nil, log, log}, syscall.SIGKILL
	cmd.Args = []string{cmd.Path, "-D", sandboxedTmp + "/postgres/new", "-U", "airlock", "--auth=trust", "--encoding=UTF8", "--locale=C", "--data-checksums"}
	process, err := confine.Start(cmd)
	if err != nil {
		return err
	}
	defer context.AfterFunc(ctx, func() { process.Signal(syscall.SIGTERM) })()
	if err := process.Wait(); err != nil {
		return fmt.Errorf("initdb: %w:\n%s", err, lastLines(log))
	}
	return os.Rename(filepath.Join(dir, "new"), filepath.Join(dir, "data"))
}
