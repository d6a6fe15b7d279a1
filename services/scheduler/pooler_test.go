package scheduler

import (
	"fmt"
	"net"
	"net/url"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/airlock/airlock/pkg/record"
	"github.com/airlock/airlock/pkg/testenv"
)

const pgBouncerConfig = `[databases]
postgres = host=%s user=airlock
[pgbouncer]
listen_addr = 127.0.0.1
listen_port = %s
unix_socket_dir =
auth_type = any
user = nobody
%s
`

// throughPgBouncer returns a URL that leads to a server through a new PgBouncer.
func throughPgBouncer(t *testing.T, server *testenv.Postgres, settings string) string {
	address := testenv.FreeAddress()
	_, port, err := net.SplitHostPort(address)
	noError(t, err)
	sockets := succeeds(url.Parse(server.URL))(t).Query().Get("host")
	config := filepath.Join(t.TempDir(), "pgbouncer.ini")
	noError(t, os.WriteFile(config, fmt.Appendf(nil, pgBouncerConfig, sockets, port, settings), 0o600))
	cmd := exec.Command(filepath.Join(succeeds(testenv.Bin())(t), "pgbouncer"), config)
	noError(t, cmd.Start())
	t.Cleanup(func() {
		noError(t, cmd.Process.Signal(syscall.SIGKILL))
		_ = cmd.Wait()
	})
	return "postgres://airlock@" + address + "/postgres?sslmode=disable"
}

func TestPgBouncerMustKeepSessions(t *testing.T) {
	testenv.NeedRoot(t)
	server := succeeds(testenv.StartPostgres(t.Context(), os.DevNull))(t)
	t.Cleanup(func() { noError(t, server.Close()) })
	succeeds(record.Open(t.Context(), server.URL))(t).Close()
	for settings, refused := range map[string]bool{
		"pool_mode = session":                             false,
		"pool_mode = transaction":                         true,
		"pool_mode = transaction\ndefault_pool_size = 1":  true,
		"pool_mode = transaction\nserver_round_robin = 1": true,
	} {
		t.Run(settings, func(t *testing.T) {
			pool := succeeds(record.Open(t.Context(), throughPgBouncer(t, server, settings)))(t)
			defer pool.Close()
			err := Migrate(t.Context(), pool)
			if !refused {
				noError(t, err)
			} else if err == nil || !strings.Contains(err.Error(), "PgBouncer") {
				t.Errorf("got %v, want a refusal that names PgBouncer", err)
			}
		})
	}
}
