package e2b

import (
	"cmp"
	"encoding/json"
	"fmt"
	"path"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"github.com/airlock/airlock/pkg/apierr"
	"github.com/airlock/airlock/pkg/template"
)

// step is one of a template's instructions.
type step struct {
	Type, FilesHash string
	Args            []string
	Force           bool
}

const (
	// Every step takes as many lines, so that a failure's line gives its step.
	headLines = 6
	stepLines = 3
	// addUser gives an image the account that E2B's templates all have.
	addUser = `id user >/dev/null 2>&1 || useradd -m -s /bin/bash user || adduser -D user; ` +
		`mkdir -p /etc/sudoers.d && echo 'user ALL=(ALL:ALL) NOPASSWD: ALL' >/etc/sudoers.d/user`
	defaultUser = "user"
)

var (
	wordForm     = regexp.MustCompile(`^[A-Za-z0-9_][A-Za-z0-9_.:/@-]*$`)
	variableForm = regexp.MustCompile(`^[A-Za-z_][A-Za-z0-9_.-]*$`)
	// In a value, as in E2B, variables are expanded.
	quoteValue = strings.NewReplacer(`\`, `\\`, `"`, `\"`)
	quotePath  = strings.NewReplacer(`\`, `\\`, `"`, `\"`, `$`, `\$`, `'`, `\'`)
	quoteWord  = strings.NewReplacer(`\`, `\\`, `"`, `\"`, `$`, `\$`)
)

func contextName(step int) string { return fmt.Sprint("step-", step+1) }

func stepAt(line int) string {
	switch {
	case line == 0:
		return "finalize"
	case line <= headLines:
		return "base"
	}
	return strconv.Itoa((line-headLines-1)/stepLines + 1)
}

func array(words ...string) string {
	var text strings.Builder
	out := json.NewEncoder(&text)
	out.SetEscapeHTML(false)
	_ = out.Encode(words) // Strings always encode.
	return strings.TrimSpace(text.String())
}

// writeDockerfile starts from an image, or from a parent and as its user.
func writeDockerfile(image, parent, user string, steps []step) (string, error) {
	lines := make([]string, headLines)
	if user = cmp.Or(user, defaultUser); !wordForm.MatchString(user) {
		return "", apierr.Invalid.New("%q is not a user", user)
	}
	switch image = strings.TrimSuffix(image, ":latest"); {
	case parent == template.Base, parent == "" && cmp.Or(image, "e2bdev/base") == "e2bdev/base":
		copy(lines, []string{"FROM " + template.Base, "USER user", "WORKDIR /home/user"})
	case parent != "":
		lines[0] = "FROM " + parent
	default:
		copy(lines, []string{"FROM " + image, "USER root", "RUN " + array("/bin/sh", "-c", addUser), "USER user", "WORKDIR /home/user"})
	}
	if !wordForm.MatchString(cmp.Or(parent, image, template.Base)) {
		return "", apierr.Invalid.New("%q is not the name of an image or a template", cmp.Or(parent, image))
	}
	for i, s := range steps {
		own, err := s.lines(i, &user)
		if err != nil {
			return "", apierr.Invalid.New("step %d (%.20s): %s", i+1, s.Type, apierr.Message(err))
		}
		lines = append(lines, append(own, "", "")[:stepLines]...)
	}
	return strings.Join(lines, "\n") + "\n", nil
}

// lines are up to stepLines instructions. user is the present one.
func (s step) lines(i int, user *string) (lines []string, err error) {
	args := append(slices.Clone(s.Args), "", "", "", "")
	word := func(text string) string {
		if !wordForm.MatchString(text) {
			err = fmt.Errorf("%q is not a user or a mode", text)
		}
		return text
	}
	switch s.Type {
	case "RUN":
		lines = []string{"RUN " + array("/bin/bash", "-c", args[0])}
		if args[1] != "" {
			lines = []string{"USER " + word(args[1]), lines[0], "USER " + *user}
		}
	case "USER":
		*user = word(args[0])
		lines = []string{"USER " + *user}
	case "WORKDIR":
		lines = []string{`WORKDIR "` + quoteWord.Replace(args[0]) + `"`}
	case "ENV":
		lines = []string{"ENV"}
		for n := 0; n < len(s.Args); n += 2 {
			if lines[0] += " " + args[n] + `="` + quoteValue.Replace(args[n+1]) + `"`; !variableForm.MatchString(args[n]) {
				return nil, fmt.Errorf("%q is not the name of a variable", args[n])
			}
		}
	case "COPY":
		flags := "--from=" + contextName(i) + " --chown=" + word(cmp.Or(args[2], *user))
		if args[3] != "" {
			flags += " --chmod=" + word(args[3])
		}
		// The archive has only what matched, so all that lies below such a pattern's fixed start is wanted.
		if args[0] = path.Clean(args[0]); strings.Contains(args[0], "**") || strings.Contains(args[0], "{") {
			args[0] = path.Dir(args[0][:strings.IndexAny(args[0], "*?[{")] + "x")
		}
		lines = []string{"COPY " + flags + " " + array(quotePath.Replace(args[0]), quotePath.Replace(args[1]))}
	default:
		return nil, unsupported("this kind of step")
	}
	if strings.ContainsAny(strings.Join(lines, ""), "\r\n") {
		return nil, unsupported("a line break in a variable or a folder's name")
	}
	return lines, err
}
