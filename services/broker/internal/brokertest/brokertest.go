// Package brokertest gives tests of the broker's parts a real database, a vault, and hosts on loopback.
package brokertest

import (
	"encoding/pem"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"testing"

	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/jackc/pgx/v5/stdlib"
	"github.com/pressly/goose/v3"

	"github.com/airlock/airlock/pkg/outbound"
	"github.com/airlock/airlock/pkg/record"
	"github.com/airlock/airlock/pkg/testenv"
	"github.com/airlock/airlock/services/broker/internal/vault"
)

// Rig is what brokers share.
type Rig struct {
	Server   *testenv.Postgres
	Postgres *pgxpool.Pool
	Vault    *vault.Vault
	// Dialer can reach 127.0.0.1, and no other private address.
	Dialer *outbound.Dialer
	// Hosts is served with TLS at URL.
	Hosts *http.ServeMux
	URL   string
}

// Must ends the test if there is an error.
func Must[T any](value T, err error) func(*testing.T) T {
	return func(t *testing.T) T {
		t.Helper()
		if err != nil {
			t.Fatal(err)
		}
		return value
	}
}

// New starts a Rig for a test in a folder beside this package's.
func New(t *testing.T) *Rig {
	testenv.NeedRoot(t)
	r := &Rig{Server: Must(testenv.StartPostgres(t.Context(), os.DevNull))(t), Hosts: http.NewServeMux()}
	t.Cleanup(func() { r.Server.Close() })
	r.Postgres = Must(record.Open(t.Context(), r.Server.URL))(t)
	t.Cleanup(r.Postgres.Close)
	conn := stdlib.OpenDBFromPool(r.Postgres)
	defer conn.Close()
	migrations := Must(goose.NewProvider(goose.DialectPostgres, conn, os.DirFS("../../../scheduler/sql/migrations")))(t)
	Must(migrations.Up(t.Context()))(t)
	r.Vault = Must(vault.Open(vault.File(filepath.Join(t.TempDir(), "keys.json")), true))(t)

	server := httptest.NewTLSServer(r.Hosts)
	t.Cleanup(server.Close)
	r.URL = server.URL
	roots := filepath.Join(t.TempDir(), "roots.pem")
	root := pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: server.Certificate().Raw})
	Must(0, os.WriteFile(roots, root, 0o600))(t)
	t.Setenv("AIRLOCK_EGRESS_CA_FILE", roots)
	t.Setenv("AIRLOCK_EGRESS_ALLOW_PRIVATE", "127.0.0.1")
	r.Dialer = Must(outbound.FromEnv())(t)
	return r
}
