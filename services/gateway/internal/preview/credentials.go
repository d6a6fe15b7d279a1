package preview

import (
	"errors"
	"net/http"
	"regexp"
	"slices"
	"strings"

	"github.com/airlock/airlock/pkg/ports"
)

const (
	cookieName = "airlock_preview"
	// maxKeys are tried for one request. Another preview's scripts can plant cookies.
	maxKeys = 4
)

var (
	// ours matches every key and token, in the spellings of E2B's edge too.
	ours      = regexp.MustCompile(`(?:airlock|e2b)_((?:port_)?[0-9a-f]{48})`)
	portToken = regexp.MustCompile(`^` + ports.TokenPrefix + `[0-9a-f]{48}$`)

	keyHeaders = []string{"Airlock-Token", "E2b-Traffic-Access-Token", "X-Access-Token", "Authorization"}
)

func keysOf(r *http.Request) (keys []string) {
	for _, name := range keyHeaders {
		if m := ours.FindStringSubmatch(r.Header.Get(name)); m != nil {
			keys = append(keys, "airlock_"+m[1])
		}
	}
	tokens := r.URL.Query()[ports.TokenParameter]
	for _, cookie := range r.CookiesNamed(cookieName) {
		if fromOwnPage(r) {
			tokens = append(tokens, cookie.Value)
		}
	}
	keys = append(keys, slices.DeleteFunc(tokens, func(token string) bool { return !portToken.MatchString(token) })...)
	return keys[:min(len(keys), maxKeys)]
}

// fromOwnPage keeps one sandbox's pages from using the cookie of another's, which
// browsers would send, since previews share a site. Following a link is harmless.
func fromOwnPage(r *http.Request) bool {
	if _, host, _ := strings.Cut(r.Header.Get("Origin"), "://"); r.Header.Get("Origin") != "" && !strings.EqualFold(host, r.Host) {
		return false
	}
	site := r.Header.Get("Sec-Fetch-Site")
	return site == "" || site == "none" || site == "same-origin" || r.Method == http.MethodGet && r.Header.Get("Sec-Fetch-Dest") == "document"
}

// keepToken moves a link's token into a cookie, before the guest's page could read it from the address.
func keepToken(w http.ResponseWriter, r *http.Request) bool {
	token := r.URL.Query().Get(ports.TokenParameter)
	if !portToken.MatchString(token) || r.Method != http.MethodGet || !strings.Contains(r.Header.Get("Accept"), "text/html") {
		return false
	}
	http.SetCookie(w, &http.Cookie{Name: cookieName, Value: token, Path: "/", HttpOnly: true, Secure: r.TLS != nil, SameSite: http.SameSiteLaxMode})
	// With the host, since a path may start with two slashes.
	w.Header().Set("Location", strings.TrimSuffix("//"+r.Host+r.URL.EscapedPath()+"?"+queryWithoutToken(r), "?"))
	w.Header().Set("Cache-Control", "no-store")
	w.WriteHeader(http.StatusSeeOther)
	return true
}

// keep takes some of the pairs out of a list, and leaves the others as they were written.
func keep(list, separator string, drop func(name, value string) bool) string {
	return strings.Join(slices.DeleteFunc(strings.Split(list, separator), func(pair string) bool {
		name, value, _ := strings.Cut(pair, "=")
		return drop(strings.TrimSpace(name), value)
	}), separator)
}

func queryWithoutToken(r *http.Request) string {
	return keep(r.URL.RawQuery, "&", func(name, value string) bool { return name == ports.TokenParameter || ours.MatchString(name+value) })
}

func dropCredentials(h http.Header) {
	cookies := keep(strings.Join(h.Values("Cookie"), "; "), ";", func(name, value string) bool { return name == cookieName || ours.MatchString(name+value) })
	if h.Set("Cookie", strings.TrimSpace(cookies)); h.Get("Cookie") == "" {
		h.Del("Cookie")
	}
	for name, values := range h {
		if slices.ContainsFunc(values, ours.MatchString) {
			delete(h, name)
		}
	}
}

// checkRedirect keeps a guest from sending a client elsewhere with our key, since clients
// repeat all headers but Authorization.
func checkRedirect(r *http.Request, resp *http.Response) error {
	to := resp.Header.Get("Location")
	local := !strings.ContainsAny(to, "\\\t") && (strings.HasPrefix(to, "/") && !strings.HasPrefix(to, "//") ||
		strings.HasPrefix(to, "http://"+r.Host+"/") || strings.HasPrefix(to, "https://"+r.Host+"/") || !strings.Contains(to, ":") && !strings.Contains(to, "//"))
	if !local && slices.ContainsFunc(keyHeaders, func(name string) bool { return name != "Authorization" && ours.MatchString(r.Header.Get(name)) }) {
		return errors.New("it redirected to another host, which would have been sent your token")
	}
	return nil
}

// confineCookies keeps a guest's cookies to its own host, and away from ours.
func confineCookies(h http.Header) {
	cookies := h.Values("Set-Cookie")
	h.Del("Set-Cookie")
	h.Del("Clear-Site-Data")
	for _, cookie := range cookies {
		if pair, attributes, _ := strings.Cut(cookie, ";"); !strings.Contains(pair, cookieName) {
			h.Add("Set-Cookie", strings.TrimSuffix(pair+";"+keep(attributes, ";", func(name, _ string) bool { return strings.EqualFold(name, "Domain") }), ";"))
		}
	}
}
