package e2e

import (
	"fmt"
	"io"
	"net/http"
	"net/url"
	"os"
	"strconv"
	"strings"
	"syscall"
	"testing"

	"github.com/airlock/airlock/pkg/api/airlockv1"
)

func TestOneEnvironment(t *testing.T) {
	startHosts(t)
	_, s := shared(t).tenant()
	dir := files(t, "Dockerfile", "FROM base\nCOPY --chmod=a+x tool /opt/tool/bin/\nENV PATH=/opt/tool/bin:$PATH WORD=template\nWORKDIR /app\n",
		"tool", "#!/bin/sh\necho $WORD $OWN $(curl -s --cacert \"$REQUESTS_CA_BUNDLE\" https://api.test/)\n")
	s.build("tools", "--dockerfile", dir)
	b := s.own(&airlockv1.Sandbox{Id: s.ok("create", "--template", "tools", "--env", "OWN=own", "--allow", "api.test")})
	const want = "template own hello from api.test"
	for _, way := range []string{
		"bash -lc tool", "sh -lc tool", "sudo tool", "sudo -i tool", "sudo su - user -c tool", "sudo su user -c tool",
		"env -i /bin/bash -lc tool",
	} {
		resp := b.exec(&airlockv1.ExecRequest{Command: way, User: "user"})
		equal(t, way, resp.Stdout+resp.Stderr, want+"\n")
	}
	equal(t, "over SSH", s.ok("ssh", b.Id, "--", "tool"), want)
	b.overSSH().wantOutput("scp -q config $HOST:~/copied; ssh $HOST 'ls copied; pwd'", "copied\n/root\n")
	given := map[string]string{"PATH": "/given:/usr/bin", "WORD": "call"}
	equal(t, "what a call gives", b.exec(&airlockv1.ExecRequest{Command: `bash -lc 'echo $PATH $WORD'`, Env: given}).Stdout, "/given:/usr/bin call\n")

	b.sh("echo MINE=kept >>/etc/environment")
	s.ok("update", b.Id, "--env", "OWN=later", "--env", `ODD=a#"$b`)
	b.want("sudo printenv MINE OWN ODD", "kept\nlater\na#\"$b")
	b.want("echo 'PATH=/added:$PATH' >/etc/profile.d/00-added.sh; bash -lc 'echo $PATH' | cut -d: -f1,2", "/added:/opt/tool/bin")
}

func TestTheGuestIsAComputer(t *testing.T) {
	beside(t)
	b := newBox(t)
	b.want("for p in patch file wget jq rg rsync tmux sqlite3 zstd reboot; do command -v $p >/dev/null || echo $p; done", "")
	b.want("stat -f -c %T /var/lib/docker", "ext2/ext3")

	t.Run("a user's server on port 80 of the hostname", func(t *testing.T) {
		b := b.in(t)
		b.start(&airlockv1.StartProcessRequest{User: "user", Argv: []string{"python3", "-c", `import socket
server = socket.create_server((socket.gethostname(), 80))
while True:
    with server.accept()[0] as c: c.sendall(b"HTTP/1.0 200 OK\r\n\r\n" + c.recv(9999).split()[1])`}})
		eventually(t, "it listens", func() bool { return strings.Contains(b.sh("ss -ltn"), "127.0.1.1:80") })
		host := must(url.Parse(b.ok("preview", b.Id, "80", "--public")))(t).Host
		const path = "/a%2Fb|c"
		req := must(http.NewRequestWithContext(b.ctx, "GET", b.Access.URL, nil))(t)
		req.Host, req.URL.Opaque = host, path
		resp := must(http.DefaultClient.Do(req))(t)
		defer resp.Body.Close()
		equal(t, "the path that it saw", string(must(io.ReadAll(resp.Body))(t)), path)
	})

	t.Run("a hole stays one", func(t *testing.T) {
		b := b.in(t)
		dir := t.TempDir()
		b.sh("echo start >/holes; echo end | dd of=/holes bs=1M seek=64 status=none")
		b.ok("cp", b.Id+":/holes", dir)
		equal(t, "it is sparse here", must(os.Stat(dir+"/holes"))(t).Sys().(*syscall.Stat_t).Blocks < 1024, true)
		b.ok("cp", dir+"/holes", b.Id+":/back")
		b.want("cmp /holes /back; [ $(stat -c %b /back) -lt 1024 ] && echo sparse", "sparse")
	})
}

func TestDiff(t *testing.T) {
	beside(t)
	b := shared(t).create(&airlockv1.CreateSandboxRequest{Env: map[string]string{"A": "1"}})
	equal(t, "at first", b.ok("diff", b.Id), "")
	b.sh(`mkdir -p /work/sub; touch /work/sub/new $'/work/\e\xff'; echo >>/etc/profile; rm /usr/bin/nano; rm -r /etc/ssh
		chmod 700 /opt; touch /srv/was; rm /srv/was; mv /etc/skel /etc/moved; rm -r /etc/logrotate.d; mkdir /etc/logrotate.d`)
	want := strings.Split(`C /etc
C /etc/logrotate.d
D /etc/logrotate.d/alternatives
D /etc/logrotate.d/apt
D /etc/logrotate.d/dpkg
A /etc/moved
A /etc/moved/.bash_logout
A /etc/moved/.bashrc
A /etc/moved/.profile
C /etc/profile
D /etc/skel
D /etc/ssh
C /opt
C /usr
C /usr/bin
D /usr/bin/nano
A /work
A /work/\x1b\x00ff
A /work/sub
A /work/sub/new`, "\n")
	equal(t, "the changes", b.ok("diff", b.Id), strings.Join(want, "\n"))

	var paged []string
	for token := ""; paged == nil || token != ""; {
		page := must(b.Client.ListChanges(b.ctx, &airlockv1.ListChangesRequest{SandboxId: b.Id, PageSize: 1, PageToken: token}))(t)
		paged = append(paged, fmt.Sprintf("%.1s %s", page.Changes[0].Kind, strings.Trim(strconv.Quote(page.Changes[0].Path), `"`)))
		token = page.NextPageToken
	}
	equal(t, "page by page", strings.Join(paged, "\n"), strings.Join(want, "\n"))

	const many = 5000
	b.sh(fmt.Sprint("mkdir /many; cd /many; seq ", many, " | xargs touch"))
	equal(t, "a large folder", strings.Count(b.ok("diff", b.Id), "A /many/"), many)
}
