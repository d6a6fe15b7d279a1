package e2e

import (
	"fmt"
	"net/http"
	"strings"
	"testing"

	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/apierr"
	"github.com/airlock/airlock/pkg/limits"
)

func TestE2BSignalsUsersMetadataAndLongCommands(t *testing.T) {
	beside(t)
	_, s := shared(t).tenant()
	s.python("testdata/cases_e2b.py")
	equal(t, "sandboxes left", s.ok("ls", "--json"), "[]")
}

func TestE2BConnectAsOlderSDKsSendIt(t *testing.T) {
	beside(t)
	b := newBox(t)
	connect := func(key string) answer {
		return b.http("POST", "/sandboxes/"+b.Id+"/connect", `{"timeout": 300}`,
			"Authorization", "", "X-Api-Key", key, "E2b-Sandbox-Id", b.Id, "E2b-Sandbox-Port", "49983")
	}
	equal(t, "with no key", connect("").status, http.StatusUnauthorized)
	opened := decode(t, connect(b.Access.APIKey).body)
	read := func(token any) answer {
		return b.http("GET", "/files?path=/etc/hostname", "", "Authorization", "", "X-Access-Token", token.(string))
	}
	equal(t, "a file, by the token alone", read(opened["envdAccessToken"]).body, b.Id+"\n")
	equal(t, "with the token for ports", read(opened["trafficAccessToken"]).status, http.StatusForbidden)
	equal(t, "with an unknown token", read("airlock_"+strings.Repeat("0", 48)).status, http.StatusUnauthorized)
}

// The same inputs as through E2B, where our own API answers otherwise.
func TestSignalsUsersAndLabelsDifferFromE2B(t *testing.T) {
	beside(t)
	b := newBox(t)
	killed := b.exec(&airlockv1.ExecRequest{Command: "kill -TERM $$"})
	equal(t, "status and signal", fmt.Sprint(killed.ExitCode, killed.Signal), "143 15")
	_, err := b.try(&airlockv1.ExecRequest{Command: "true", User: "stranger"})
	wantError(t, err, apierr.Invalid, "no user")
	long := map[string]string{"note": strings.Repeat("x", 2048)}
	_, err = b.Client.CreateSandbox(b.ctx, &airlockv1.CreateSandboxRequest{Labels: long})
	wantError(t, err, apierr.Invalid, "labels")
}

func TestLongShellText(t *testing.T) {
	beside(t)
	b := newBox(t)
	// The padding comes first, so text that was cut would print nothing.
	padded := func(size int, text string) string {
		return "#" + strings.Repeat("x", size-len(text)-2) + "\n" + text
	}
	input := &airlockv1.ExecRequest_Stdin{Stdin: "input"}
	for _, size := range []int{limits.ArgumentBytes, limits.ArgumentBytes + 1, 1 << 20, limits.RequestBytes - 1024} {
		command := padded(size, `[ -e /proc/$$/fd/3 ] && echo open; echo $0 $# $LINENO; cat; exit 7`)
		resp := b.exec(&airlockv1.ExecRequest{Command: command, User: "user", Input: input})
		got := fmt.Sprint(resp.Stdout, resp.Stderr, resp.ExitCode)
		equal(t, fmt.Sprint(size, " bytes"), got, "/bin/bash 0 2\ninput7")
	}

	long := padded(1<<20, `echo $0 $1`)
	resp := b.exec(&airlockv1.ExecRequest{Argv: []string{"sh", "-ec", long, "name", "first"}})
	equal(t, "sh, with arguments", resp.Stdout+resp.Stderr, "name first\n")
	p := b.start(&airlockv1.StartProcessRequest{Command: padded(1<<20, "exit 9")})
	equal(t, "in the background", b.wait(p.Id).ExitCode, 9)
	for _, argv := range [][]string{{"echo", "-c", long}, {"sh", "-e", long}, {"sh", "-c", "true", long}} {
		_, err := b.try(&airlockv1.ExecRequest{Argv: argv})
		wantError(t, err, apierr.TooLarge, "put it in a file")
	}
	b.want("ls -l /proc/[0-9]*/fd 2>/dev/null | grep -c memfd:script || true", "0")
}
