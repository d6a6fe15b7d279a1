package main

import (
	"strings"

	"github.com/spf13/cobra"
)

// examples are the arguments, after the command's own name, of those that need only a line.
var examples = map[string]string{
	"up": "--detach", "down": "", "doctor": "", "ls": "--label job=7", "get": "$id --json", "rm": "$id", "pause": "$id", "suspend": "$id", "resume": "$id",
	"restart":  "$id",
	"rollback": "$id before-upgrade", "shell": "$id", "ps": "$id", "attach": "$id $process", "kill": "$id $process", "usage": "$id", "events": "$id",
	"token": "$id --ttl 10m", "audit": "-n 20", "snapshot create": "$id --name before-upgrade", "snapshot ls": "", "snapshot rm": "before-upgrade",
	"volume ls": "", "volume rm": "data", "volume commit": "$id",
	"secret ls": "", "secret rm": "GITHUB_TOKEN", "secret rotate-master-key": "", "egress log": "$id --follow", "egress rotate-ca": "--overlap 7d",
	"egress allow": "$id pypi.org 'GET api.example.com/v1'", "egress deny": "$id '*.example.com'", "egress remove": "$id pypi.org",
	"egress suggest": "$id", "egress pending": "", "egress approve": "$request --always", "egress reject": "$request",
	"egress profile ls": "", "egress profile rm": "python", "webhook ls": "", "webhook rm": "$webhook",
	"template ls": "", "template get": "app:stable", "template rm": "app:old", "template builds": "", "template log": "$build", "template cancel": "$build",
	"pool ls": "", "key create": "--tenant acme --name ci", "key ls": "", "key revoke": "$key", "tenant ls": "", "tenant get": "acme", "tenant rm": "acme",
	"tenant create": "acme --sandboxes 50", "tenant set": "acme --memory none", "worker ls": "", "worker token": "w17", "worker drain": "w17",
	"worker undrain": "w17", "worker rm": "w17", "worker adopt": "w17 $id", "worker discard": "w17 $id",
}

func addExamples(cmd *cobra.Command) {
	if args, ok := examples[strings.TrimPrefix(cmd.CommandPath(), "airlock ")]; ok && cmd.Example == "" {
		cmd.Example = strings.TrimRight("  "+cmd.CommandPath()+" "+args, " ")
	}
	for _, below := range cmd.Commands() {
		addExamples(below)
	}
}
