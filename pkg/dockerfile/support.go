package dockerfile

import (
	"errors"
	"fmt"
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

// IsURL reports whether ADD fetches a source, as a file or a git repository. It refuses those that it cannot.
func IsURL(source string) (bool, error) {
	if strings.HasPrefix(source, "git@") || strings.HasPrefix(source, "ssh://") {
		return false, errors.New("ADD of a git repository over SSH is not supported; use HTTPS, with a token as a --secret")
	}
	return slices.ContainsFunc([]string{"http://", "https://", "git://"}, func(scheme string) bool {
		return strings.HasPrefix(source, scheme)
	}), nil
}

// sourcesOf lists the --from of all that an instruction reads, with "" for the context.
func sourcesOf(command instructions.Command) (from []string, err error) {
	switch c := command.(type) {
	case *instructions.CopyCommand:
		if strings.Contains(c.From, "$") {
			return nil, errors.New("--from takes no variable; name a stage with FROM ${VARIABLE} AS NAME")
		}
		if len(c.SourcePaths) > 0 {
			from = []string{c.From}
		}
	case *instructions.AddCommand:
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
