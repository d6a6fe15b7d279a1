package outbound

import (
	"fmt"
	"net"
	"net/http"
	"slices"
	"strings"

	"github.com/airlock/airlock/pkg/credential"
	"github.com/airlock/airlock/pkg/policy"
)

// overrides make some servers and CDNs take a request for one to another host or path.
var overrides = []string{
	"forwarded", "x-forwarded-host", "x-forwarded-server", "x-host", "x-original-host", "x-http-host-override",
	"fastly-host", "fastly-orig-host", "x-original-url", "x-rewrite-url", "x-forwarded-uri", "x-forwarded-prefix",
}

// methodOverrides are in honest use, so they are judged and not removed.
var methodOverrides = []string{"x-http-method-override", "x-http-method", "x-method-override"}

func plainName(header string) string { return strings.ToLower(strings.ReplaceAll(header, "_", "-")) }

// Disarm removes what could lead a request anywhere but where it was judged to go.
func Disarm(r *http.Request) {
	credential.StripOwnHeaders(r.Header)
	for name := range r.Header {
		if slices.Contains(overrides, plainName(name)) || strings.EqualFold(name, "Host") {
			delete(r.Header, name)
		}
	}
	// After any other upgrade, to h2c say, requests would pass unseen.
	if upgrade := r.Header["Upgrade"]; len(upgrade) != 1 || !strings.EqualFold(upgrade[0], "websocket") {
		r.Header.Del("Upgrade")
	}
}

// Meanings lists the requests that a server might take r for.
func Meanings(p *policy.Policy, t policy.Target, r *http.Request) []policy.Request {
	seen := Seen(r)
	all := []policy.Request{seen}
	if folder, ok := credential.ListedFolder(p, t, r, seen.Path); ok {
		all[0].Path = folder
	}
	for name, methods := range r.Header {
		if slices.Contains(methodOverrides, plainName(name)) {
			for _, method := range methods {
				all = append(all, policy.Request{Method: method, Path: seen.Path})
			}
		}
	}
	return all
}

// Shown is a request as whoever approves it sees it: with all its methods, and in printable ASCII.
func Shown(meanings []policy.Request, r *http.Request) policy.Request {
	var overriding []string
	for _, meaning := range meanings[1:] {
		overriding = append(overriding, meaning.Method)
	}
	slices.Sort(overriding)
	methods := strings.Join(append([]string{r.Method}, overriding...), ",")
	return policy.Request{Method: escapeUnprintable(methods), Path: escapeUnprintable(Seen(r).Path)}
}

func escapeUnprintable(text string) string {
	var escaped []byte
	for _, b := range []byte(text) {
		if b <= ' ' || b > '~' {
			escaped = fmt.Appendf(escaped, "%%%02X", b)
		} else {
			escaped = append(escaped, b)
		}
	}
	return string(escaped)
}

// endsTarget is true of what HTTP/2 lets through, and a server may stop reading at.
func endsTarget(r rune) bool { return r <= ' ' || r == '#' }

// Judge decides on a request that came over a connection to t.
func Judge(p *policy.Policy, t policy.Target, r *http.Request) (v policy.Verdict) {
	if r.Method == http.MethodConnect {
		return policy.Verdict{Reason: "CONNECT would lead past the rules"}
	}
	if path := Seen(r).Path; !strings.HasPrefix(path, "/") && path != "*" || r.URL.Opaque != "" || strings.ContainsFunc(r.RequestURI, endsTarget) {
		return policy.Verdict{Reason: "the request's target is not a path"}
	}
	// net/http has put an absolute URI's host, or :authority, here.
	host := r.Host
	if _, _, err := net.SplitHostPort(host); err != nil {
		host = fmt.Sprint(host, ":", t.Port)
	}
	if named, ok := ParseTarget(host); r.Host != "" && (!ok || named != t) {
		return policy.Verdict{Reason: fmt.Sprintf("the request names %.100q, on a connection to %s", r.Host, t)}
	}
	for _, meaning := range Meanings(p, t, r) {
		if v = p.Request(t, meaning); !v.Allowed {
			break
		}
	}
	return v
}
