package simulation

import (
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/airlock/airlock/pkg/record"
	"github.com/airlock/airlock/pkg/testenv"
	"github.com/airlock/airlock/services/scheduler"
)

var (
	postgres  *testenv.Postgres
	databases atomic.Int32
)

// clockSchema shadows Postgres's own clocks with one that the test sets. It is a sequence, since
// that is outside transactions. It starts where a bubble's clock does, at the year 2000.
const clockSchema = `
CREATE SCHEMA sim;
CREATE SEQUENCE sim.clock START 946684800000000;
CREATE FUNCTION sim.now() RETURNS timestamptz LANGUAGE sql STABLE
    AS $$ SELECT 'epoch'::timestamptz + last_value * interval '1 microsecond' FROM sim.clock $$;
CREATE FUNCTION sim.clock_timestamp() RETURNS timestamptz LANGUAGE sql STABLE AS 'SELECT sim.now()';
`

func TestMain(m *testing.M) {
	if err := runTests(m); err != nil {
		fmt.Println(err)
		os.Exit(1)
	}
}

func runTests(m *testing.M) (err error) {
	if os.Geteuid() != 0 {
		return errors.New("these tests need root to start Postgres; `make test` uses sudo")
	}
	ctx := context.Background()
	if postgres, err = testenv.StartPostgres(ctx, os.DevNull); err != nil {
		return err
	}
	defer postgres.Close()
	if err := makeTemplateDatabase(ctx); err != nil {
		return err
	}
	if m.Run() != 0 {
		return errors.New("a test failed")
	}
	return nil
}

func urlOf(database string) string {
	return strings.Replace(postgres.URL, "/postgres?", "/"+database+"?", 1)
}

// makeTemplateDatabase migrates one database, of which each test gets a copy.
func makeTemplateDatabase(ctx context.Context) error {
	admin, err := record.Open(ctx, postgres.URL)
	if err != nil {
		return err
	}
	defer admin.Close()
	for _, statement := range []string{
		"ALTER ROLE airlock SET search_path = public, sim, pg_catalog",
		"ALTER ROLE airlock SET synchronous_commit = off",             // Postgres itself never crashes here.
		"ALTER ROLE airlock SET plan_cache_mode = force_generic_plan", // Few connections live to gain from planning twice.
		"CREATE DATABASE migrated",
	} {
		if _, err := admin.Exec(ctx, statement); err != nil {
			return err
		}
	}
	pool, err := record.Open(ctx, urlOf("migrated"))
	if err != nil {
		return err
	}
	defer pool.Close()
	if _, err := pool.Exec(ctx, clockSchema); err != nil {
		return err
	}
	return scheduler.Migrate(ctx, pool)
}

// database is one test's copy.
type database struct {
	url string

	mu sync.Mutex
	// clock is the time that Postgres was last told.
	clock int64
}

func newDatabase(t *testing.T) *database {
	name := fmt.Sprint("run", databases.Add(1))
	_, err := postgres.Query(t.Context(), "CREATE DATABASE "+name+" TEMPLATE migrated")
	check(t, err)
	t.Cleanup(func() {
		_, err := postgres.Query(context.Background(), "DROP DATABASE "+name+" WITH (FORCE)")
		check(t, err)
	})
	return &database{url: urlOf(name)}
}

// connect opens a pool that tells Postgres the time before each use. beforeWrite, if set,
// decides the fate of each message to the server.
func (d *database) connect(t *testing.T, beforeWrite func() writeFate) *pgxpool.Pool {
	config, err := pgxpool.ParseConfig(d.url)
	check(t, err)
	config.MaxConns = 4
	config.ShouldPing = func(context.Context, pgxpool.ShouldPingParams) bool { return false }
	config.PrepareConn = func(ctx context.Context, conn *pgx.Conn) (bool, error) {
		err := d.tellTime(ctx, conn)
		return err == nil, err
	}
	if beforeWrite != nil {
		config.ConnConfig.DialFunc = func(ctx context.Context, network, address string) (net.Conn, error) {
			if beforeWrite() != delivered {
				return nil, errCut
			}
			conn, err := new(net.Dialer).DialContext(ctx, network, address)
			return &faultyConn{Conn: conn, beforeWrite: beforeWrite}, err
		}
	}
	pool, err := pgxpool.NewWithConfig(context.Background(), config)
	check(t, err)
	return pool
}

func (d *database) tellTime(ctx context.Context, conn *pgx.Conn) error {
	d.mu.Lock()
	defer d.mu.Unlock()
	now := time.Now().UnixMicro()
	if now == d.clock {
		return nil
	}
	if _, err := conn.Exec(ctx, "SELECT setval('sim.clock', $1)", now); err != nil {
		return err
	}
	d.clock = now
	return nil
}

// writeFate is what becomes of one message to Postgres.
type writeFate int

const (
	delivered writeFate = iota
	// neverSent breaks the connection before the message.
	neverSent
	// answerLost breaks it after the server has acted, so a commit may have happened unseen.
	answerLost
)

var errCut = errors.New("the simulation has cut the connection")

type faultyConn struct {
	net.Conn
	beforeWrite func() writeFate
	loseAnswer  atomic.Bool
}

func (c *faultyConn) Write(p []byte) (int, error) {
	switch c.beforeWrite() {
	case neverSent:
		c.Close()
		return 0, errCut
	case answerLost:
		c.loseAnswer.Store(true)
	}
	return c.Conn.Write(p)
}

func (c *faultyConn) Read(p []byte) (int, error) {
	n, err := c.Conn.Read(p)
	if c.loseAnswer.Load() {
		c.Close()
		return 0, errCut
	}
	return n, err
}
