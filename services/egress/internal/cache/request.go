package cache

import (
	"crypto/sha256"
	"fmt"
	"net/http"
	"slices"
	"strings"

	"github.com/pquerna/cachecontrol/cacheobject"
)

const (
	maxURLBytes    = 2048
	maxHeaderBytes = 4096
)

// plainHeaders are known to hold no credential. Any other might, so a request that has one is not cached.
var plainHeaders = []string{
	"Accept", "Accept-Charset", "Accept-Encoding", "Accept-Language", "Cache-Control", "Content-Length", "Content-Type",
	"If-Modified-Since", "If-None-Match", "Pragma", "Priority", "Referer", "Te", "User-Agent",
	"Cargo-Protocol", "Docker-Distribution-Api-Version", "Sec-Fetch-Dest", "Sec-Fetch-Mode", "Sec-Fetch-Site",
	"Npm-Auth-Type", "Npm-Command", "Npm-In-Ci", "Npm-Scope", "Npm-Session",
	"Pacote-Integrity", "Pacote-Pkg-Id", "Pacote-Req-Type", "Pacote-Version",
}

// Takes reports whether a request may be answered from the cache, and its answer stored.
// One with a query may not, since that is where signed URLs have their credentials.
func Takes(r *http.Request) bool {
	target := r.URL.RequestURI()
	if r.Method != http.MethodGet || r.ContentLength != 0 || strings.Contains(target, "?") || len(target) > maxURLBytes {
		return false
	}
	headerBytes := 0
	for name := range r.Header {
		headerBytes += len(joined(r.Header, name))
		if !slices.Contains(plainHeaders, name) || headerBytes > maxHeaderBytes {
			return false
		}
	}
	wants, err := requestDirectives(r)
	return err == nil && !wants.NoStore
}

func requestDirectives(r *http.Request) (*cacheobject.RequestCacheDirectives, error) {
	text := joined(r.Header, "Cache-Control")
	if text == "" && strings.EqualFold(r.Header.Get("Pragma"), "no-cache") {
		text = "no-cache"
	}
	return cacheobject.ParseRequestCacheControl(text)
}

func joined(h http.Header, name string) string { return strings.Join(h.Values(name), ", ") }

// variantOf sums up the parts of a request that its answer depends on. Those that a host most
// often forgets to name in Vary always count, so that no sandbox can choose what another gets.
func variantOf(r *http.Request, vary []string) string {
	sum := sha256.New()
	fmt.Fprintf(sum, "%q", r.Host)
	for _, name := range append([]string{"Accept", "Accept-Encoding"}, vary...) {
		fmt.Fprintf(sum, "%q", r.Header.Values(name))
	}
	return string(sum.Sum(nil))
}
