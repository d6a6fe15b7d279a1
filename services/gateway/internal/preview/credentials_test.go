package preview

import (
	"fmt"
	"net/http"
	"net/url"
	"strings"
	"testing"
)

var token = "airlock_port_" + strings.Repeat("a", 48)

func TestACookieCountsOnlyFromItsOwnPages(t *testing.T) {
	for headers, want := range map[string]int{
		"Sec-Fetch-Site same-origin Origin http://a.test": 1, "Sec-Fetch-Site cross-site Sec-Fetch-Dest document": 1,
		"Sec-Fetch-Site same-site Sec-Fetch-Dest script": 0, "Sec-Fetch-Site same-site Sec-Fetch-Dest iframe": 0, "Origin http://b.test": 0, "Origin null": 0,
	} {
		r := &http.Request{Method: "GET", Host: "a.test", URL: new(url.URL), Header: http.Header{"Cookie": {cookieName + "=" + token}}}
		for fields := strings.Fields(headers); len(fields) > 0; fields = fields[2:] {
			r.Header.Set(fields[0], fields[1])
		}
		if got := len(keysOf(r)); got != want {
			t.Errorf("%s: %d keys", headers, got)
		}
	}
}

func TestARedirectTakesNoTokenElsewhere(t *testing.T) {
	r := &http.Request{Host: "a.test", Header: http.Header{"X-Access-Token": {token}}}
	for to, passes := range map[string]bool{
		"": true, "/x?u=https://b.test": true, "x/": true, "http://a.test/x": true,
		"https://b.test/": false, "//b.test": false, `/\b.test`: false, "/\t/b.test": false, "http://a.test.b.test/": false, "http:b.test": false,
	} {
		if err := checkRedirect(r, &http.Response{Header: http.Header{"Location": {to}}}); (err == nil) != passes {
			t.Errorf("%q: %v", to, err)
		}
	}
}

func FuzzNoCredentialReachesTheGuest(f *testing.F) {
	f.Add("a=1; ", "; b=2")
	f.Add("x=1&airlock_token=", "&y")
	f.Fuzz(func(t *testing.T, before, after string) {
		text := before + token + after
		h := http.Header{"Cookie": {text}, "Referer": {text}}
		dropCredentials(h)
		if got := fmt.Sprint(h, queryWithoutToken(&http.Request{URL: &url.URL{RawQuery: text}})); strings.Contains(got, token) {
			t.Fatalf("the guest gets %s", got)
		}
	})
}

func FuzzConfineCookies(f *testing.F) {
	f.Add("a=1; Path=/; dOmAiN = .example.com")
	f.Fuzz(func(t *testing.T, cookie string) {
		h := http.Header{"Set-Cookie": {cookie}}
		confineCookies(h)
		if c, err := http.ParseSetCookie(h.Get("Set-Cookie")); err == nil && (c.Domain != "" || c.Name == cookieName) {
			t.Fatalf("%q passed", c)
		}
	})
}
