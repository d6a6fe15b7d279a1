package environment

import (
	"fmt"
	"os"
	"slices"
	"strings"
	"unicode/utf8"
)

// unitsFile has the variables with which systemd starts. Only a guest with systemd has it.
const unitsFile = "/etc/systemd/system.conf.d/00-airlock.conf"

// WriteForUnits comes before systemd starts.
func WriteForUnits(env map[string]string) error { return write(unitsFile, unitDefaults(env), 0o644) }

func unitDefaults(env map[string]string) string {
	var text strings.Builder
	text.WriteString(warning + "[Manager]\n")
	for _, assignment := range forUnits(env) {
		text.WriteString(`DefaultEnvironment="`)
		for _, b := range []byte(strings.ReplaceAll(assignment, "%", "%%")) {
			if b < ' ' || b > '~' || b == '"' || b == '\\' {
				fmt.Fprintf(&text, `\x%02x`, b)
			} else {
				text.WriteByte(b)
			}
		}
		text.WriteString("\"\n")
	}
	return text.String()
}

// forUnits gives as NAME=VALUE the variables that systemd takes.
func forUnits(env map[string]string) (assignments []string) {
	for _, name := range shared(env) {
		if utf8.ValidString(env[name]) {
			assignments = append(assignments, name+"="+env[name])
		}
	}
	return assignments
}

func (p *Publisher) tellSystemd(env map[string]string) error {
	gone := slices.DeleteFunc(shared(p.inUnits), func(name string) bool {
		_, kept := env[name]
		return kept
	})
	if _, err := os.Stat(unitsFile); err == nil && len(gone) > 0 {
		if err := p.removeFromUnits(gone, env); err != nil {
			return err
		}
	}
	return p.Systemctl(append([]string{"set-environment"}, forUnits(env)...)...)
}

// removeFromUnits takes variables out of both places in which systemd may have them.
func (p *Publisher) removeFromUnits(names []string, env map[string]string) error {
	if err := WriteForUnits(env); err != nil {
		return err
	}
	if err := p.Systemctl(append([]string{"unset-environment"}, names...)...); err != nil {
		return err
	}
	return p.Systemctl("daemon-reload")
}
