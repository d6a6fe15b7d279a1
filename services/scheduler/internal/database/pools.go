package database

import (
	"context"

	"github.com/jackc/pgx/v5/pgxpool"
)

// The connections of each pool but the core's, whose size is in the database's URL.
const (
	tenantConnections  = 4
	logConnections     = 3
	buildConnections   = 3
	storageConnections = 1
)

// Pools gives each job connections of its own, so that a flood of logs, builds or
// unknown keys leaves placement and workers' reports with theirs.
type Pools struct {
	// Core serves sandboxes and the fleet.
	Core *DB
	// Tenants serves tenants, keys and tokens.
	Tenants *DB
	// Logs serves the audit log and the egress log.
	Logs *DB
	// Builds serves templates, builds and uploads.
	Builds *DB
	// Storage serves collection and pruning.
	Storage *DB

	opened []*pgxpool.Pool
}

// Split opens the other pools with the settings of core, which stays the caller's to close.
func Split(ctx context.Context, core *pgxpool.Pool) (*Pools, error) {
	p := &Pools{Core: newDB(core)}
	sizes := map[**DB]int32{
		&p.Tenants: tenantConnections,
		&p.Logs:    logConnections,
		&p.Builds:  buildConnections,
		&p.Storage: storageConnections,
	}
	for field, size := range sizes {
		config := core.Config()
		config.MaxConns = size
		config.MinConns = 0
		config.MinIdleConns = 0
		pool, err := pgxpool.NewWithConfig(ctx, config)
		if err != nil {
			p.Close()
			return nil, err
		}
		p.opened = append(p.opened, pool)
		*field = newDB(pool)
	}
	return p, nil
}

// Close waits until their connections are no longer in use.
func (p *Pools) Close() {
	for _, pool := range p.opened {
		pool.Close()
	}
}
