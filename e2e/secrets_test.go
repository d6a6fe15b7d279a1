package e2e

import (
	"bytes"
	"compress/gzip"
	"crypto/rand"
	"encoding/base64"
	"fmt"
	"io"
	"io/fs"
	"net/http"
	"net/http/cgi"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/credential"
	"github.com/airlock/airlock/pkg/mtls"
	"github.com/airlock/airlock/pkg/sparse"
)

var (
	value = "sk-" + rand.Text() + "/+"
	stars = strings.Repeat("*", len(value))
)

func (s *stack) setSecret(name, value string, flags ...string) {
	s.t.Helper()
	cmd := s.Command(s.ctx, append([]string{"secret", "set", name}, flags...)...)
	cmd.Stdin = strings.NewReader(value + "\r\n")
	equal(s.t, "secret set", finish(s.t, cmd), result{})
}

// header is what the one request since the last time had.
func (h *hosts) header(name string) string {
	h.t.Helper()
	requests := h.take()
	if len(requests) != 1 {
		h.t.Fatalf("the hosts received %d requests, want one", len(requests))
	}
	return requests[0].Header.Get(name)
}

func TestSecretGoesOnlyWhereItBelongs(t *testing.T) {
	h := startHosts(t)
	h.Handle("/v1/away", http.RedirectHandler("https://elsewhere.test/", http.StatusFound))
	s := shared(t)
	s.setSecret("SCOPED", value, "--host", "GET,POST api.test/v1")
	s.setSecret("RULE", "rule-value", "--host", "rule.test", "--header", "x-key: Token {}")
	b := s.own(&airlockv1.Sandbox{Id: s.ok("create", "--secret", "KEY=SCOPED", "--secret", "RULE", "--allow", "elsewhere.test", "--allow", "GET rule.test")})
	placeholder := credential.Placeholder("SCOPED")
	b.want("echo $KEY", placeholder)
	sends := func(args, header, want string) {
		t.Helper()
		b.wantCurl(args, "200")
		equal(t, header+" of "+args, h.header(header), want)
	}
	const bearer = `-H "Authorization: Bearer $KEY" `
	sends(bearer+"https://api.test/v1/x", "Authorization", "Bearer "+value)
	sends(`-H "x-api-key: $KEY" -d x https://api.test/v1`, "X-Api-Key", value)
	sends(bearer+`-H "X-Note: $KEY" https://api.test/v1`, "X-Note", placeholder)
	sends(bearer+"https://elsewhere.test/v1", "Authorization", "Bearer "+placeholder)
	sends("-H 'X-Key: forged' https://rule.test/", "X-Key", "Token rule-value")
	sends("http://rule.test/", "X-Key", "")
	b.wantCurl(
		bearer+"https://api.test/v2", "403",
		bearer+"-X DELETE https://api.test/v1", "403",
		bearer+"http://api.test/v1", "403",
		"-d x https://rule.test/", "403", // The secret does not widen the sandbox's rule.
	)
	h.received()
	b.wantCurl(bearer+"--location-trusted https://api.test/v1/away", "200")
	equal(t, "after a redirect", h.take()[1].Header.Get("Authorization"), "Bearer "+placeholder)
	b.logLines("secrets=SCOPED")

	stranger := s.allowing([]string{"api.test"})
	stranger.wantCurl("-H 'Authorization: "+placeholder+"' -H 'Airlock-Sandbox: "+b.Id+"' https://api.test/v1", "200")
	equal(t, "from a sandbox without the secret", h.header("Authorization"), placeholder)

	s.setSecret("SCOPED", "rotated-value", "--host", "moved.test")
	s.ok("secret", "rotate-master-key")
	sends(bearer+"https://moved.test/", "Authorization", "Bearer rotated-value")
	b.wantCurl(bearer+"https://api.test/v1", noSuchHost)
	b.json("PATCH", b.path(""), `{"secrets": {"RULE": "RULE"}}`)
	b.want("echo ${KEY-gone}", "gone")
	b.wantCurl("https://moved.test/", noSuchHost)
	s.ok("secret", "rm", "RULE")
	sends("https://rule.test/", "X-Key", "")

	listed := s.ok("secret", "ls", "--json")
	equal(t, "the listing", fmt.Sprint(strings.Contains(listed, "moved.test:443"), strings.Contains(listed, "rotated")), "true false")
	contains(t, "an unknown secret", s.cli("create", "--secret", "RULE").stderr, "airlock secret set")
	for body, words := range map[string]string{
		`{"value": "short", "hosts": ["a.test"]}`:                          "8 to 8192",
		`{"value": "two\nlines here", "hosts": ["a.test"]}`:                "one line",
		`{"value": "long enough"}`:                                         "hosts",
		`{"value": "long enough", "hosts": ["*"]}`:                         "needs a host's name",
		`{"value": "long enough", "hosts": ["http://a.test"]}`:             "TLS",
		`{"value": "long enough", "hosts": ["a.test"], "header": "X-Key"}`: "{}",
	} {
		a := s.http("PUT", "/v1/secrets/BAD", body)
		equal(t, body, a.status, 400)
		contains(t, body, a.body, words)
	}
}

