package dockerfile

import (
	"errors"
	"fmt"
	"regexp"
	"slices"
	"strings"

	"github.com/moby/buildkit/frontend/dockerfile/instructions"
)

func unsupported(what string) error { return fmt.Errorf("%s is not supported", what) }

func (p *Plan) checkFrom(s *Stage) (err error) {
	if s.BaseName, err = p.Expander(p.args)(s.BaseName); err == nil && s.BaseName == "" {
		err = errors.New("FROM names nothing; give its ARG a value")
	}
	platform, unread := p.Expander(p.args)(s.Platform)
	switch {
	case err != nil || unread != nil:
		return errors.Join(err, unread)
	case len(s.Reset) > 0:
		return unsupported("FROM --reset")
	case !slices.Contains([]string{"", "linux", "amd64", "x86_64", "linux/x86_64"}, platform) && !strings.HasPrefix(platform, "linux/amd64"):
		return fmt.Errorf("the platform %q is not supported; sandboxes are linux/amd64", platform)
	}
	return nil
}

var gitURL = regexp.MustCompile(`^(git@|git://|ssh://)|^https?://.*\.git(#.*)?$`)

// IsURL reports whether ADD fetches a source. It refuses those that it cannot.
func IsURL(source string) (bool, error) {
	if gitURL.MatchString(source) {
		return false, errors.New("ADD of a git repository is not supported; use RUN git clone")
	}
	return strings.HasPrefix(source, "http://") || strings.HasPrefix(source, "https://"), nil
}

// sourcesOf lists the --from of all that an instruction reads, with "" for the context.
func sourcesOf(command instructions.Command) (from []string, err error) {
	switch c := command.(type) {
	case *instructions.CopyCommand:
		if c.Parents || len(c.ExcludePatterns) > 0 {
			return nil, unsupported("COPY with --parents or --exclude")
		}
		if strings.Contains(c.From, "$") {
			return nil, errors.New("--from takes no variable; name a stage with FROM ${VARIABLE} AS NAME")
		}
		if len(c.SourcePaths) > 0 {
			from = []string{c.From}
		}
	case *instructions.AddCommand:
		if len(c.ExcludePatterns) > 0 || c.KeepGitDir != nil {
			return nil, unsupported("ADD with --exclude or --keep-git-dir")
		}
		for _, source := range c.SourcePaths {
			if isURL, err := IsURL(source); err != nil {
				return nil, err
			} else if !isURL {
				from = []string{""}
			}
		}
	case *instructions.RunCommand:
		return mountSources(c)
	}
	return from, nil
}

func mountSources(c *instructions.RunCommand) (from []string, err error) {
	if len(instructions.GetDevices(c)) > 0 {
		return nil, unsupported("RUN --device")
	}
	if instructions.GetNetwork(c) == instructions.NetworkHost {
		return nil, errors.New("RUN --network=host is not supported; give the build --allow rules")
	}
	// Variables have no values yet, and zero suits any field. The real expansion says what is wrong.
	_ = c.Expand(func(word string) (string, error) {
		if strings.Contains(word, "$") {
			return "0", nil
		}
		return word, nil
	})
	for _, m := range instructions.GetMounts(c) {
		if err := CheckMount(m); err != nil {
			return nil, err
		}
		if m.Type == instructions.MountTypeBind {
			from = append(from, m.From)
		}
	}
	return from, nil
}

// CheckMount refuses the mounts that a build does not have.
func CheckMount(m *instructions.Mount) error {
	switch {
	case m.Type == instructions.MountTypeSSH:
		return errors.New("RUN --mount=type=ssh is not supported; use HTTPS, with a token as a --secret")
	case m.Type == instructions.MountTypeCache && m.From != "":
		return unsupported("a cache mount with from=")
	}
	return nil
}
