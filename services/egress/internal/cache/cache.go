// Package cache is the egress gateway's download cache: a shared HTTP cache as RFC 9111 says,
// for each tenant apart. Requests for one file share one download, and read it as it arrives.
//
// Bodies are in files, and all else is in memory. So it starts empty, and no crash can leave it wrong.
package cache

import (
	"context"
	"maps"
	"net/http"
	"strconv"
	"strings"
	"time"

	"github.com/airlock/airlock/pkg/outbound"
)

// headPatience is how long a request waits for the head of another's answer, which may turn out not to be shared.
const headPatience = 3 * time.Second

// key names all the variants of a resource.
type key struct{ tenant, url string }

// flightKey names a request whose answer has not yet begun.
type flightKey struct {
	key
	variant string
}

func keyOf(tenant, scheme, address, path string) key {
	return key{tenant, scheme + "://" + address + path}
}

// Get answers a request that Takes has taken, from the cache or through next.
// It reports whether the body is one that another request has fetched.
func (c *Cache) Get(tenant string, r *http.Request, next http.RoundTripper) (resp *http.Response, hit bool, err error) {
	k := keyOf(tenant, r.URL.Scheme, r.URL.Host, r.URL.RequestURI())
	wants, _ := requestDirectives(r)
	for waited := false; ; waited = true {
		stored := c.find(k, r, next)
		if stored != nil && stored.head.serves(wants, time.Now()) {
			return stored.answer("hit"), true, nil
		}
		if wants.OnlyIfCached {
			stored.drop()
			return own(r, http.StatusGatewayTimeout, http.Header{}), false, nil
		}
		landed, land := c.join(flightKey{k, variantOf(r, nil)})
		if land != nil {
			defer land()
			// Another's download may have begun since the first look.
			if stored == nil {
				if stored = c.find(k, r, next); stored != nil && stored.head.serves(wants, time.Now()) {
					return stored.answer("hit"), true, nil
				}
			}
		}
		if land != nil || waited {
			return c.fetch(k, r, stored, next)
		}
		stored.drop()
		select {
		case <-landed:
		case <-time.After(headPatience):
		case <-r.Context().Done():
			return nil, false, r.Context().Err()
		}
	}
}

// join gives either the flight to wait for, or the function that ends the caller's own.
func (c *Cache) join(k flightKey) (landed <-chan struct{}, land func()) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if flight := c.flights[k]; flight != nil {
		return flight, nil
	}
	flight := make(chan struct{})
	c.flights[k] = flight
	return nil, func() {
		c.mu.Lock()
		defer c.mu.Unlock()
		delete(c.flights, k)
		close(flight)
	}
}

// fetch asks the host, and if there is a stale answer, only whether that has changed.
func (c *Cache) fetch(k key, r *http.Request, stale *reader, next http.RoundTripper) (*http.Response, bool, error) {
	// A download that is stored goes on for its other readers, once this request has ended.
	ctx, cancel := context.WithCancel(context.WithoutCancel(r.Context()))
	detach := context.AfterFunc(r.Context(), cancel)
	out := r.Clone(ctx)
	validating := stale != nil && stale.head.makeConditional(out.Header)
	asked := time.Now()
	resp, err := next.RoundTrip(out)
	if err != nil {
		stale.drop()
		return nil, false, err
	}
	resp.Request = r
	if validating && resp.StatusCode == http.StatusNotModified {
		resp.Body.Close()
		if !stale.head.isValidatedBy(resp.Header) {
			c.remove(stale.entry)
			stale.drop()
			return c.fetch(k, r, nil, next)
		}
		c.refresh(stale, resp.Header, asked)
		return stale.answer("fwd=stale; fwd-status=304"), true, nil
	}
	if stale != nil && resp.StatusCode < http.StatusInternalServerError && resp.StatusCode != http.StatusNotModified {
		c.remove(stale.entry)
	}
	stale.drop()
	h, storable := newHead(resp.Header, asked, time.Now())
	if !storable || resp.StatusCode != http.StatusOK || len(resp.Trailer) > 0 {
		return resp, false, nil
	}
	if first := c.add(k, h, resp, next); first != nil {
		// If the request has just ended, so has the download, and its readers fetch it again.
		detach()
		// This is a copy, since the download may write trailers into the original while they are read.
		answer := *resp
		answer.Body = first
		answer.Trailer = nil
		first.entry.fill(resp.Body, cancel)
		return &answer, false, nil
	}
	return resp, false, nil
}

// answer makes the reader the body of an answer, unless the request's conditions say that it has that.
func (r *reader) answer(status string) *http.Response {
	header := r.head.header.Clone()
	header.Set("Age", strconv.Itoa(int(r.head.age(time.Now()).Seconds())))
	header.Add("Cache-Status", "Airlock; "+status)
	if r.head.unchangedFor(r.request.Header) {
		r.Close()
		maps.DeleteFunc(header, func(name string, _ []string) bool {
			return strings.HasPrefix(name, "Content-") && name != "Content-Location"
		})
		return own(r.request, http.StatusNotModified, header)
	}
	resp := own(r.request, http.StatusOK, header)
	resp.Body = r
	resp.ContentLength = r.entry.length
	return resp
}

func own(r *http.Request, status int, header http.Header) *http.Response {
	return &http.Response{StatusCode: status, Header: header, Body: http.NoBody, Request: r, ProtoMajor: 1, ProtoMinor: 1}
}

// Invalidate forgets a resource that a request may have changed. address is its host and port.
func (c *Cache) Invalidate(tenant, scheme, address string, r *http.Request, status int) {
	safe := r.Method == http.MethodGet || r.Method == http.MethodHead || r.Method == http.MethodOptions
	if safe || status >= http.StatusBadRequest {
		return
	}
	c.removeAll(keyOf(tenant, scheme, address, outbound.Seen(r).Path))
}