func TestSecretsLeaveRequestsWholeAndAnswersClean(t *testing.T) {
	h := startHosts(t)
	h.serveProtocols()
	h.HandleFunc("/gunzip", func(w http.ResponseWriter, r *http.Request) {
		_, password, _ := r.BasicAuth()
		body := must(io.ReadAll(must(gzip.NewReader(r.Body))(t)))(t)
		fmt.Fprintln(w, password == value, len(body))
	})
	h.HandleFunc("/mirror", func(w http.ResponseWriter, r *http.Request) {
		sent := r.Header.Get("Authorization")
		w.Header().Set("X-Mirror", sent)
		w.Header().Set("Trailer", "X-Late")
		defer w.Header().Set("X-Late", sent)
		switch r.URL.RawQuery {
		case "split":
			for i := range sent {
				_, _ = io.WriteString(w, sent[i:i+1])
				_ = http.NewResponseController(w).Flush()
			}
		case "gzip", "br":
			w.Header().Set("Content-Encoding", r.URL.RawQuery)
			zipped := gzip.NewWriter(w)
			_, _ = io.WriteString(zipped, sent)
			zipped.Close()
		default:
			http.ServeContent(w, r, "", time.Time{}, strings.NewReader(sent))
		}
	})
	s := shared(t)
	s.setSecret("WHOLE", value, "--host", "api.test")
	b := s.own(&airlockv1.Sandbox{Id: s.ok("create", "--secret", "KEY=WHOLE")})
	b.want(`seq 20000 | gzip >/tmp/z; curl -s -w '%{num_connects}\n' -u "me:$KEY" --data-binary @/tmp/z https://api.test/gunzip https://api.test/gunzip`,
		"true 108894\n1\ntrue 108894\n0")

	basic := base64.StdEncoding.EncodeToString([]byte("me:" + value))
	for args, want := range map[string]string{
		`-H "Authorization: $KEY" --http1.1 https://api.test/mirror?split`:   stars[3:],
		`-H "Authorization: $KEY" --compressed https://api.test/mirror?gzip`: "\n" + stars,
		`-H "Authorization: $KEY" https://api.test/mirror?br`:                "could not be hidden",
		`-u "me:$KEY" -r 6-12 https://api.test/mirror`:                       "\r\n\r\n*******",
		`-u "me:$KEY" -r 6-8,9-12 https://api.test/mirror`:                   "\nBasic " + strings.Repeat("*", len(basic)),
	} {
		out := b.sh("curl -si " + args)
		contains(t, args, out, want)
		if strings.Contains(out, value[3:11]) || strings.Contains(out, basic[8:16]) || strings.Contains(out, basic[:7]) {
			t.Errorf("%s gave the guest %q", args, out)
		}
	}
	h.take()
	wantTransparent(t, b, h, credential.Placeholder("WHOLE"), stars)
	for _, r := range h.take() {
		equal(t, "what "+r.URL.Path+" was sent", r.Header.Get("Authorization"), value)
	}

	useOtherKinds(b, h)

	onHost(t)
	// The broker is the control: the search does find what is there.
	must(b.Client.Exec(b.ctx, &airlockv1.ExecRequest{SandboxId: b.Id, Command: `curl -so /dev/null -H "Authorization: $KEY" https://api.test/`}))(t)
	holders := map[string]bool{"the VM": inMemory(t, must(s.VMM(b.Id))(t).PID())}
	for _, name := range []string{"broker", "worker", "egress", "scheduler", "postgres"} {
		holders[name] = inMemory(t, must(s.Service(name))(t).PID())
	}
	equal(t, "who holds the value", fmt.Sprint(holders), "map[broker:true egress:false postgres:false scheduler:false the VM:false worker:false]")
	// The home has the logs, the origins' snapshots, the disks, and the database with its WAL.
	b.logLines("secrets=WHOLE")
	check(t, filepath.WalkDir(s.Home, func(path string, d fs.DirEntry, err error) error {
		if f, err := os.OpenFile(path, os.O_RDONLY|syscall.O_NONBLOCK, 0); err == nil {
			defer f.Close()
			extents, _ := sparse.Extents(f)
			for _, e := range extents {
				if d.Type().IsRegular() && d.Name() != "base" && holds(io.NewSectionReader(f, e.Offset, e.Length)) {
					t.Errorf("%s holds the value", path)
				}
			}
		}
		return nil // Files come and go.
	}))
}

func holds(r io.Reader) bool {
	buf := make([]byte, 1<<20)
	for kept := 0; ; kept = copy(buf, buf[len(buf)-len(value):]) {
		n, err := io.ReadFull(r, buf[kept:])
		if found := bytes.Contains(buf[:kept+n], []byte(value)); found || err != nil {
			return found
		}
	}
}

