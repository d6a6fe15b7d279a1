package image

import (
	"bufio"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"syscall"
)

const (
	suite        = "trixie"
	publicMirror = "http://deb.debian.org/debian"
	keyringDir   = "usr/share/keyrings"
	keyringFile  = "debian-archive-keyring.gpg"

	// HostKeyring verifies what a build downloads.
	HostKeyring = "/" + keyringDir + "/" + keyringFile
)

// bootstrap runs mmdebstrap for Debian 13 into the new folder target.
func (c Cache) bootstrap(ctx context.Context, work, target string, args ...string) error {
	mirror, security := c.mirrors(ctx)
	keyring, err := c.signedBy(ctx, work, mirror)
	if err != nil {
		return err
	}
	sources := []string{source(keyring, mirror, suite)}
	if security != "" {
		sources = append(sources, source(keyring, security, suite+"-security"))
	}
	return c.mmdebstrap(ctx, append(append(args, suite, target), sources...))
}

func source(keyring, mirror, suite string) string {
	return fmt.Sprintf("deb [signed-by=%s] %s %s main", keyring, mirror, suite)
}

// mirrors finds the Debian archives that the host's apt uses. A mirror of one's
// own is not assumed to come with a way to the public security archive.
func (c Cache) mirrors(ctx context.Context) (mirror, security string) {
	mirror = c.Mirror
	out, _ := exec.CommandContext(ctx, "apt-get", "indextargets", "--format", "$(LABEL)|$(REPO_URI)").Output()
	for line := range strings.Lines(string(out)) {
		switch label, uri, _ := strings.Cut(strings.TrimSpace(line), "|"); label {
		case "Debian":
			mirror = cmp.Or(mirror, uri)
		case "Debian-Security":
			security = cmp.Or(security, uri)
		}
	}
	if mirror == "" {
		return publicMirror, publicMirror + "-security"
	}
	return mirror, security
}

// hostAptOptions carries over the host's proxies, credentials and TLS settings.
func hostAptOptions(ctx context.Context) []string {
	args := []string{
		`--aptopt=Acquire::Retries "3"`,
		`--aptopt=APT::Sandbox::User "root"`, // apt's own user cannot enter the work folder.
		`--aptopt=Dir::Etc::netrc "/etc/apt/auth.conf"`,
		`--aptopt=Dir::Etc::netrcparts "/etc/apt/auth.conf.d"`,
	}
	out, _ := exec.CommandContext(ctx, "apt-config", "dump", "--no-empty", "Acquire::http", "Acquire::https").Output()
	for line := range strings.Lines(string(out)) {
		args = append(args, "--aptopt="+strings.TrimSpace(line))
	}
	return args
}

// mmdebstrap runs in namespaces of its own, so that however it is interrupted
// it leaves no mount and no process.
func (c Cache) mmdebstrap(ctx context.Context, args []string) error {
	program, err := FindProgram("mmdebstrap")
	if err != nil {
		return err
	}
	wrapper := []string{"--mount", "--pid", "--kill-child", "--mount-proc", program, "--mode=root", "--verbose"}
	cmd := exec.CommandContext(ctx, "unshare", slices.Concat(wrapper, hostAptOptions(ctx), args)...)
	cmd.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
	runtime.LockOSThread() // That signal comes when the forking thread ends.
	defer runtime.UnlockOSThread()
	output, err := cmd.StdoutPipe()
	if err != nil {
		return err
	}
	cmd.Stderr = cmd.Stdout
	if err := cmd.Start(); err != nil {
		return err
	}
	tail := c.follow(output)
	if err := cmd.Wait(); err != nil {
		return errors.Join(ctx.Err(), fmt.Errorf("mmdebstrap: %w; its output ends:\n%s\nSet AIRLOCK_DEBIAN_MIRROR or http_proxy if Debian's archive cannot be reached", err, tail))
	}
	return nil
}

// follow shows mmdebstrap's steps, and returns the end of its output.
func (c Cache) follow(output io.Reader) string {
	var tail []string
	counts := map[string]int{}
	for lines := bufio.NewScanner(output); lines.Scan(); {
		line := lines.Text()
		tail = append(tail[max(0, len(tail)-15):], line)
		if step, ok := strings.CutPrefix(line, "I: "); ok && strings.HasSuffix(step, "...") {
			fmt.Fprintf(c.Progress, "  %s\n", step)
		}
		for prefix, verb := range map[string]string{"Get:": "fetched", "Unpacking ": "unpacked", "Setting up ": "set up"} {
			if strings.HasPrefix(line, prefix) {
				if counts[prefix]++; counts[prefix]%100 == 0 {
					fmt.Fprintf(c.Progress, "    %d packages %s\n", counts[prefix], verb)
				}
			}
		}
	}
	_, _ = io.Copy(io.Discard, output)
	return strings.Join(tail, "\n")
}

// MinimalRoot writes the least that apt needs as a tar archive. It keeps this
// host's mirror and proxy, so it is not for giving away.
func (c Cache) MinimalRoot(ctx context.Context, to io.Writer) error {
	work, err := os.MkdirTemp("", "airlock-root-")
	if err != nil {
		return err
	}
	defer os.RemoveAll(work)
	archive := filepath.Join(work, "root.tar")
	if err := c.bootstrap(ctx, work, archive, "--variant=minbase", "--include=ca-certificates",
		`--customize-hook=sed -i 's/\[signed-by=[^]]*\]//' "$1/etc/apt/sources.list"`); err != nil {
		return err
	}
	f, err := os.Open(archive)
	if err != nil {
		return err
	}
	defer f.Close()
	_, err = io.Copy(to, f)
	return err
}
