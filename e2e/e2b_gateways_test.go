package e2e

import (
	"crypto/sha256"
	"encoding/base64"
	"encoding/json"
	"fmt"
	"net/http"
	"net/url"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/airlock/airlock/pkg/api/airlockv1"
)

// envd makes the requests of E2B's SDKs to one sandbox, through any gateway.
type envd struct{ sandbox, token string }

// openE2B takes the path of a create or a connect.
func (s *stack) openE2B(path, body string) envd {
	s.t.Helper()
	a := s.http("POST", path, body, "Authorization", "", "X-Api-Key", s.Access.APIKey)
	if a.status >= http.StatusBadRequest {
		s.t.Fatalf("%s: %d %s", path, a.status, a.body)
	}
	made := decode(s.t, a.body)
	return envd{made["sandboxID"].(string), made["envdAccessToken"].(string)}
}

// signed sends no key, and does not name the sandbox. An empty expiry is none.
func (e envd) signed(through *stack, method, path, expiry, body string, headers ...string) answer {
	operation := map[string]string{"GET": "read", "POST": "write"}[method]
	sum := sha256.Sum256([]byte(strings.TrimSuffix(path+":"+operation+"::"+e.token+":"+expiry, ":")))
	query := url.Values{"path": {path}, "signature": {"v1_" + base64.RawStdEncoding.EncodeToString(sum[:])}}
	if expiry != "" {
		query.Set("signature_expiration", expiry)
	}
	return through.http(method, "/files?"+query.Encode(), body, append(headers, "Authorization", "")...)
}

func (e envd) files(through *stack, method, body string) answer {
	return through.http("POST", "/filesystem.Filesystem/"+method, body, "Authorization", "",
		"Content-Type", "application/json", "E2b-Sandbox-Id", e.sandbox, "X-Access-Token", e.token)
}

// poll takes the answer of CreateWatcher, and gives the names of what has been created.
func (e envd) poll(through *stack, watcher string) (created []string) {
	through.t.Helper()
	a := e.files(through, "GetWatcherEvents", watcher)
	if a.status != http.StatusOK {
		through.t.Fatalf("a poll: %d %s", a.status, a.body)
	}
	var list struct{ Events []struct{ Name, Type string } }
	check(through.t, json.Unmarshal([]byte(a.body), &list))
	for _, event := range list.Events {
		if event.Type == "EVENT_TYPE_CREATE" {
			created = append(created, event.Name)
		}
	}
	return created
}

func e2bOutlastsAGateway(t *testing.T, f *fleet) {
	e := f.openE2B("/v2/sandboxes", `{"templateID": "base", "timeout": 3600}`)
	b := f.own(&airlockv1.Sandbox{Id: e.sandbox})
	b.sh("mkdir /tmp/w")
	watcher := e.files(f.stack, "CreateWatcher", `{"path": "/tmp/w", "recursive": true}`).body

	// Until one of these succeeds, the second gateway does not know the token.
	forger := envd{token: "airlock_" + strings.Repeat("0", 48)}
	equal(t, "a forged URL", forger.signed(f.second, "GET", "/etc/hostname", "", "").status, http.StatusUnauthorized)
	contains(t, "an expired URL", e.signed(f.second, "GET", "/etc/hostname", "1", "").body, "already expired")
	elsewhere := e.signed(f.second, "GET", "/etc/hostname", "", "", "E2b-Sandbox-Id", "another")
	equal(t, "a URL for another sandbox", elsewhere.status, http.StatusUnauthorized)
	equal(t, "an upload", e.signed(f.second, "POST", "/tmp/w/one", "9999999999", "first").status, http.StatusOK)
	b.want("stat -c %U /tmp/w/one", "user")
	equal(t, "a poll of the other gateway", fmt.Sprint(e.poll(f.second, watcher)), "[one]")

	f.Parts["gateway-1"].Stop(syscall.SIGKILL)
	equal(t, "an upload meanwhile", e.signed(f.second, "POST", "/tmp/w/two", "", "second").status, http.StatusOK)
	check(t, f.Parts["gateway-1"].Start())
	f.awaitControlPlane()
	named := e.signed(f.stack, "GET", "/tmp/w/one", "", "", "E2b-Sandbox-Id", e.sandbox)
	equal(t, "a download after the restart", named.body, "first")
	equal(t, "a poll after the restart", fmt.Sprint(e.poll(f.stack, watcher)), "[two]")
	b.sh("cd /tmp/w; seq 1000 | xargs mkfifo")
	equal(t, "the events of several pages", len(e.poll(f.second, watcher)), 1000)
	equal(t, "its removal", e.files(f.second, "RemoveWatcher", watcher).status, http.StatusOK)
	equal(t, "a poll after that", e.files(f.stack, "GetWatcherEvents", watcher).status, http.StatusNotFound)
	contains(t, "a file", e.files(f.stack, "CreateWatcher", `{"path": "/tmp/w/one"}`).body, "is not a folder")

	// A token of an earlier release has no sealed copy until the next connect.
	token, _, _ := strings.Cut(e.token, ".")
	stored := must(f.Postgres.Query(f.ctx, "SELECT encode(sealed, 'escape') FROM api_keys"))(t)
	equal(t, "the record shows the token", strings.Contains(stored, token), false)
	must(f.Postgres.Query(f.ctx, "UPDATE api_keys SET sealed = NULL"))(t)
	f.restart("gateway-2", syscall.SIGKILL)
	f.awaitControlPlane()
	equal(t, "at a gateway that has seen it", e.signed(f.stack, "GET", "/tmp/w/two", "", "").body, "second")
	equal(t, "at another", e.signed(f.second, "GET", "/tmp/w/two", "", "").status, http.StatusUnauthorized)
	equal(t, "the token", f.openE2B("/v2/sandboxes/"+e.sandbox+"/connect", ""), e)
	equal(t, "after a connect", e.signed(f.second, "GET", "/tmp/w/two", "", "").body, "second")
	f.ok("key", "revoke", token)
	equal(t, "once revoked", e.signed(f.stack, "GET", "/tmp/w/two", "", "").status, http.StatusUnauthorized)
}

// wantPolledWatch is for a sandbox whose agent may be too old to keep watchers.
func (s *stack) wantPolledWatch(sandbox string) {
	e := s.openE2B("/v2/sandboxes/"+sandbox+"/connect", "")
	watcher := e.files(s, "CreateWatcher", `{"path": "/tmp"}`).body
	equal(s.t, "a signed upload", e.signed(s, "POST", "/tmp/watched", "", "x").status, http.StatusOK)
	eventually(s.t, "the watch sees it", func() bool { return slices.Contains(e.poll(s, watcher), "watched") })
	equal(s.t, "the watcher's removal", e.files(s, "RemoveWatcher", watcher).status, http.StatusOK)
}
