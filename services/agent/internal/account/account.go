// Package account finds the guest's users, and resolves paths as they would.
package account

import (
	"cmp"
	"os"
	"os/user"
	"strconv"
	"strings"
	"sync/atomic"

	"github.com/airlock/airlock/pkg/api/agentv1"
	"github.com/airlock/airlock/pkg/apierr"
	"github.com/airlock/airlock/pkg/limits"
	"github.com/airlock/airlock/pkg/rawtext"
)

// Account is whom a command runs as, or a file belongs to.
type Account struct {
	Name, Home string
	UID, GID   uint32
	Groups     []uint32
}

// defaults are the template's.
var defaults atomic.Pointer[agentv1.Defaults]

// SetDefaults names the user and the folder of the calls that name none. Nil changes nothing.
func SetDefaults(d *agentv1.Defaults) {
	if d == nil {
		return
	}
	if defaults.Store(d); d.Workdir != "" {
		_ = os.MkdirAll(d.Workdir, 0o755) // Commands then start in the root.
	}
}

// Lookup finds "name" or "number", with an optional ":group". Empty means the
// template's user, or root. A number need not be in /etc/passwd.
func Lookup(spec string) (Account, error) {
	if spec = cmp.Or(spec, defaults.Load().GetUser()); spec == "" {
		return Account{Name: "root", Home: "/root"}, nil
	}
	name, group, hasGroup := strings.Cut(spec, ":")
	a, ok := lookupUser(name)
	if !ok {
		return a, apierr.Invalid.New("the sandbox has no user %q; create it with useradd, or give a number", name)
	}
	if hasGroup {
		if g, err := user.LookupGroup(group); err == nil {
			group = g.Gid
		}
		if a.GID, ok = parseID(group); !ok {
			return a, apierr.Invalid.New("the sandbox has no group %q; create it with groupadd, or give a number", group)
		}
	}
	return a, nil
}

func lookupUser(name string) (Account, bool) {
	uid, numeric := parseID(name)
	lookup := user.Lookup
	if numeric {
		lookup = user.LookupId
	}
	u, err := lookup(name)
	if err != nil {
		if name == "root" {
			return Account{Name: name, Home: "/root"}, true // An image may have no /etc/passwd.
		}
		return Account{Name: name, Home: "/", UID: uid, GID: uid}, numeric
	}
	a := Account{Name: u.Username, Home: u.HomeDir}
	a.UID, _ = parseID(u.Uid)
	a.GID, _ = parseID(u.Gid)
	groups, _ := u.GroupIds() // An image may have no /etc/group.
	for _, g := range groups {
		if gid, ok := parseID(g); ok {
			a.Groups = append(a.Groups, gid)
		}
	}
	return a, true
}

func parseID(s string) (uint32, bool) {
	n, err := strconv.ParseUint(s, 10, 32)
	return uint32(n), err == nil && n != 1<<32-1
}

// Resolve decodes a path from the API and makes it absolute. Relative paths start at
// the template's folder or else, like "~", at the account's home. Dots and links are left to the kernel.
func (a Account) Resolve(encoded string) (string, error) {
	path, err := rawtext.Decode(encoded)
	switch {
	case err != nil:
		return "", apierr.Invalid.New("the path %q %v", encoded, err)
	case len(path) > limits.PathBytes:
		return "", apierr.Invalid.New("the path takes %d bytes, and Linux allows %d", len(path), limits.PathBytes)
	case strings.HasPrefix(path, "/"):
		return path, nil
	}
	start := cmp.Or(defaults.Load().GetWorkdir(), a.Home)
	if path == "~" || strings.HasPrefix(path, "~/") {
		start = a.Home
	}
	if path == "" || path == "~" {
		return start, nil
	}
	return strings.TrimSuffix(start, "/") + "/" + strings.TrimPrefix(path, "~/"), nil
}
