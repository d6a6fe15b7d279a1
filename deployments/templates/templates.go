// Package templates holds the templates that Airlock ships, for `airlock template install`.
package templates

import "embed"

// Files has a folder for each, which is its build's context.
//
//go:embed code-interpreter-v1/Dockerfile code-interpreter-v1/*.py docker systemd
var Files embed.FS

// Flags are those of `airlock template build` for each.
var Flags = map[string][]string{
	"code-interpreter-v1": {
		"--allow=pypi.org", "--allow=files.pythonhosted.org", "--memory=1G",
		`--start=["python3", "/opt/interpreter/server.py"]`, "--ready-port=49999", "--ready-timeout=10m",
	},
	"docker": {
		"--allow=deb.debian.org", "--memory=1G",
		"--start=[ -d /run/systemd/system ] || exec dockerd", "--ready=docker version", "--ready-timeout=10m",
	},
	"systemd": {"--allow=deb.debian.org", "--systemd=true", "--ready-timeout=10m"},
}
