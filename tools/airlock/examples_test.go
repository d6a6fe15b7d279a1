package main

import (
	"regexp"
	"testing"

	"github.com/spf13/cobra"
)

func TestEveryCommandHasAnExampleWithItsOwnFlags(t *testing.T) {
	var walk func(*cobra.Command)
	walk = func(cmd *cobra.Command) {
		for _, below := range cmd.Commands() {
			walk(below)
		}
		uses := regexp.MustCompile(cmd.CommandPath()+`\b([^\n#]*?)( -- |\)|#|\n|$)`).FindAllStringSubmatch(cmd.Example, -1)
		if len(uses) == 0 && !cmd.HasSubCommands() {
			t.Errorf("%s has no example", cmd.CommandPath())
		}
		for _, use := range uses {
			for _, flag := range regexp.MustCompile(` --([a-z0-9-]+)`).FindAllStringSubmatch(use[1], -1) {
				if cmd.Flags().Lookup(flag[1]) == nil && !cmd.HasSubCommands() {
					t.Errorf("%s has no flag --%s", cmd.CommandPath(), flag[1])
				}
			}
		}
	}
	walk(newRoot())
}

func FuzzParseForward(f *testing.F) {
	f.Add("8080:80")
	f.Add(":80")
	f.Fuzz(func(t *testing.T, text string) {
		if local, port, err := parseForward(text); err == nil && (port < 1 || port > 65535 || local < 0 || local > 65535) {
			t.Fatalf("got %d and %d", local, port)
		}
	})
}
