package template

import (
	"cmp"
	"regexp"
	"strings"

	"github.com/airlock/airlock/pkg/apierr"
)

const (
	// Base is the template that each worker builds for itself.
	Base = "base"
	// Latest is the tag that a name alone stands for.
	Latest = "latest"

	digestPrefix = "sha256:"
)

var (
	nameForm   = regexp.MustCompile(`^[a-z0-9][a-z0-9_.-]{0,127}$`)
	tagForm    = regexp.MustCompile(`^[A-Za-z0-9_][A-Za-z0-9_.-]{0,127}$`)
	digestForm = regexp.MustCompile(`^` + digestPrefix + `[0-9a-f]{64}$`)
)

// Ref is NAME, NAME:TAG, NAME@DIGEST or DIGEST.
type Ref struct{ Name, Tag, Digest string }

// IsDigest reports whether text has the form of a version's digest.
func IsDigest(text string) bool { return digestForm.MatchString(text) }

// ParseRef reports whether text is a reference.
func ParseRef(text string) (Ref, bool) {
	if IsDigest(text) {
		return Ref{Digest: text}, true
	}
	if name, digest, ok := strings.Cut(text, "@"); ok {
		return Ref{Name: name, Digest: digest}, validName(name) && IsDigest(digest)
	}
	name, tag, tagged := strings.Cut(text, ":")
	return Ref{Name: name, Tag: tag}, validName(name) && (!tagged || tagForm.MatchString(tag))
}

// validName keeps a name and a tag from looking like a digest.
func validName(name string) bool { return nameForm.MatchString(name) && name+":" != digestPrefix }

// IsBase reports whether a reference leads to Base.
func IsBase(text string) bool { return text == Base || text == Base+":"+Latest }

// Tagged fills in the tag that a name alone stands for.
func (r Ref) Tagged() Ref {
	if r.Digest == "" {
		r.Tag = cmp.Or(r.Tag, Latest)
	}
	return r
}

// String leaves out the tag Latest.
func (r Ref) String() string {
	switch {
	case r.Digest != "":
		return strings.TrimPrefix(r.Name+"@"+r.Digest, "@")
	case r.Tag == "" || r.Tag == Latest:
		return r.Name
	}
	return r.Name + ":" + r.Tag
}

// ParseTarget reads the NAME or NAME:TAG that a version is to get, and further tags.
func ParseTarget(text string, more ...string) (name string, tags []string, err error) {
	r, ok := ParseRef(text)
	if !ok || r.Digest != "" {
		return "", nil, apierr.Invalid.New(`%q is not a template's name: want NAME or NAME:TAG, each up to 128 letters, digits and "_.-", with NAME in lower case`, text)
	}
	if r.Name == Base {
		return "", nil, apierr.Invalid.New("the template %q is built in; choose another name, and start from it with FROM %[1]s", Base)
	}
	for _, tag := range more {
		if !tagForm.MatchString(tag) {
			return "", nil, apierr.Invalid.New(`%q is not a tag: want up to 128 letters, digits and "_.-"`, tag)
		}
	}
	return r.Name, append([]string{r.Tagged().Tag}, more...), nil
}
