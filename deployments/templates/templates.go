// Package templates holds the templates that Airlock ships, for `airlock template install`.
package templates

import "embed"

// Files has a folder for each, which is its build's context.
//
//go:embed code-interpreter-v1/Dockerfile code-interpreter-v1/*.py desktop docker systemd
//go:embed code-interpreter-v1/kernel.bash code-interpreter-v1/*.cjs
var Files embed.FS

// Flags are those of `airlock template build` for each.
var Flags = map[string][]string{
	"code-interpreter-v1": {
		"--allow=pypi.org", "--allow=files.pythonhosted.org", "--memory=1G",
		`--start=["python3", "/opt/interpreter/server.py"]`, "--ready-port=49999", "--ready-timeout=10m",
	},
	"desktop": {
		"--allow=deb.debian.org", "--cpus=2", "--memory=2G",
		`--start=["/opt/desktop/start"]`, "--ready=/opt/desktop/ready", "--ready-timeout=15m",
	},
	"docker": {
		"--allow=deb.debian.org", "--memory=1G",
		"--start=[ -d /run/systemd/system ] || exec dockerd", "--ready=docker version", "--ready-timeout=10m",
	},
	"systemd": {"--allow=deb.debian.org", "--systemd=true", "--ready-timeout=10m"},
}
