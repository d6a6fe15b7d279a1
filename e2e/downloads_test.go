package e2e

import (
	"fmt"
	"net/http"
	"sync/atomic"
	"testing"

	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/mocknet"
)

func TestTheDownloadCacheOpensNoWayRound(t *testing.T) {
	onHost(t)
	h := startHosts(t)
	var fetches atomic.Int32
	h.HandleFunc("/file", func(w http.ResponseWriter, _ *http.Request) {
		w.Header().Set("Cache-Control", "public, max-age=3600")
		fmt.Fprint(w, fetches.Add(1), " ")
	})
	_, s := shared(t).tenant()
	_, stranger := shared(t).tenant()
	s.setSecret("KEY", value, "--host", "private.test", "--query", "key")
	b := s.own(&airlockv1.Sandbox{Id: s.ok("create", "--allow", "files.test", "--secret", "KEY")})
	const get = "curl -s https://files.test/file "
	b.want(get+"https://files.test/file", "1 1")
	b.logLines("cached (allowed by")
	b.want(get+"-u a:b https://files.test/file", "2 3")
	b.want("curl -s https://private.test/file https://private.test/file", "4 5")
	stranger.allowing([]string{"files.test"}).want(get, "6")

	other := s.allowing([]string{"files.test/other"})
	contains(t, "without a rule", other.sh(get), "no rule allows")
	s.ok("egress", "set", other.Id, "--allow", "files.test", "--deny", mocknet.Shared)
	contains(t, "with its address denied", other.sh(get), "its address is denied")
	s.ok("egress", "set", other.Id, "--allow", "files.test", "--deny", mocknet.Other)
	other.want(get, "1")
	b.want(get+"-X PUT; "+get, "7 8")
}
