package cache

import (
	"maps"
	"net/http"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/pquerna/cachecontrol/cacheobject"
)

const (
	maxHeadBytes = 16 << 10
	maxVary      = 8
	// fieldBytes is about what a header field takes in memory beyond its text.
	fieldBytes = 100
)

// head is a stored answer's header, and what that says of its freshness. It never changes.
type head struct {
	header http.Header
	vary   []string
	// bytes is about what it takes in memory.
	bytes int64
	// It had the age initialAge when it was received, and is fresh until its age is lifetime.
	received             time.Time
	initialAge, lifetime time.Duration
}

// newHead reports whether a shared cache may store an answer, and could ever use it (section 3).
func newHead(header http.Header, asked, received time.Time) (h *head, storable bool) {
	directives, err := cacheobject.ParseResponseCacheControl(joined(header, "Cache-Control"))
	if err != nil || directives.NoStore || directives.PrivatePresent || len(directives.NoCache) > 0 {
		return nil, false
	}
	h = &head{header: header.Clone(), received: received}
	for _, name := range []string{"Set-Cookie", "Set-Cookie2", "Authentication-Info"} {
		h.header.Del(name)
	}
	h.vary = strings.FieldsFunc(joined(header, "Vary"), func(r rune) bool { return r == ',' || r == ' ' || r == '\t' })
	if len(h.vary) > maxVary {
		return nil, false
	}
	date, err := http.ParseTime(header.Get("Date"))
	if err != nil {
		date = received
		h.header.Set("Date", date.UTC().Format(http.TimeFormat))
	}
	h.lifetime = lifetimeOf(header, directives, date)
	h.initialAge = max(received.Sub(date), statedAge(header)+received.Sub(asked))
	for name, values := range h.header {
		for _, value := range values {
			h.bytes += int64(len(name) + len(value) + fieldBytes)
		}
	}
	// An answer with a cookie may be meant for one visitor, unless its host says that it can be reused.
	personal := header.Get("Set-Cookie") != "" && h.lifetime <= 0 && !directives.Public
	useful := h.lifetime > h.initialAge || h.header.Get("Etag") != "" || h.header.Get("Last-Modified") != ""
	return h, useful && !personal && h.bytes <= maxHeadBytes && !slices.Contains(h.vary, "*")
}

// lifetimeOf guesses none for an answer that states none, so that is validated at each use (section 4.2.1).
func lifetimeOf(header http.Header, d *cacheobject.ResponseCacheDirectives, date time.Time) time.Duration {
	switch {
	case d.NoCachePresent:
		return 0
	case d.SMaxAge >= 0:
		return seconds(d.SMaxAge)
	case d.MaxAge >= 0:
		return seconds(d.MaxAge)
	}
	expires, err := http.ParseTime(header.Get("Expires"))
	if err != nil {
		return 0
	}
	return max(0, expires.Sub(date))
}

func seconds(n cacheobject.DeltaSeconds) time.Duration { return time.Duration(n) * time.Second }

func statedAge(header http.Header) time.Duration {
	first, _, _ := strings.Cut(header.Get("Age"), ",")
	// That is zero if it is malformed, and the largest number if it is too large.
	n, _ := strconv.ParseUint(strings.TrimSpace(first), 10, 31)
	return time.Duration(n) * time.Second
}

// age is as in section 4.2.3.
func (h *head) age(now time.Time) time.Duration {
	const oldest = 1 << 31 * time.Second
	return min(h.initialAge, oldest) + now.Sub(h.received)
}

// serves reports whether the answer can be given without asking its host. A stale one never is.
func (h *head) serves(wants *cacheobject.RequestCacheDirectives, now time.Time) bool {
	age := h.age(now)
	tooOld := wants.MaxAge >= 0 && age >= seconds(wants.MaxAge)
	return !wants.NoCache && !tooOld && age+seconds(max(0, wants.MinFresh)) < h.lifetime
}

// makeConditional has a request ask whether the answer has changed, unless that has no validator.
func (h *head) makeConditional(request http.Header) bool {
	tag, modified := h.header.Get("Etag"), h.header.Get("Last-Modified")
	if tag == "" && modified == "" {
		return false
	}
	request.Del("If-None-Match")
	request.Del("If-Modified-Since")
	if tag != "" {
		request.Set("If-None-Match", tag)
	}
	if modified != "" {
		request.Set("If-Modified-Since", modified)
	}
	return true
}

func sameTag(a, b string) bool { return strings.TrimPrefix(a, "W/") == strings.TrimPrefix(b, "W/") }

// isValidatedBy reports whether a 304 is about this answer (section 4.3.4).
func (h *head) isValidatedBy(notModified http.Header) bool {
	if tag := notModified.Get("Etag"); tag != "" {
		return sameTag(tag, h.header.Get("Etag"))
	}
	modified := notModified.Get("Last-Modified")
	return modified == "" || modified == h.header.Get("Last-Modified")
}

// updatedBy is the header once a 304 has brought new fields (section 3.2).
func (h *head) updatedBy(notModified http.Header) http.Header {
	header := h.header.Clone()
	header.Del("Age")
	header.Del("Date")
	update := notModified.Clone()
	// These describe the stored bytes.
	for _, name := range []string{"Content-Length", "Content-Encoding", "Content-Range"} {
		update.Del(name)
	}
	maps.Copy(header, update)
	return header
}

// unchangedFor reports whether a request's conditions show that its client has the answer (section 4.3.2).
func (h *head) unchangedFor(request http.Header) bool {
	if tags := joined(request, "If-None-Match"); tags != "" {
		own := h.header.Get("Etag")
		return slices.ContainsFunc(strings.Split(tags, ","), func(tag string) bool {
			tag = strings.TrimSpace(tag)
			return tag == "*" || own != "" && sameTag(tag, own)
		})
	}
	since, err := http.ParseTime(request.Get("If-Modified-Since"))
	if err != nil {
		return false
	}
	modified, err := http.ParseTime(h.header.Get("Last-Modified"))
	return err == nil && !modified.After(since)
}
