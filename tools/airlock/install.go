package main

import (
	"fmt"
	"io/fs"
	"maps"
	"os"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"github.com/airlock/airlock/deployments/templates"
)

// installCommand is `template build` with a context and flags of ours.
func installCommand() *cobra.Command {
	cmd, names := buildCommand(), slices.Sorted(maps.Keys(templates.Flags))
	build := cmd.RunE
	cmd.Use, cmd.ValidArgs, cmd.Short = "install NAME", names, "Build a template that Airlock ships: "+strings.Join(names, ", ")
	cmd.Example = "  airlock template install code-interpreter-v1 --build-arg PACKAGES='matplotlib pandas scikit-learn'"
	for _, name := range []string{"image", "select", "dockerfile", "context", "target", "snapshot", "files-only", "username", "password-stdin", "registry"} {
		cmd.Flags().Lookup(name).Hidden = true
	}
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		files, err := fs.Sub(templates.Files, args[0])
		if err != nil || templates.Flags[args[0]] == nil {
			return fmt.Errorf("Airlock ships no template %q; it has %s", args[0], strings.Join(names, ", ")) //nolint:staticcheck // It is a name.
		}
		dir, err := os.MkdirTemp("", "airlock-template-")
		if err != nil {
			return err
		}
		defer os.RemoveAll(dir)
		for _, flag := range append([]string{"--dockerfile=" + dir}, templates.Flags[args[0]]...) {
			// The user's own come first, and add to the rules.
			if name, value, _ := strings.Cut(flag[2:], "="); err == nil && (name == "allow" || !cmd.Flags().Changed(name)) {
				err = cmd.Flags().Set(name, value)
			}
		}
		if err == nil {
			err = os.CopyFS(dir, files)
		}
		if err != nil {
			return err
		}
		return build(cmd, args)
	}
	return cmd
}
