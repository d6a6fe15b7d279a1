package main

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"os/signal"
	"regexp"
	"slices"
	"strings"
	"syscall"
	"time"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/apierr"
	"github.com/airlock/airlock/pkg/client"
	"github.com/airlock/airlock/pkg/dockerfile"
	"github.com/airlock/airlock/pkg/rawtext"
	"github.com/airlock/airlock/pkg/template"
)

func buildCommand() *cobra.Command {
	req, warm := &airlockv1.CreateBuildRequest{Egress: new(airlockv1.EgressPolicy)}, new(airlockv1.WarmStart)
	var source buildSource
	var detach bool
	cmd := &cobra.Command{
		Use: "build NAME[:TAG] (--image REF | --dockerfile PATH | --snapshot SNAPSHOT)", Short: "Build a version of a template, and print its digest", Args: wantArgs(1),
		Example: "  airlock template build py --image python:3.13-slim\n" +
			"  docker save app | airlock template build app --image -\n" +
			"  airlock template build web --dockerfile . --allow pypi.org --start 'python3 -m http.server' --ready-port 8000",
	}
	flags := cmd.Flags()
	source.addFlags(flags)
	flags.Var(listFlag("TAG", &req.Tags), "tag", "a further tag to move to it; may be repeated")
	ruleFlags(flags, req.Egress)
	secretFlag(flags, "secret", &req.Secrets, "a secret for RUN, through a placeholder in the variable VAR (default NAME); may be repeated")
	warmFlags(flags, warm)
	sizeFlags(flags, &req.Cpus, &req.MemoryMib, &req.DiskMib)
	flags.BoolVar(&req.NoCache, "no-cache", false, "run every step anew")
	flags.Var(durationFlag(&req.Timeout), "timeout", "fail if it runs for longer (default 1h)")
	flags.BoolVarP(&detach, "detach", "d", false, "print the build's id, and do not wait")
	cmd.RunE = withClient(func(ctx context.Context, c *client.Client, args []string) error {
		if req.Name = rawtext.Encode(args[0]); anyChanged(flags, "start", "start-entrypoint", "systemd", "ready", "ready-port", "ready-timeout", "secret-var") {
			req.WarmStart = warm
		}
		if err := source.check(flags); err != nil {
			return usageError(cmd, err)
		}
		// Before a long upload.
		if _, _, err := template.ParseTarget(req.Name, req.Tags...); err != nil {
			return err
		}
		err := submitBuild(ctx, c, &source, req, detach)
		if err == nil || source.sendContext || !strings.Contains(err.Error(), dockerfile.ErrNoContext.Error()) {
			return err
		}
		// Only the builder can know of an image's ONBUILD instructions.
		if source.dockerfile == "-" || source.passwordStdin {
			return err
		}
		fmt.Fprintln(os.Stderr, "What the Dockerfile starts from copies files, so it is built again with its context")
		source.sendContext = true
		return submitBuild(ctx, c, &source, req, detach)
	})
	return cmd
}

func submitBuild(
	ctx context.Context, c *client.Client, source *buildSource, req *airlockv1.CreateBuildRequest, detach bool,
) error {
	if err := source.fill(ctx, c, req); err != nil {
		return err
	}
	build, err := c.CreateBuild(ctx, req)
	if err != nil {
		return err
	}
	if detach {
		_, err = fmt.Println(build.Id)
		return err
	}
	fmt.Fprintln(os.Stderr, "Queued", build.Id)
	return followBuild(ctx, c, build.Id)
}

func anyChanged(flags *pflag.FlagSet, names ...string) bool {
	return slices.ContainsFunc(names, flags.Changed)
}

func warmFlags(flags *pflag.FlagSet, w *airlockv1.WarmStart) {
	flags.Var(setter{"COMMAND", func(text string) error {
		if w.Command, w.Argv = "", nil; !strings.HasPrefix(text, "[") || json.Unmarshal([]byte(text), &w.Argv) != nil {
			w.Command, w.Argv = rawtext.Encode(text), nil
		}
		return nil
	}}, "start", `what every sandbox begins with running: shell text, or ["program", "argument"]`)
	flags.BoolVar(&w.Entrypoint, "start-entrypoint", false, "start the image's ENTRYPOINT and CMD, in place of --start")
	flags.BoolVar(&w.Systemd, "systemd", false, "run the image's systemd; templates built from this one do too")
	flags.Var(textFlag("COMMAND", &w.ReadyCommand), "ready", "shell text that succeeds once that is ready")
	flags.Int32Var(&w.ReadyPort, "ready-port", 0, "a `port` that it listens on once it is ready")
	flags.Var(durationFlag(&w.Timeout), "ready-timeout", "how long it may take to be ready (default 2m)")
	secretFlag(flags, "secret-var", &w.Secrets, "a variable that holds a secret's placeholder from the start; may be repeated")
}

// followBuild leaves the build running if we are interrupted.
func followBuild(ctx context.Context, c *client.Client, id string) error {
	following, stop := signal.NotifyContext(ctx, os.Interrupt)
	defer stop()
	goesOn := fmt.Sprintf("the build goes on: `airlock template log %s` follows it, and `airlock template cancel %[1]s` ends it", id)
	var began time.Time
	midLine := false
	for entry, err := range c.BuildLog(following, id, true) {
		switch {
		case following.Err() != nil:
			complain(errors.New(goesOn))
			return exitStatus(128 + int(syscall.SIGINT))
		case apierr.Refused(err):
			return err
		case err != nil:
			return fmt.Errorf("%w\n%s", err, goesOn)
		case began.IsZero():
			began = entry.Time.AsTime()
		}
		text := showOutput(entry.Text)
		if entry.Kind != airlockv1.BuildLogEntry_OUTPUT {
			indent := map[bool]string{false: "  ", true: ""}[entry.Kind == airlockv1.BuildLogEntry_STEP]
			text = fmt.Sprintf("%s[%5.1fs] %s%s\n", map[bool]string{true: "\n"}[midLine], entry.Time.AsTime().Sub(began).Seconds(), indent, printable(entry.Text, false))
		}
		fmt.Fprint(os.Stderr, text)
		midLine = !strings.HasSuffix(text, "\n")
	}
	if midLine {
		fmt.Fprintln(os.Stderr)
	}
	build, err := c.GetBuild(ctx, &airlockv1.GetBuildRequest{Id: id})
	if err == nil && build.State == airlockv1.Build_SUCCEEDED {
		_, err = fmt.Println(build.Digest)
		return err
	}
	return cmp.Or(err, buildError(build))
}

// colours are dropped, since escaped they would only be in the way.
var colours = regexp.MustCompile("\x1b\\[[0-9;]*[mK]")

func showOutput(text string) string {
	return printable(strings.NewReplacer("\r\n", "\n", "\r", "\n", "\t", "    ").Replace(colours.ReplaceAllString(text, "")), true)
}

func buildError(b *airlockv1.Build) error {
	f := b.Failure
	if f == nil {
		return fmt.Errorf("the build was %s", showState(b.State))
	}
	text := "the build failed"
	if f.Line > 0 {
		text += fmt.Sprint(" at line ", f.Line)
	}
	if f.Step != "" {
		text += " (" + f.Step + ")"
	}
	if text += ": " + f.Message; f.Output != "" {
		const shown = 10
		lines := strings.Split(strings.TrimSpace(showOutput(f.Output)), "\n")
		text += "\n  | " + strings.Join(lines[max(0, len(lines)-shown):], "\n  | ")
	}
	return errors.New(text)
}
