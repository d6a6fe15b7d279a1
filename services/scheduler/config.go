package scheduler

import (
	"errors"
	"fmt"
	"os"
	"time"

	"github.com/airlock/airlock/pkg/authority"
	"github.com/airlock/airlock/pkg/bus"
	"github.com/airlock/airlock/pkg/settings"
)

const (
	// minLostAfter leaves room for a few reports within each lease.
	minLostAfter    = 4 * bus.BeatInterval
	minIdentityLife = 10 * time.Second
)

// Config is a scheduler's settings. docs/settings.md describes each.
type Config struct {
	Authority        *authority.Authority
	IdentityLife     time.Duration
	FirstKeySHA256   string
	LostAfter        time.Duration
	Grace            time.Duration
	StoreFailedAfter time.Duration
	AuditLife        time.Duration
	BuildCacheMiB    int32
	BuildCacheLife   time.Duration
	BuildsPerTenant  int32
}

// DefaultConfig has all but the authority.
func DefaultConfig() Config {
	const day = 24 * time.Hour
	return Config{
		IdentityLife:     30 * day,
		LostAfter:        2 * time.Minute,
		Grace:            time.Hour,
		StoreFailedAfter: 5 * time.Minute,
		AuditLife:        90 * day,
		BuildCacheMiB:    64 << 10,
		BuildCacheLife:   7 * day,
		BuildsPerTenant:  2,
	}
}

// environment is a Config, and the addresses to connect to and listen on.
type environment struct {
	Config
	listen, databaseURL, natsURL, blobURL string
	// These may be empty.
	brokers, joinListen string
}

// readEnvironment reports all that is wrong with the settings at once.
func readEnvironment() (environment, error) {
	e := environment{Config: DefaultConfig()}
	e.brokers = os.Getenv("AIRLOCK_BROKER_ADDRESS")
	e.joinListen = os.Getenv("AIRLOCK_JOIN_LISTEN")
	var errs [14]error
	e.listen, errs[0] = settings.Required("AIRLOCK_SCHEDULER_LISTEN")
	e.databaseURL, errs[1] = settings.Required("AIRLOCK_DATABASE_URL")
	e.natsURL, errs[2] = settings.Required("AIRLOCK_NATS_URL")
	e.blobURL, errs[3] = settings.Required("AIRLOCK_BLOB_URL")
	e.FirstKeySHA256, errs[4] = settings.Secret("AIRLOCK_FIRST_KEY_SHA256")
	e.Grace, errs[5] = settings.Duration("AIRLOCK_BLOB_GRACE", e.Grace)
	e.AuditLife, errs[6] = settings.Duration("AIRLOCK_AUDIT_RETENTION", e.AuditLife)
	e.LostAfter, errs[7] = durationAtLeast("AIRLOCK_WORKER_LOST_AFTER", e.LostAfter, minLostAfter)
	e.IdentityLife, errs[8] = durationAtLeast("AIRLOCK_IDENTITY_LIFETIME", e.IdentityLife, minIdentityLife)
	e.Authority, errs[9] = readAuthority()
	e.BuildCacheMiB, errs[10] = settings.MiB("AIRLOCK_BUILD_CACHE", e.BuildCacheMiB)
	e.BuildCacheLife, errs[11] = settings.Duration("AIRLOCK_BUILD_CACHE_RETENTION", e.BuildCacheLife)
	e.BuildsPerTenant, errs[12] = settings.Count("AIRLOCK_BUILDS_PER_TENANT", e.BuildsPerTenant)
	e.StoreFailedAfter, errs[13] = settings.Duration("AIRLOCK_STORE_FAILED_AFTER", e.StoreFailedAfter)
	return e, errors.Join(errs[:]...)
}

func durationAtLeast(name string, unset, least time.Duration) (time.Duration, error) {
	d, err := settings.Duration(name, unset)
	if err != nil {
		return 0, err
	}
	if d < least {
		return 0, fmt.Errorf("%s: want at least %s", name, least)
	}
	return d, nil
}

func readAuthority() (*authority.Authority, error) {
	path, err := settings.Required("AIRLOCK_AUTHORITY_FILE")
	if err != nil {
		return nil, err
	}
	return authority.Read(path)
}
