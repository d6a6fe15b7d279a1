package main

import (
	"errors"
	"fmt"
	"os"
	"strconv"
	"strings"
	"time"
	"unicode/utf8"

	"github.com/spf13/pflag"
	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/rawtext"
	"github.com/airlock/airlock/pkg/settings"
)

// setter is a flag that writes straight into a request.
type setter struct {
	kind string
	set  func(string) error
}

func (s setter) Set(text string) error { return s.set(text) }
func (s setter) Type() string          { return s.kind }
func (setter) String() string          { return "" }

func countFlag(into **int32) setter {
	return setter{"N", func(text string) error {
		n, err := strconv.ParseInt(text, 10, 32)
		if *into = new(int32(n)); err != nil {
			return errors.New("want a whole number")
		}
		return nil
	}}
}

func sizeFlag(into **int32) setter {
	return setter{"SIZE", func(text string) error {
		mib, err := settings.ParseMiB(text)
		*into = &mib
		return err
	}}
}

func textFlag(kind string, into *string) setter {
	return setter{kind, func(text string) error {
		if *into = rawtext.Encode(text); text == "" {
			return errors.New("want a value; to do without, leave the flag out")
		}
		return nil
	}}
}

func sizeFlags(flags *pflag.FlagSet, cpus, memory, disk **int32) {
	flags.Var(countFlag(cpus), "cpus", "virtual CPUs (default 1)")
	flags.Var(sizeFlag(memory), "memory", "memory (default 512M)")
	flags.Var(sizeFlag(disk), "disk", "writable disk (default 8G)")
}

func createFlags(flags *pflag.FlagSet, req *airlockv1.CreateSandboxRequest) {
	flags.StringVar(&req.Template, "template", "", "the template to start from: `NAME`, NAME:TAG or NAME@DIGEST (default base)")
	flags.Var(setter{"SNAPSHOT", func(text string) error {
		if req.FromSnapshot = rawtext.Encode(text); text == "" {
			return errors.New("want the id or name of a snapshot")
		}
		return nil
	}}, "from", "a snapshot to carry on from, with its processes")
	fromDiskFlag(flags, &req.BootFromDisk)
	sizeFlags(flags, &req.Cpus, &req.MemoryMib, &req.DiskMib)
	envFlag(flags, &req.Env)
	labelFlag(flags, &req.Labels)
	flags.Var(volumeFlag(&req.Volumes), "volume", "a volume to write, or with :ro to read; may be repeated")
	req.Egress = new(airlockv1.EgressPolicy)
	ruleFlags(flags, req.Egress)
	flags.BoolVar(&req.Ask, "ask", false, "have a request that no rule covers wait for approval")
	secretFlag(flags, "secret", &req.Secrets, "a secret to use, through a placeholder in the variable VAR (default NAME); may be repeated")
	flags.Var(listFlag("PORT[-PORT]", &req.PublicPorts), "public-port", "a port whose preview needs no token; may be repeated")
	flags.Var(durationFlag(&req.Ttl), "ttl", "delete it after this long, such as 90s, 30m or 2d (default never)")
	flags.Var(durationOrNever(&req.IdlePause), "idle-pause", "pause it when idle for this long, or never (default 5m)")
	flags.Var(durationOrNever(&req.IdleSuspend), "idle-suspend", "suspend it when idle for this long, or never (default 30m)")
	flags.Var(durationOrNever(&req.CheckpointInterval), "checkpoint-every", "take checkpoints, so that a lost worker costs this much work (default never)")
	flags.Int32Var(&req.CheckpointsKept, "checkpoints-kept", 0, "how many checkpoints to keep (default 3)")
	flags.BoolVar(&req.AutoRestart, "auto-restart", false, "boot it again if it powers off, crashes or loses its VM")
}

func secretFlag(flags *pflag.FlagSet, flag string, into *map[string]string, usage string) {
	*into = map[string]string{}
	flags.Var(setter{"[VAR=]NAME", func(text string) error {
		variable, name, ok := strings.Cut(rawtext.Encode(text), "=")
		if (*into)[variable] = name; !ok {
			(*into)[variable] = variable
		}
		return nil
	}}, flag, usage)
}

func labelFlag(flags *pflag.FlagSet, into *map[string]string) {
	*into = map[string]string{}
	flags.VarP(setter{"K=V", func(text string) error {
		key, value, ok := strings.Cut(text, "=")
		if (*into)[key] = value; !ok || !utf8.ValidString(text) {
			return errors.New("want KEY=VALUE")
		}
		return nil
	}}, "label", "l", "a label to find it by; may be repeated")
}

func ruleFlags(flags *pflag.FlagSet, into *airlockv1.EgressPolicy) {
	flags.Var(listFlag("RULE", &into.Allow), "allow", "what it may reach, such as pypi.org, '*.example.com' or db.example.com:5432; may be repeated")
	flags.Var(listFlag("RULE", &into.Deny), "deny", "what it may not reach, whatever is allowed; may be repeated")
}

func listFlag(kind string, into *[]string) setter {
	return setter{kind, func(text string) error {
		*into = append(*into, rawtext.Encode(text))
		return nil
	}}
}

func envFlag(flags *pflag.FlagSet, into *map[string]string) {
	flags.VarP(variableFlag(into), "env", "e", "a variable; NAME alone passes on its value here; may be repeated")
}

func variableFlag(into *map[string]string) setter {
	*into = map[string]string{}
	return setter{"K=V", func(text string) error {
		name, value, ok := strings.Cut(text, "=")
		if !ok {
			if value, ok = os.LookupEnv(name); !ok {
				return fmt.Errorf("want NAME=VALUE, or the name of a variable that is set here")
			}
		}
		(*into)[rawtext.Encode(name)] = rawtext.Encode(value)
		return nil
	}}
}

func durationFlag(into **durationpb.Duration) setter {
	return setter{"DURATION", func(text string) error {
		d, err := parseDuration(text)
		if *into = nil; d > 0 {
			*into = durationpb.New(d)
		}
		return err
	}}
}

// durationOrNever is for the fields in which never is zero, and unset is the default.
func durationOrNever(into **durationpb.Duration) setter {
	return setter{"DURATION", func(text string) error {
		d, err := parseDuration(text)
		*into = durationpb.New(d)
		return err
	}}
}

// parseDuration reads Go's forms, days, bare seconds as timeout(1) does, and
// "never", which gives zero.
func parseDuration(text string) (time.Duration, error) {
	if text == "never" {
		return 0, nil
	}
	number, isDays := strings.CutSuffix(text, "d")
	d, err := time.ParseDuration(text)
	if _, notNumber := strconv.ParseFloat(number, 64); notNumber == nil {
		d, err = time.ParseDuration(number + "s")
		if isDays {
			// Anything longer would overflow, and is far past what the server takes.
			if d *= 24 * 60 * 60; len(number) > 5 {
				d = 0
			}
		}
	}
	if err != nil || d <= 0 {
		return 0, errors.New("want a duration above zero, such as 90s, 30m or 2d, or never")
	}
	return d, nil
}
