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

	"github.com/airlock/airlock/pkg/guest"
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
var Files = []string{profileFile, pamFile, sudoFile, unitsFile}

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
	if err != nil || p.inFiles != nil && sudoers(p.inFiles) == sudoers(env) {
		return err
	}
	return write(sudoFile, sudoers(env), 0o440)
}

// shared lists, in order, the variables that every user's programs get.
func shared(env map[string]string) []string {
	return slices.DeleteFunc(slices.Sorted(maps.Keys(env)), func(name string) bool {
		return !nameForm.MatchString(name) || slices.Contains(perUser, name)
	})
}

// restorePath keeps in front what other start-up files have added. It takes the PATH, and the name of CallPath.
const restorePath = `airlock_path=%s
airlock_path=${%s-$airlock_path} airlock_rest=$PATH: airlock_added=
while [ -n "$airlock_rest" ]; do
	airlock_folder=${airlock_rest%%%%:*} airlock_rest=${airlock_rest#*:}
	case :$airlock_path:` + guest.DefaultPath + `:/usr/local/games:/usr/games:: in
	*:"$airlock_folder":*) ;;
	*) airlock_added=$airlock_added$airlock_folder: ;;
	esac
done
export PATH="$airlock_added$airlock_path"
unset airlock_path airlock_rest airlock_added airlock_folder
`

// profile undoes what /etc/profile has done to PATH. It leaves other variables that are set, since a call may have.
func profile(env map[string]string) string {
	var text strings.Builder
	text.WriteString(warning)
	for _, name := range shared(env) {
		quoted := "'" + strings.ReplaceAll(env[name], "'", `'\''`) + "'"
		if name == "PATH" {
			fmt.Fprintf(&text, restorePath, quoted, CallPath)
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
	// A stray start would be taken for ours the next time. Its line's end stays, for what is before it.
	for strings.Contains(before, blockStart) {
		before = strings.ReplaceAll(before, blockStart, "\n")
	}
	text := before + blockStart
	for _, name := range shared(env) {
		if plain(env[name]) {
			text += name + `="` + env[name] + "\"\n"
		}
	}
	return text + blockEnd + after
}

// sudoers has sudo keep from its caller what pamFile cannot hold.
func sudoers(env map[string]string) string {
	text := warning + "Defaults env_file=" + pamFile + "\n"
	for _, name := range shared(env) {
		if !plain(env[name]) {
			text += `Defaults env_keep += "` + name + "\"\n"
		}
	}
	if !plain(env["PATH"]) || env["PATH"] == "" {
		return text
	}
	// Without root's folders, dpkg refuses to run.
	folders := filepath.SplitList(env["PATH"])
	for _, folder := range filepath.SplitList(guest.DefaultPath) {
		if !slices.Contains(folders, folder) {
			folders = append(folders, folder)
		}
	}
	return text + `Defaults secure_path="` + strings.Join(folders, ":") + "\"\n"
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