func inMemory(t *testing.T, pid int) bool {
	mem := must(os.Open(fmt.Sprintf("/proc/%d/mem", pid)))(t)
	defer mem.Close()
	for line := range strings.Lines(string(must(os.ReadFile(fmt.Sprintf("/proc/%d/maps", pid)))(t))) {
		var start, end int64
		if _, err := fmt.Sscanf(line, "%x-%x rw", &start, &end); err == nil && holds(io.NewSectionReader(mem, start, end-start)) {
			return true
		}
	}
	return false
}

// The caller here has an egress gateway's own credentials.
func TestBrokerChecksForItself(t *testing.T) {
	onHost(t)
	h := startHosts(t)
	s := shared(t)
	s.setSecret("CHECKED", value, "--host", "api.test/v1")
	with, without := s.own(&airlockv1.Sandbox{Id: s.ok("create", "--secret", "CHECKED")}), s.allowing([]string{"*"})
	environ := string(must(os.ReadFile(fmt.Sprintf("/proc/%d/environ", must(s.Service("egress"))(t).PID())))(t))
	address := regexp.MustCompile(`FORWARD_ADDRESS=([\d.:]+)`).FindStringSubmatch(environ)[1]
	ask := func(role, sandbox, generation, host, path string) string {
		identity := must(mtls.Parse(must(os.ReadFile(s.Home + "/run/" + role + "/identity.pem"))(t)))(t)
		r := must(http.NewRequestWithContext(s.ctx, "GET", "https://"+address+path, nil))(t)
		r.Host, r.Close = host, true
		r.Header = http.Header{
			"Authorization": {credential.Placeholder("CHECKED")}, credential.TargetHeader: {host + ":443"},
			credential.SandboxHeader: {sandbox}, credential.GenerationHeader: {generation},
		}
		resp, err := (&http.Transport{TLSClientConfig: identity.ClientTLS(mtls.Broker)}).RoundTrip(r)
		if err != nil {
			return "no connection"
		}
		defer resp.Body.Close()
		return fmt.Sprint(resp.StatusCode)
	}
	equal(t, "another role", ask("worker", with.Id, "1", "api.test", "/v1"), "no connection")
	equal(t, "a sandbox without the secret", ask("egress", without.Id, "1", "api.test", "/v1"), "403")
	equal(t, "another placement", ask("egress", with.Id, "2", "api.test", "/v1"), "403")
	equal(t, "another host", ask("egress", with.Id, "1", "evil.test", "/v1"), "403")
	equal(t, "another path", ask("egress", with.Id, "1", "api.test", "/v2"), "403")
	equal(t, "all as it should be", ask("egress", with.Id, "1", "api.test", "/v1"), "200")
	s.ok("rm", with.Id)
	equal(t, "a deleted sandbox", ask("egress", with.Id, "1", "api.test", "/v1"), "403")
	equal(t, "what arrived", h.header("Authorization"), value)
}

// serveGit serves an empty /git/repo.git to those who have the secret. It returns a way to run git beside that.
func (h *hosts) serveGit() (git func(args ...string) string) {
	t, dir := h.t, h.t.TempDir()
	git = func(args ...string) string {
		return strings.TrimSpace(string(must(exec.Command("git", append([]string{"-C", dir}, args...)...).Output())(t)))
	}
	git("init", "-q", "--bare", "-b", "main", "repo.git")
	backend := &cgi.Handler{Path: git("--exec-path") + "/git-http-backend", Root: "/git",
		Env: []string{"GIT_PROJECT_ROOT=" + dir, "GIT_HTTP_EXPORT_ALL=1", "REMOTE_USER=u"}}
	h.HandleFunc("/git/", func(w http.ResponseWriter, r *http.Request) {
		if _, password, _ := r.BasicAuth(); password != value {
			w.Header().Set("WWW-Authenticate", "Basic")
			w.WriteHeader(http.StatusUnauthorized)
			return
		}
		backend.ServeHTTP(w, r)
	})
	return git
}

func TestPrivateGitNeedsOnlyASecret(t *testing.T) {
	git := startHosts(t).serveGit()
	s := shared(t)
	s.setSecret("GIT_TOKEN", value, "--host", "forge.test")
	b := s.own(&airlockv1.Sandbox{Id: s.ok("create", "--secret", "GIT_TOKEN")})
	b.want(`set -e; git clone -q https://forge.test/git/repo.git a; cd a; echo pushed >f; git add f
		git -c user.name=a -c user.email=a@example.com commit -qm first; git push -q origin HEAD:main
		git clone -q https://forge.test/git/repo.git ../b; cat ../b/f`, "pushed")
	equal(t, "what the forge has", git("--git-dir=repo.git", "show", "main:f"), "pushed")
}
