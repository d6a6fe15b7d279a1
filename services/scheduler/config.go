package scheduler

import (
	"errors"
	"fmt"
	"time"

	"github.com/airlock/airlock/pkg/authority"
	"github.com/airlock/airlock/pkg/settings"
)

type config struct {
	listen, databaseURL, natsURL, blobURL, firstKey string
	authority                                       *authority.Authority
	grace, lostAfter, identityLife, auditLife       time.Duration
	buildCacheMiB, buildsPerTenant                  int32
	buildCacheLife                                  time.Duration
}

func configFromEnv() (c config, err error) {
	var authorityFile string
	var errs [13]error
	c.listen, errs[0] = settings.Required("AIRLOCK_SCHEDULER_LISTEN")
	c.databaseURL, errs[1] = settings.Required("AIRLOCK_DATABASE_URL")
	c.natsURL, errs[2] = settings.Required("AIRLOCK_NATS_URL")
	c.blobURL, errs[3] = settings.Required("AIRLOCK_BLOB_URL")
	c.firstKey, errs[4] = settings.Secret("AIRLOCK_FIRST_KEY_SHA256")
	c.grace, errs[5] = settings.Duration("AIRLOCK_BLOB_GRACE", defaultGrace)
	c.auditLife, errs[6] = settings.Duration("AIRLOCK_AUDIT_RETENTION", defaultAuditLife)
	if c.lostAfter, errs[7] = settings.Duration("AIRLOCK_WORKER_LOST_AFTER", defaultLostAfter); errs[7] == nil && c.lostAfter < minLostAfter {
		errs[7] = fmt.Errorf("AIRLOCK_WORKER_LOST_AFTER: want at least %s", minLostAfter)
	}
	if c.identityLife, errs[8] = settings.Duration("AIRLOCK_IDENTITY_LIFETIME", defaultIdentityLife); errs[8] == nil && c.identityLife < minIdentityLife {
		errs[8] = fmt.Errorf("AIRLOCK_IDENTITY_LIFETIME: want at least %s", minIdentityLife)
	}
	if authorityFile, errs[9] = settings.Required("AIRLOCK_AUTHORITY_FILE"); errs[9] == nil {
		c.authority, errs[9] = authority.Read(authorityFile)
	}
	c.buildCacheMiB, errs[10] = settings.MiB("AIRLOCK_BUILD_CACHE", 64<<10)
	c.buildCacheLife, errs[11] = settings.Duration("AIRLOCK_BUILD_CACHE_RETENTION", 7*24*time.Hour)
	c.buildsPerTenant, errs[12] = settings.Count("AIRLOCK_BUILDS_PER_TENANT", 2)
	return c, errors.Join(errs[:]...)
}
