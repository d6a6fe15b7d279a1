package outbound

import (
	"net/http"
	"net/url"
	"testing"

	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/api/fleetv1"
	"github.com/airlock/airlock/pkg/policy"
)

// HTTP/2 lets through spellings that HTTP/1.1's parser would refuse.
func TestJudgeRefusesWhatServersReadDifferently(t *testing.T) {
	p, err := policy.Compile(&fleetv1.Policy{Rules: &airlockv1.EgressPolicy{Allow: []string{"ok.test"}, Deny: []string{"ok.test/admin"}}})
	if err != nil {
		t.Fatal(err)
	}
	for request, want := range map[[2]string]bool{
		{"OK.test.:443", "/x"}: true, {"ok.test:444", "/x"}: false, {"o\u00adk.test", "/x"}: false, {"o\u212a.test", "/x"}: false,
		{"ok\u3002test", "/x"}: false, {"ok.test", "/admin "}: false, {"ok.test", "/admin#"}: false, {"ok.test", "admin"}: false,
	} {
		r := &http.Request{Method: http.MethodGet, Host: request[0], RequestURI: request[1], URL: &url.URL{Path: request[1]}}
		if v := Judge(p, policy.Target{Name: "ok.test", Port: 443}, r); v.Allowed != want {
			t.Errorf("%q: %+v", request, v)
		}
	}
}
