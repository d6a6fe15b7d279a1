package testenv

import (
	"context"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"

	"github.com/airlock/airlock/pkg/confine"
	"github.com/airlock/airlock/pkg/pgserver"
)

// nobody runs Postgres, which refuses root and insists on a user with a name.
const nobody = 65534

// Postgres is a server with the default settings, on a socket that only root and
// its own user can reach.
type Postgres struct {
	Part
	URL      string
	dir, bin string
}

// StartPostgres makes a new cluster, and starts its server with the log in a file.
func StartPostgres(ctx context.Context, log string) (p *Postgres, err error) {
	p = new(Postgres)
	if p.bin, err = pgserver.Find(ctx, ""); err != nil {
		return nil, err
	}
	if p.dir, err = os.MkdirTemp("", "airlock-postgres-"); err != nil {
		return nil, err
	}
	p.URL, p.log = "postgres:///postgres?user=airlock&host="+p.dir, log
	p.cmd = confine.Command{
		Path: filepath.Join(p.bin, "postgres"), UID: nobody, ParentDeath: syscall.SIGQUIT,
		Args: []string{filepath.Join(p.bin, "postgres"), "-D", p.dir + "/data", "-k", p.dir, "-c", "listen_addresses="},
	}
	if err = os.Chown(p.dir, nobody, nobody); err == nil {
		_, err = p.run(ctx, "initdb", "-D", "data", "-U", "airlock", "--auth=trust", "--encoding=UTF8", "--locale=C", "--no-sync")
	}
	if err == nil {
		err = p.Start()
	}
	return p, err
}

func (p *Postgres) run(ctx context.Context, program string, args ...string) (string, error) {
	cmd := exec.CommandContext(ctx, filepath.Join(p.bin, program), args...)
	cmd.Dir, cmd.SysProcAttr = p.dir, &syscall.SysProcAttr{Credential: &syscall.Credential{Uid: nobody, Gid: nobody}}
	cmd.Env = []string{"PATH=/usr/bin:/bin"}
	out, err := cmd.CombinedOutput()
	if err != nil {
		err = fmt.Errorf("%s: %w: %s", program, err, out)
	}
	return strings.TrimSpace(string(out)), err
}

// Query runs SQL, and returns its rows as text.
func (p *Postgres) Query(ctx context.Context, sql string) (string, error) {
	return p.run(ctx, "psql", "-XAtq", "-v", "ON_ERROR_STOP=1", "-d", p.URL, "-c", sql)
}

// Backup takes a backup as the manual says to.
func (p *Postgres) Backup(ctx context.Context) error {
	_, err := p.run(ctx, "pg_dump", "--format=custom", "--file=backup", p.URL)
	return err
}

// Restore goes back to the last backup.
func (p *Postgres) Restore(ctx context.Context) error {
	_, err := p.run(ctx, "pg_restore", "--clean", "--if-exists", "--single-transaction", "--dbname", p.URL, "backup")
	return err
}

// Close stops the server, and removes its data.
func (p *Postgres) Close() error {
	p.Stop(syscall.SIGQUIT)
	return os.RemoveAll(p.dir)
}
