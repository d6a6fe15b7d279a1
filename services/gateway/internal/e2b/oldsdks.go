package e2b

import (
	"net/http"
	"slices"
	"strconv"
	"strings"
)

// Older Python SDKs, such as 2.20, put the headers that name a sandbox on the call to connect, and leave
// them off the requests to envd that follow. E2B tells those apart by their hosts, and we have only one.

func isOldConnect(r *http.Request) bool {
	return r.Header.Get(portHeader) == strconv.Itoa(envdPort) &&
		r.URL.Path == "/sandboxes/"+r.Header.Get(sandboxHeader)+"/connect"
}

var envdRoots = []string{"files", "health", "process.Process", "filesystem.Filesystem"}

// hasOnlyToken reports whether a request is for envd, and only its token says in which sandbox.
func hasOnlyToken(r *http.Request) bool {
	root, _, _ := strings.Cut(strings.TrimPrefix(r.URL.Path, "/"), "/")
	return r.Header.Get(sandboxHeader) == "" && r.Header.Get("X-Access-Token") != "" &&
		slices.Contains(envdRoots, root) && !r.URL.Query().Has("signature")
}

// serveByToken leaves it to serveEnvd to refuse a bad token, as it would with the headers.
func (e *Edge) serveByToken(w http.ResponseWriter, r *http.Request) {
	var sandbox string
	if access := r.Header.Get("X-Access-Token"); accessForm.MatchString(access) {
		token, _, _ := strings.Cut(access, ".")
		_, sandbox, _ = e.admit(r.Context(), token)
	}
	e.serveEnvd(w, r, sandbox)
}
