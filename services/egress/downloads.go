package egress

import (
	"cmp"
	"net/http"
	"os"
	"path/filepath"
	"strings"

	"github.com/airlock/airlock/pkg/outbound"
	"github.com/airlock/airlock/pkg/policy"
	"github.com/airlock/airlock/pkg/settings"
	"github.com/airlock/airlock/services/egress/internal/cache"
)

// downloadsFromEnv gives nil if there is to be no download cache.
func downloadsFromEnv() (*cache.Cache, error) {
	besideIdentity := filepath.Join(filepath.Dir(os.Getenv("AIRLOCK_IDENTITY_FILE")), "downloads")
	dir := cmp.Or(os.Getenv("AIRLOCK_EGRESS_CACHE_DIR"), besideIdentity)
	size := strings.TrimSpace(os.Getenv("AIRLOCK_EGRESS_CACHE"))
	if strings.Trim(size, "0") == "" {
		return nil, cache.Clear(dir)
	}
	mib, err := settings.MiB("AIRLOCK_EGRESS_CACHE", 0)
	if err != nil {
		return nil, err
	}
	return cache.Open(dir, int64(mib)<<20)
}

// throughCache sends a request that the rules have allowed, and that needs no secret.
func (s *sandbox) throughCache(t policy.Target, x *exchange) http.RoundTripper {
	return outbound.RoundTripFunc(func(r *http.Request) (*http.Response, error) {
		// The fence is left to the dial, which waits for it.
		if !cache.Takes(r) || !s.fence.open() {
			return s.upstream.RoundTrip(r)
		}
		// A hit has no dial, where the rules against addresses would be checked.
		if p := s.policy.Load(); p.DeniesAddresses() {
			if err := s.dialer.Check(r.Context(), t, p); err != nil {
				return nil, err
			}
		}
		resp, hit, err := s.downloads.Get(s.tenant, r, s.upstream)
		x.cached.Store(hit)
		return resp, err
	})
}
