package e2e

import (
	"fmt"
	"net/http"
	"strings"
	"testing"

	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/apierr"
	"github.com/airlock/airlock/pkg/credential"
)

func TestE2BSecrets(t *testing.T) {
	h, operator := startHosts(t), shared(t)
	h.HandleFunc("/echo", func(w http.ResponseWriter, r *http.Request) {
		fmt.Fprint(w, r.Header.Get("Authorization"), " ", r.Header.Get("Authorization") == "Bearer "+value)
	})
	_, s := operator.tenant()
	_, stranger := operator.tenant()
	s.setSecret("e2b-secret.native", value, "--host", "api.test")
	refer := func(s *stack, source string) error {
		req := &airlockv1.SetSecretRequest{Name: "REFERS", Hosts: []string{"any.test"}, ValueFrom: source}
		_, err := s.Client.SetSecret(s.ctx, req)
		return err
	}
	// A secret that has hosts of its own cannot be sent to others.
	wantError(t, refer(s, "e2b-secret.native"), apierr.NoSecret, "no source secret")
	s.ok("secret", "rm", "e2b-secret.native")
	s.setSecret("NATIVE", value, "--host", "api.test")

	s.python("testdata/e2b_secrets.py", value)
	s.node("e2b_secrets.mjs")
	const source = "e2b-secret.2nd"
	wantError(t, refer(stranger, source), apierr.NoSecret, "no source secret")
	equal(t, "the list shows a value", strings.Contains(s.ok("secret", "ls", "--json"), value), false)

	check(t, refer(s, source))
	b := s.own(&airlockv1.Sandbox{Id: s.ok("create", "--secret", "REFERS", "--secret", "SOURCE="+source)})
	operator.ok("secret", "rotate-master-key")
	const send = `curl -s https://any.test/echo -H "Authorization: Bearer "`
	b.want(send+"$REFERS", "Bearer "+strings.Repeat("*", len(value))+" true")
	b.want(send+"$SOURCE", "Bearer "+credential.Placeholder(source)+" false")
	s.setSecret(source, value, "--host", "api.test")
	contains(t, "once the source has hosts", b.sh(send+"$REFERS"), "deleted")
}
