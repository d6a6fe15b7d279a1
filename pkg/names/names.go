// Package names says what a sandbox's name may be, and tells names from ids.
package names

import "regexp"

// Rule says in words what Valid checks.
const Rule = `want up to 63 lower-case letters, digits and "_.-", starting with a letter or digit, ` +
	"and not 20 letters and digits, which is the form of an id"

var (
	nameForm = regexp.MustCompile(`^[a-z0-9][a-z0-9_.-]{0,62}$`)
	idForm   = regexp.MustCompile(`^[a-z0-9]{20}$`)
)

// Valid reports whether text could be a name, which no id could.
func Valid(text string) bool { return nameForm.MatchString(text) && !idForm.MatchString(text) }

// VolumePrefix before a volume's name or id makes it stand for a sandbox, in the calls for files and tokens.
const VolumePrefix = "volume:"
