package e2e

import (
	"bytes"
	"context"
	"encoding/base64"
	"fmt"
	"html"
	"image"
	"image/png"
	"net/http"
	"os/exec"
	"strings"
	"testing"

	"github.com/modelcontextprotocol/go-sdk/mcp"

	"github.com/airlock/airlock/pkg/api/airlockv1"
)

// serveLogin makes the mock hosts a site whose session lives only in a browser's memory.
func serveLogin(h *hosts) {
	h.HandleFunc("/account", func(w http.ResponseWriter, r *http.Request) {
		w.Header().Set("Content-Type", "text/html")
		if name := r.PostFormValue("name"); name != "" {
			http.SetCookie(w, &http.Cookie{Name: "session", Value: name, Secure: true, HttpOnly: true})
			http.Redirect(w, r, "/account", http.StatusSeeOther)
		} else if session, err := r.Cookie("session"); err == nil {
			fmt.Fprintf(w, "<title>Welcome %s</title>", html.EscapeString(session.Value))
		} else {
			// The field fills the page, and has no focus until it is clicked.
			fmt.Fprint(w, `<title>Log in</title><form method=post><input name=name style="width: 100vw; height: 100vh">`)
		}
	})
}

const desktopPort = "49999"

func TestDesktop(t *testing.T) {
	s, h := withMirror(t)
	s.ctx = t.Context() // The installation alone may take all of slowPatience.
	serveLogin(h)
	s.ok("template", "install", "desktop", "--build-arg", "BASE=mirrored")
	create := func(s *stack) *box {
		return s.own(&airlockv1.Sandbox{Id: s.ok("create", "--template", "desktop", "--allow", "site.test")})
	}

	t.Run("a login lasts through a fork", func(t *testing.T) {
		b := create(s.slowlyIn(t))
		browse := func(b *box, name ...string) string {
			return b.node("desktop_cdp.mjs", append([]string{b.ok("preview", b.Id, desktopPort)}, name...)...)
		}
		equal(t, "at first", browse(b), "Log in")
		equal(t, "once logged in", browse(b, "ada"), "Welcome ada")
		children, failures := b.fork(b.ctx, &airlockv1.ForkSandboxRequest{Count: new(int32(2))})
		equal(t, fmt.Sprint("children, with ", failures), len(children), 2)
		for _, child := range children {
			equal(t, "in a child", browse(child), "Welcome ada")
			b.ok("rm", child.Id)
		}
		b.ok("restart", b.Id)
		equal(t, "after a restart, which ends the session", browse(b), "Log in")
	})

	t.Run("noVNC, and who may come in", func(t *testing.T) {
		b := create(s.slowlyIn(t))
		link := b.ok("preview", b.Id, desktopPort)
		equal(t, "the screen", b.node("desktop_vnc.mjs", must(exec.LookPath("chromium"))(t), link), "1024x768")
		b.browse("desktop.mjs", b.ok("console"), b.Id)
		site, token, _ := strings.Cut(link, "/?airlock_token=")
		equal(t, "with the token", b.visit(site+"/json/version", "Airlock-Token", token).StatusCode, http.StatusOK)
		equal(t, "without", b.visit(site+"/json/version").StatusCode, http.StatusForbidden)
		b.want("curl -so /dev/null -w '%{http_code}' -H 'Origin: https://site.test' localhost:49999/websockify", "403")
	})

	t.Run("E2B's SDK", func(t *testing.T) { s.slowlyIn(t).python("testdata/e2b_desktop_sdk.py") })

	t.Run("MCP", func(t *testing.T) {
		m := s.slowlyIn(t).model("--template", "desktop", "--allow", "site.test")
		id := m.call("create_sandbox")
		defer m.call("delete", "id", id)
		shows := func(title string) {
			t.Helper()
			wait := "until xdotool getactivewindow getwindowname | grep '" + title + "'; do sleep 2; done"
			contains(t, title, m.call("exec", "sandbox", id, "command", wait, "timeout_seconds", 600), "Exit code 0.")
		}
		m.call("type", "sandbox", id, "key", "ctrl+l")
		equal(t, "typing", m.call("type", "sandbox", id, "text", "https://site.test/account", "key", "Return"), "Typed.")
		shows("Log in")
		equal(t, "a click", m.call("click", "sandbox", id, "x", 500, "y", 500), "Clicked.")
		m.call("type", "sandbox", id, "text", "-grace", "key", "Return")
		shows("Welcome -grace")
		equal(t, "the picture", m.screenshot(id).Bounds().Size(), image.Pt(1024, 768))
		contains(t, "an unknown key", m.call("type", "sandbox", id, "key", "Nonesuch"), "error: ")
	})

	t.Run("browsers of any user trust the CA", func(t *testing.T) {
		s := s.slowlyIn(t)
		b := s.own(&airlockv1.Sandbox{Id: s.ok("create", "--template", "desktop",
			"--allow", "site.test", "--allow", "deb.debian.org")})
		b.sh("sudo sh -ec 'apt-get -qq update; apt-get -qq install --no-install-recommends firefox-esr; useradd -m newcomer'")
		for user, flags := range map[string]string{"root": "--no-sandbox", "newcomer": ""} {
			h.take()
			b.sh(fmt.Sprintf(`sudo runuser -l %s -c 'firefox-esr --headless --screenshot shot.png https://site.test/firefox
				chromium %s --headless --disable-gpu --ipc-connection-timeout=600 --dump-dom https://site.test/chromium'`, user, flags))
			var paths string
			for _, r := range h.take() {
				paths += r.URL.Path + " "
			}
			contains(t, "what "+user+" fetched", paths, "/firefox ")
			contains(t, "what "+user+" fetched", paths, "/chromium ")
		}
	})
}

