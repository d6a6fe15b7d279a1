package e2e

import (
	"cmp"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/url"
	"os/exec"
	"slices"
	"strings"
	"testing"

	"github.com/creack/pty"

	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/testenv"
)

// sshUser runs the real programs with what `airlock ssh-config` prints.
type sshUser struct {
	*box
	dir string
}

func (b *box) overSSH() sshUser {
	return sshUser{b, files(b.t, "config", b.ok("ssh-config")+"\n")}
}

// command runs a script in which $HOST is the sandbox.
func (u sshUser) command(script string) *exec.Cmd {
	const programs = `for p in ssh scp sftp; do eval "$p() { command $p -F '$PWD/config' \"\$@\"; }"; done
		export RSYNC_RSH="ssh -F $PWD/config" GIT_SSH_COMMAND="ssh -F $PWD/config"
		`
	cmd := exec.CommandContext(u.ctx, "bash", "-ec", programs+script)
	cmd.Dir, cmd.Env = u.dir, append(slices.Clone(u.Stack.Env), "HOST="+cmp.Or(u.Name, u.Id)+".airlock")
	return cmd
}

func (u sshUser) wantOutput(script, output string) {
	u.t.Helper()
	equal(u.t, script, finish(u.t, u.command(script)), result{stdout: output})
}

func TestSSH(t *testing.T) {
	beside(t)
	operator := shared(t)
	tenant, s := operator.tenant()
	b := s.create(&airlockv1.CreateSandboxRequest{Name: "dev"})
	u := b.overSSH()
	equal(t, "streams and status", finish(t, u.command(`echo in | ssh $HOST 'cat; echo err >&2; exit 7'`)), result{"in\n", "err\n", 7})
	equal(t, "airlock ssh", s.cli("ssh", "dev", "--user", "user", "--", "id -un; exit 3"), result{"user\n", "", 3})
	u.wantOutput(`head -c 3000000 /dev/urandom >a; mkdir -p d/e; echo deep >d/e/f; chmod 750 d/e/f
		scp -q a user@$HOST:; scp -q -rp d $HOST:/srv/; scp -q user@$HOST:a b; cmp a b
		ssh $HOST stat -c %U /home/user/a; ssh $HOST stat -c %a /srv/d/e/f`, "user\n750\n")
	u.wantOutput(`printf 'mkdir /made\nput a /made/a\nrename /made/a /made/b\nln -s b /made/c\nget /made/c c\n' | sftp -q -b - $HOST >/dev/null; cmp a c`, "")
	u.wantOutput(`rsync -a d/ $HOST:/synced/; rsync -a $HOST:/synced/ back/; cat back/e/f`, "deep\n")
	u.wantOutput(`ssh $HOST git init -q --bare /repo; git init -q r; cd r; git -c user.name=a -c user.email=a@example.com commit -q --allow-empty -m pushed
		git push -q $HOST:/repo HEAD:refs/heads/main; ssh $HOST git -C /repo log --format=%s main`, "pushed\n")

	t.Run("a terminal", func(t *testing.T) {
		cmd := s.Command(s.ctx, "ssh", "dev")
		keyboard := must(pty.StartWithSize(cmd, &pty.Winsize{Cols: 100, Rows: 30}))(t)
		defer keyboard.Close()
		screen := &screen{t: t, read: func() ([]byte, error) {
			buf := make([]byte, 4096)
			n, err := keyboard.Read(buf)
			return buf[:n], err
		}}
		screen.expect("# ")
		must(keyboard.WriteString(`stty size; bash -c 'trap "stty size; exit" WINCH; echo re""ady; while sleep .1; do :; done'; sleep 987` + "\r"))(t)
		screen.expect("30 100")
		screen.expect("ready")
		check(t, pty.Setsize(keyboard, &pty.Winsize{Cols: 120, Rows: 40}))
		screen.expect("40 120")
		b := b.in(t)
		eventually(t, "it sleeps", func() bool { return b.sh("pgrep -cfx 'sleep 987' || true") == "1" })
		check(t, cmd.Process.Kill())
		_ = cmd.Wait()
		eventually(t, "it is hung up on", func() bool { return b.sh("pgrep -cfx 'sleep 987' || true") == "0" })
	})

	t.Run("keys", func(t *testing.T) {
		secret := operator.ok("key", "create", "--tenant", tenant, "--name", "doomed")
		for key, err := range operator.Client.Keys(operator.ctx, tenant) {
			if check(t, err); key.Name == "doomed" {
				operator.ok("key", "revoke", key.Id)
			}
		}
		for name, key := range map[string]string{"revoked": secret, "unknown": "airlock_" + strings.Repeat("0", 40), "another tenant's": operator.Access.APIKey} {
			r := finish(t, u.command("AIRLOCK_API_KEY="+key+" ssh $HOST echo in"))
			equal(t, name, fmt.Sprint(r.status, r.stdout, strings.Contains(r.stderr, "airlock: ")), "255true")
		}
	})
}

func TestSSHForwarding(t *testing.T) {
	h := startHosts(t)
	b := shared(t).serving()
	b.ok("egress", "set", b.Id, "--allow", "good.test")
	u := b.overSSH()
	local, socks := testenv.FreeAddress(), testenv.FreeAddress()
	tunnel := u.command(fmt.Sprintf("exec ssh -F config -L %s:localhost:7000 -D %s $HOST 'echo up; exec cat'", local, socks))
	keep := must(tunnel.StdinPipe())(t)
	up := must(tunnel.StdoutPipe())(t)
	check(t, tunnel.Start())
	must(up.Read(make([]byte, 3)))(t)

	conn := must(net.Dial("tcp", local))(t).(*net.TCPConn)
	defer conn.Close()
	must(conn.Write([]byte("echo")))(t)
	check(t, conn.CloseWrite())
	equal(t, "-L", string(must(io.ReadAll(conn))(t)), "echo4")

	through := &http.Client{Transport: &http.Transport{Proxy: http.ProxyURL(&url.URL{Scheme: "socks5", Host: socks}), DisableKeepAlives: true}}
	for link, want := range map[string]string{"http://localhost:8000/inside": "GET /inside", "http://good.test/": "hello from good.test"} {
		resp := must(through.Get(link))(t)
		contains(t, "-D to "+link, string(must(io.ReadAll(resp.Body))(t)), want)
		resp.Body.Close()
	}
	resp, err := through.Get("http://other.test/")
	if err == nil {
		resp.Body.Close()
	}
	equal(t, "-D to a host that the sandbox may not reach fails", err != nil, true)
	h.received("GET good.test/")
	check(t, keep.Close())
	check(t, tunnel.Wait())

	r := finish(t, u.command("ssh -o ExitOnForwardFailure=yes -R 9000:"+local+" $HOST true"))
	equal(t, "the status with -R", r.status, 255)
}
