package process

import (
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"golang.org/x/sys/unix"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/apierr"
	"github.com/airlock/airlock/pkg/guest"
	"github.com/airlock/airlock/pkg/limits"
	"github.com/airlock/airlock/pkg/rawtext"
	"github.com/airlock/airlock/services/agent/internal/account"
	"github.com/airlock/airlock/services/agent/internal/environment"
	"github.com/airlock/airlock/services/agent/internal/trust"
)

// request is what the three ways to start a command share.
type request interface {
	proto.Message
	GetCommand() string
	GetArgv() []string
	GetEnv() map[string]string
	GetCwd() string
	GetUser() string
	GetTimeout() *durationpb.Duration
}

// options are what they do not share.
type options struct {
	openStdin bool
	// input is written to standard input, which is then closed.
	input    []byte
	terminal *airlockv1.TerminalSize
}

// command is a request made concrete.
type command struct {
	argv    []string
	env     map[string]string
	dir     string
	account account.Account
	// script is shell text that was too long for argv.
	script string
}

func resolve(req request, opts options, sandboxEnv map[string]string) (c command, err error) {
	if c.account, err = account.Lookup(req.GetUser()); err != nil {
		return c, err
	}
	if c.dir, err = c.account.Resolve(req.GetCwd()); err != nil {
		return c, err
	}
	if info, err := os.Stat(c.dir); err != nil || !info.IsDir() {
		if req.GetCwd() != "" {
			return c, apierr.Invalid.New("cwd: the sandbox has no folder %q; make it first", c.dir)
		}
		c.dir = "/" // The user has no home.
	}

	shell := "/bin/bash"
	if unix.Access(shell, unix.X_OK) != nil {
		shell = "/bin/sh"
	}
	argv := req.GetArgv()
	if len(argv) == 0 {
		argv = []string{shell, "-c", "--", req.GetCommand()}
	}
	for _, encoded := range argv {
		arg, err := rawtext.Decode(encoded)
		if err != nil {
			return c, apierr.Invalid.New("the command %v", err)
		}
		if len(arg) > limits.ArgumentBytes && takesShellText(c.argv) {
			c.script, arg = arg, readScript
		}
		if len(arg) > limits.ArgumentBytes {
			return c, apierr.TooLarge.New("an argument takes %d bytes, and Linux allows %d; put it in a file",
				len(arg), limits.ArgumentBytes)
		}
		c.argv = append(c.argv, arg)
	}

	own, err := rawtext.DecodeEnv(req.GetEnv())
	if err != nil {
		return c, apierr.Invalid.New("env: %v", err)
	}
	c.env = map[string]string{"PATH": guest.DefaultPath, "HOME": c.account.Home, "USER": c.account.Name, "LOGNAME": c.account.Name, "SHELL": shell}
	if opts.terminal != nil {
		c.env["TERM"] = "xterm-256color"
	}
	maps.Copy(c.env, trust.Env)
	maps.Copy(c.env, sandboxEnv)
	maps.Copy(c.env, own)
	if path, given := own["PATH"]; given {
		c.env[environment.CallPath] = path
	}
	return c, nil
}

func (c command) environ() []string {
	environ := make([]string, 0, len(c.env))
	for name, value := range c.env {
		environ = append(environ, name+"="+value)
	}
	slices.Sort(environ)
	return environ
}

// program searches the command's own PATH, as a shell would.
func (c command) program() (string, error) {
	name := c.argv[0]
	if strings.Contains(name, "/") {
		return name, nil
	}
	err := unix.ENOENT
	for dir := range strings.SplitSeq(c.env["PATH"], ":") {
		if !filepath.IsAbs(dir) {
			dir = c.dir + "/" + dir
		}
		var st unix.Stat_t
		if unix.Stat(dir+"/"+name, &st) == nil && st.Mode&unix.S_IFMT == unix.S_IFREG {
			if st.Mode&0o111 != 0 {
				return dir + "/" + name, nil
			}
			err = unix.EACCES
		}
	}
	return "", err
}

// describe is the command line as people read it.
func describe(req request) string {
	const most = 1024
	line := req.GetCommand() + strings.Join(req.GetArgv(), " ")
	// A copy, or each command that is remembered would keep all of its text in memory.
	return strings.Clone(strings.ToValidUTF8(line[:min(len(line), most)], ""))
}