// slowlyIn is the stack for a test that installs packages or starts browsers under emulation.
func (s *stack) slowlyIn(t *testing.T) *stack {
	sub := s.in(t)
	ctx, cancel := context.WithTimeout(t.Context(), slowPatience)
	t.Cleanup(cancel)
	sub.ctx = ctx
	return sub
}

func (m model) screenshot(id string) image.Image {
	m.t.Helper()
	call := &mcp.CallToolParams{Name: "screenshot", Arguments: map[string]any{"sandbox": id}}
	result := must(m.CallTool(m.ctx, call))(m.t)
	if result.IsError {
		m.t.Fatal(result.Content[0].(*mcp.TextContent).Text)
	}
	return must(png.Decode(bytes.NewReader(result.Content[1].(*mcp.ImageContent).Data)))(m.t)
}

// A real desktop takes too long to install for every run, so here the tools meet programs that only note their arguments.
func TestMCPDesktopToolsPassTextAsText(t *testing.T) {
	beside(t)
	_, s := shared(t).tenant()
	m := s.model("--desktop")
	b := s.own(&airlockv1.Sandbox{Id: m.call("create_sandbox")})
	contains(t, "with no screen", m.call("screenshot", "sandbox", b.Id), "scrot")
	var picture bytes.Buffer
	check(t, png.Encode(&picture, image.NewGray(image.Rect(0, 0, 3, 2))))
	b.put("/usr/bin/scrot", "#!/bin/sh\necho "+base64.StdEncoding.EncodeToString(picture.Bytes())+" | base64 -d\n")
	b.put("/usr/bin/xdotool", "#!/bin/sh\nprintf '%s|' \"$@\" >>/noted\n")
	b.sh("chmod +x /usr/bin/scrot /usr/bin/xdotool")

	equal(t, "the picture", m.screenshot(b.Id).Bounds().Size(), image.Pt(3, 2))
	m.call("click", "sandbox", b.Id, "x", 0, "y", 7, "button", "Right", "count", 2)
	m.call("type", "sandbox", b.Id, "text", "-$(id) 'é", "key", "Return")
	contains(t, "an unknown button", m.call("click", "sandbox", b.Id, "x", 1, "y", 1, "button", "up"), "no button")
	contains(t, "off the screen", m.call("click", "sandbox", b.Id, "x", -1, "y", 1), "error: ")
	contains(t, "too much", m.call("type", "sandbox", b.Id, "text", strings.Repeat("a", 4097)), "at most 4096")
	b.want("cat /noted", "mousemove|0|7|click|--repeat|2|3|type|--|-$(id) 'é|key|--|Return|")
	contains(t, "another's sandbox", s.model("--desktop", "--label", "a=b").call("screenshot", "sandbox", b.Id), "you have no")

	b.sh("printf '#!/bin/sh\\nexec head -c 9M /dev/zero' >/usr/bin/scrot")
	contains(t, "an endless picture", m.call("screenshot", "sandbox", b.Id), "over 8 MiB")
}

func TestBrowsersPoliciesHoldTheCA(t *testing.T) {
	beside(t)
	b := newBox(t)
	const roots = "cat /etc/airlock/roots.pem"
	b.want("jq -r '.policies.Certificates.Install[]' /etc/firefox/policies/policies.json | xargs cat", b.sh(roots))
	b.want("jq -j '.CACertificates[]' /etc/chromium/policies/managed/airlock.json", b.sh(roots+" | grep -v ^- | tr -d '\\n'"))
}
