package e2e

import (
	"encoding/json"
	"fmt"
	"net/http"
	"strings"
	"testing"

	"github.com/airlock/airlock/pkg/api/airlockv1"
)

func TestE2BInPython(t *testing.T) {
	h := startHosts(t)
	h.HandleFunc("/echo", func(w http.ResponseWriter, r *http.Request) {
		fmt.Fprint(w, r.Header.Get("X-Env"), " ", r.Header.Get("Authorization"), " ", r.Header.Get("Authorization") == "Bearer "+value)
	})
	_, s := shared(t).tenant()
	s.python("testdata/e2b_sdk.py", value)
	equal(t, "sandboxes left", s.ok("ls", "--json"), "[]")
}

func TestE2BInJavaScript(t *testing.T) {
	beside(t)
	_, s := shared(t).tenant()
	s.node("e2b_sdk.mjs")
}

func decode(t *testing.T, body string) (fields map[string]any) {
	check(t, json.Unmarshal([]byte(body), &fields))
	return fields
}

func TestE2BObeysKeysAndQuotas(t *testing.T) {
	beside(t)
	operator := shared(t)
	tenant, s := operator.tenant()
	_, stranger := operator.tenant()
	call := func(s *stack, method, path, body string, headers ...string) answer {
		return s.http(method, path, body, append([]string{"Authorization", "", "X-Api-Key", s.Access.APIKey}, headers...)...)
	}
	made := decode(t, call(s, "POST", "/v2/sandboxes", `{"templateID": "base"}`, "Idempotency-Key", "once").body)
	b := s.own(&airlockv1.Sandbox{Id: made["sandboxID"].(string)})
	equal(t, "a retry", jsonOf(t, decode(t, call(s, "POST", "/v2/sandboxes", `{"templateID": "base"}`, "Idempotency-Key", "once").body)), jsonOf(t, made))
	for _, route := range []string{"GET ", "DELETE ", "GET /metrics", "POST /timeout", "POST /pause", "POST /connect", "POST /fork", "POST /snapshots", "PUT /network"} {
		method, rest, _ := strings.Cut(route, " ")
		equal(t, route+" as a stranger", call(stranger, method, "/sandboxes/"+b.Id+rest, "").status, http.StatusNotFound)
		equal(t, route+" with no key", call(s, method, "/sandboxes/"+b.Id+rest, "", "X-Api-Key", "").status, http.StatusUnauthorized)
	}
	equal(t, "a stranger's list", call(stranger, "GET", "/v2/sandboxes", "").body, "[]\n")
	other := s.create(&airlockv1.CreateSandboxRequest{})
	read := func(id string, token any) answer {
		return call(s, "GET", "/files?path=/etc/hostname", "", "E2b-Sandbox-Id", id, "X-Access-Token", token.(string))
	}
	own := read(b.Id, made["envdAccessToken"])
	equal(t, "its own file", own.body+own.header.Get("Content-Security-Policy"), b.Id+"\nsandbox")
	equal(t, "another sandbox's", read(other.Id, made["envdAccessToken"]).status, http.StatusForbidden)
	equal(t, "with the token for ports", read(b.Id, made["trafficAccessToken"]).status, http.StatusForbidden)
	equal(t, "with a forged signature", call(s, "GET", "/files?path=/etc/hostname&signature=v1_AAAA", "").status, http.StatusUnauthorized)

	token, _, _ := strings.Cut(made["envdAccessToken"].(string), ".")
	s.ok("key", "revoke", token)
	equal(t, "once revoked", read(b.Id, made["envdAccessToken"]).status, http.StatusUnauthorized)
	equal(t, "connected anew", read(b.Id, decode(t, call(s, "POST", "/v2/sandboxes/"+b.Id+"/connect", "").body)["envdAccessToken"]).status, http.StatusOK)
	b.sh("touch /dev/shm/kept")
	call(s, "POST", "/sandboxes/"+b.Id+"/pause", `{"memory": false}`)
	b.resume()
	b.suspend()
	call(s, "POST", "/sandboxes/"+b.Id+"/connect", "")
	b.want("ls /dev/shm", "kept") // Only that earlier pause was to keep no memory.
	other.suspend()
	equal(t, "a resume", call(s, "POST", "/v2/sandboxes/"+other.Id+"/connect", "").status, http.StatusCreated)
	equal(t, "one of our own gets no deadline", must(other.get())(t).ExpireTime == nil, true)

	operator.ok("tenant", "set", tenant, "--sandboxes", "2")
	equal(t, "past the quota", call(s, "POST", "/v2/sandboxes", `{"templateID": "base"}`).status, http.StatusForbidden)
	equal(t, "a newer SDK's field", call(s, "POST", "/v2/sandboxes/"+other.Id+"/connect", `{"colour": "red"}`).status, http.StatusOK)
	contains(t, "an unknown option", call(s, "POST", "/v2/sandboxes", `{"network": {"egressProxy": {}}}`).body, `does not support the option \"egressProxy\"`)
	contains(t, "an unknown route", call(s, "POST", "/unstable", "{}").body, "does not support POST /unstable")
	contains(t, "no interpreter", call(s, "POST", "/v2/sandboxes", `{"templateID": "code-interpreter-v1"}`).body, "airlock template install")
}

func TestCodeInterpreter(t *testing.T) {
	beside(t)
	_, s := shared(t).tenant()
	inTestBin(t, "")
	s.ok("template", "install", "code-interpreter-v1", "--build-arg", "PACKAGES=", "--memory", "512M")
	s.python("testdata/e2b_interpreter.py")
	s.node("e2b_interpreter.mjs")
	s.python("testdata/e2b_languages.py", "bash")
}

func TestCodeInterpreterDrawsCharts(t *testing.T) {
	serveWheels(t)
	_, s := shared(t).tenant()
	s.ctx = t.Context() // Installing takes minutes under emulation.
	s.ok("template", "install", "code-interpreter-v1")
	s.python("testdata/e2b_languages.py", "javascript", "tables", "charts")
	s.python("testdata/e2b_interpreter.py", "charts")
}
