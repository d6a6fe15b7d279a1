// Package environment gives the sandbox's variables to the programs that the agent does not start itself,
// or that drop what it gave them: login shells, sudo, su, sshd, cron and systemd's units.
package environment

import (
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"sync"
	"unicode"
	"unicode/utf8"
)

// CallPath holds the PATH that a call has given its command, so that a login shell can restore it.
const CallPath = "AIRLOCK_PATH"

const (
	profileFile = "/etc/profile.d/00-airlock.sh"
	pamFile     = "/etc/environment"
	sudoFile    = "/etc/sudoers.d/airlock"

	// The part of pamFile between these is ours.
	blockStart = "# Airlock writes the lines from here on.\n"
	blockEnd   = "# Airlock's lines end here. Those below have the last word.\n"
	warning    = "# Airlock rewrites this file.\n"

	// maxLineBytes is within what every version of PAM reads of a line.
	maxLineBytes = 1000
)

// Files are those that Publish writes.
var Files = []string{profileFile, pamFile, sudoFile}

var nameForm = regexp.MustCompile(`^[A-Za-z_][A-Za-z0-9_]*$`)

// perUser are set for each user by whatever starts a session.
var perUser = []string{"HOME", "USER", "LOGNAME", "SHELL"}

// Publisher remembers what the guest has been given.
type Publisher struct {
	// Systemctl runs that program, if the guest has a systemd.
	Systemctl func(args ...string) error

	mu sync.Mutex
	// inFiles and inUnits are nil until they have been published.
	inFiles, inUnits map[string]string
}

// Publish does nothing if the variables are as they were, which is so in most claims of a pooled VM.
func (p *Publisher) Publish(env map[string]string) error {
	p.mu.Lock()
	defer p.mu.Unlock()
	var filesErr, unitsErr error
	if !maps.Equal(p.inFiles, env) {
		if filesErr = p.writeFiles(env); filesErr == nil {
			p.inFiles = env
		}
	}
	if !maps.Equal(p.inUnits, env) {
		if unitsErr = p.tellSystemd(env); unitsErr == nil {
			p.inUnits = env
		}
	}
	return errors.Join(filesErr, unitsErr)
}

func (p *Publisher) writeFiles(env map[string]string) error {
	present, _ := os.ReadFile(pamFile) // An image need not have one.
	err := errors.Join(
		write(profileFile, profile(env), 0o644),
		write(pamFile, withBlock(string(present), env), 0o644),
	)
	if err != nil || p.inFiles != nil && p.inFiles["PATH"] == env["PATH"] {
		return err
	}
	return write(sudoFile, sudoers(env["PATH"]), 0o440)
}

func (p *Publisher) tellSystemd(env map[string]string) error {
	gone := slices.DeleteFunc(shared(p.inUnits), func(name string) bool {
		_, kept := env[name]
		return kept
	})
	if len(gone) > 0 {
		if err := p.Systemctl(append([]string{"unset-environment"}, gone...)...); err != nil {
			return err
		}
	}
	return p.Systemctl(append([]string{"set-environment"}, ForUnits(env)...)...)
}

// shared lists, in order, the variables that every user's programs get.
func shared(env map[string]string) []string {
	return slices.DeleteFunc(slices.Sorted(maps.Keys(env)), func(name string) bool {
		return !nameForm.MatchString(name) || slices.Contains(perUser, name)
	})
}

// ForUnits gives as NAME=VALUE the variables that systemd takes.
func ForUnits(env map[string]string) (assignments []string) {
	for _, name := range shared(env) {
		if utf8.ValidString(env[name]) {
			assignments = append(assignments, name+"="+env[name])
		}
	}
	return assignments
}

// profile undoes what /etc/profile has done to PATH. It leaves other variables that are set, since a call may have.
func profile(env map[string]string) string {
	var text strings.Builder
	text.WriteString(warning)
	for _, name := range shared(env) {
		quoted := "'" + strings.ReplaceAll(env[name], "'", `'\''`) + "'"
		if name == "PATH" {
			fmt.Fprintf(&text, "PATH=%s\nexport PATH=\"${%s-$PATH}\"\n", quoted, CallPath)
		} else {
			fmt.Fprintf(&text, "[ \"${%s+set}\" ] || export %[1]s=%s\n", name, quoted)
		}
	}
	return text.String()
}

// plain reports whether a value needs no escape, of which PAM and sudo have none. Shells read their file too.
func plain(value string) bool {
	return len(value) < maxLineBytes && !strings.ContainsAny(value, "\"#$`\\") && !strings.ContainsFunc(value, unicode.IsControl)
}

// withBlock replaces our part of pamFile.
func withBlock(present string, env map[string]string) string {
	before, rest, found := strings.Cut(present, blockStart)
	_, after, closed := strings.Cut(rest, blockEnd)
	if !found || !closed {
		// What an image has comes first, since its PATH would undo the template's.
		before, after = present, ""
	}
	if before != "" && !strings.HasSuffix(before, "\n") {
		before += "\n"
	}
	text := strings.ReplaceAll(before, blockStart, "") + blockStart
	for _, name := range shared(env) {
		if plain(env[name]) {
			text += name + `="` + env[name] + "\"\n"
		}
	}
	return text + blockEnd + after
}

func sudoers(path string) string {
	text := warning + "Defaults env_file=" + pamFile + "\n"
	if plain(path) && path != "" {
		text += `Defaults secure_path="` + path + "\"\n"
	}
	return text
}

// write renames, since programs may be reading.
func write(path, text string, mode fs.FileMode) error {
	if err := os.MkdirAll(filepath.Dir(path), 0o755); err != nil {
		return err
	}
	if err := os.WriteFile(path+".new", []byte(text), mode); err != nil {
		os.Remove(path + ".new")
		return err
	}
	return os.Rename(path+".new", path)
}
