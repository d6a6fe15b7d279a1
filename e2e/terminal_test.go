package e2e

import (
	"bytes"
	"encoding/json"
	"net/http"
	"strings"
	"testing"

	"github.com/coder/websocket"
	"github.com/creack/pty"
	"golang.org/x/sys/unix"
)

// screen waits for text in a terminal's output.
type screen struct {
	t    *testing.T
	read func() ([]byte, error)
	seen []byte
}

func (s *screen) expect(text string) {
	s.t.Helper()
	for !bytes.Contains(s.seen, []byte(text)) {
		data, err := s.read()
		if s.seen = append(s.seen, data...); err != nil {
			s.t.Fatalf("waiting for %q: %v; the screen got %q", text, err, s.seen)
		}
	}
	_, s.seen, _ = bytes.Cut(s.seen, []byte(text))
}

func TestShell(t *testing.T) {
	beside(t)
	b := newBox(t)
	cmd := b.Command(b.ctx, "shell", b.Id, "--user", "user")
	keyboard := must(pty.StartWithSize(cmd, &pty.Winsize{Cols: 100, Rows: 30}))(t)
	defer keyboard.Close()
	s := &screen{t: t, read: func() ([]byte, error) {
		buf := make([]byte, 4096)
		n, err := keyboard.Read(buf)
		return buf[:n], err
	}}
	press := func(keys string) { must(keyboard.WriteString(keys))(t) }
	prompt := "user@" + b.Id + ":~$ "
	s.expect("~\x1b[00m$ ")
	press("PS1='" + prompt[:5] + "''" + prompt[5:] + "'; stty size; echo $TERM\r")
	s.expect("30 100\r\nxterm-256color")

	press(`bash -c 'trap "stty size; exit" WINCH; echo re""ady; while sleep .1; do :; done'` + "\r")
	s.expect("ready")
	check(t, pty.Setsize(keyboard, &pty.Winsize{Cols: 120, Rows: 40}))
	s.expect("40 120")

	press(`sh -c 'echo sle""eping; exec sleep 999'` + "\r")
	s.expect("sleeping")
	press("\x03")
	s.expect(prompt)
	press("echo status $?\r")
	s.expect("status 130")

	press("nano note\r")
	s.expect("New File")
	press("héllo\x13") // Ctrl-S saves.
	s.expect("Wrote 1 line")
	press("\x18")
	s.expect(prompt)
	b.want("cat /home/user/note", "héllo")

	if !inLab {
		press("python3 -q\r")
		s.expect(">>> ")
		press("6 * 7\r")
		s.expect("42")
		s.expect(">>> ")
		press("\x04")
		s.expect(prompt)
	}
	press("exit 9\r")
	_ = cmd.Wait()
	equal(t, "status", cmd.ProcessState.ExitCode(), 9)
	modes := must(unix.IoctlGetTermios(int(keyboard.Fd()), unix.TCGETS))(t)
	equal(t, "echo is back on", modes.Lflag&unix.ECHO != 0, true)
}

func TestShellWithoutATerminal(t *testing.T) {
	beside(t)
	b := newBox(t)
	cmd := b.Command(b.ctx, "shell", b.Id)
	cmd.Stdin = strings.NewReader("echo $((6 * 7))\nexit 3\n")
	equal(t, "shell", finish(t, cmd), result{"42\n", "", 3})

	cmd = b.Command(b.ctx, "exec", b.Id, "-it", "--", "sh", "-c", "tty | cut -c1-9; wc -c")
	cmd.Stdin = strings.NewReader("abc")
	out := finish(t, cmd).stdout
	contains(t, "-t", out, "/dev/pts/\r\n")
	contains(t, "the end of input on a terminal", out, "3\r\n")
}

func TestClosingItsTerminalDoesNotHangACommandUp(t *testing.T) {
	b := newBox(t)
	equal(t, "status", b.cli("exec", b.Id, "-t", "--", "sh", "-c", "exec </dev/null >/dev/null 2>&1; sleep .2; exit 3").status, 3)
}

func TestWebSocketTerminal(t *testing.T) {
	beside(t)
	b := newBox(t)
	type control struct {
		Started struct{ ID string }
		Exit    *struct {
			ExitCode int `json:"exit_code"`
		}
		Error struct{ Message string }
	}
	var last control
	open := func(path string, options *websocket.DialOptions) (*websocket.Conn, *screen) {
		conn, _, err := websocket.Dial(b.ctx, b.Access.URL+b.path(path), options)
		check(t, err)
		t.Cleanup(func() { _ = conn.CloseNow() })
		return conn, &screen{t: t, read: func() ([]byte, error) {
			kind, data, err := conn.Read(b.ctx)
			if kind == websocket.MessageText {
				check(t, json.Unmarshal(data, &last))
				return []byte("<control>"), nil
			}
			return data, err
		}}
	}
	send := func(conn *websocket.Conn, kind websocket.MessageType, text string) {
		check(t, conn.Write(b.ctx, kind, []byte(text)))
	}
	withHeader := &websocket.DialOptions{HTTPHeader: http.Header{"Authorization": {"Bearer " + b.Access.APIKey}}}
	asBrowser := &websocket.DialOptions{Subprotocols: []string{"airlock.v1", "airlock.key." + b.Access.APIKey}}

	conn, s := open("/terminal?terminal.columns=90&terminal.rows=20", withHeader)
	s.expect("<control>")
	id := last.Started.ID
	send(conn, websocket.MessageBinary, "stty size; kept=yes\r")
	s.expect("20 90")
	send(conn, websocket.MessageText, `{"resize": {"columns": 132, "rows": 43}}`)
	send(conn, websocket.MessageBinary, `stty size; sh -c 'echo sle""eping; exec sleep 999'`+"\r")
	s.expect("43 132")
	s.expect("sleeping")
	send(conn, websocket.MessageBinary, "\x03")
	s.expect("# ")
	send(conn, websocket.MessageText, "ls")
	s.expect("<control>")
	contains(t, "input sent as text", last.Error.Message, "binary messages")

	// The shell has outlived its socket.
	conn, s = open("/processes/"+id+"/terminal", asBrowser)
	equal(t, "subprotocol", conn.Subprotocol(), "airlock.v1")
	s.expect("43 132")
	send(conn, websocket.MessageBinary, "echo kept-$kept; exit 4\r")
	s.expect("kept-yes")
	s.expect("<control>")
	equal(t, "status", last.Exit.ExitCode, 4)
	_, _, err := conn.Read(b.ctx)
	equal(t, "closure", websocket.CloseStatus(err), websocket.StatusNormalClosure)

	conn, s = open("/processes/"+b.ok("exec", b.Id, "--detach", "--", "sleep", "999")+"/terminal", withHeader)
	s.expect("<control>")
	send(conn, websocket.MessageBinary, "keys")
	s.expect("<control>")
	contains(t, "keys for a process without input", last.Error.Message, "open_stdin")

	_, resp, _ := websocket.Dial(b.ctx, b.Access.URL+b.path("/terminal"), nil)
	equal(t, "without a key", resp.StatusCode, http.StatusUnauthorized)
	equal(t, "a plain GET", b.http("GET", b.path("/terminal"), "").status, http.StatusBadRequest)
}
