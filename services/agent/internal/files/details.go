package files

import (
	"net/url"
	"os/user"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/apierr"
	"github.com/airlock/airlock/pkg/rawtext"
)

const (
	xattrSpace = "user."
	// xattrBytes is the block that ext4 keeps a file's attributes in.
	xattrBytes = 4096
)

// detailer remembers the names of owners for the length of one call.
type detailer map[string]string

func (d detailer) add(file string, info *airlockv1.FileInfo) {
	uid, gid := strconv.Itoa(int(info.Uid)), strconv.Itoa(int(info.Gid))
	if d["u"+uid] == "" {
		d["u"+uid] = uid
		if u, err := user.LookupId(uid); err == nil {
			d["u"+uid] = rawtext.Encode(u.Username)
		}
	}
	if d["g"+gid] == "" {
		d["g"+gid] = gid
		if g, err := user.LookupGroupId(gid); err == nil {
			d["g"+gid] = rawtext.Encode(g.Name)
		}
	}
	info.Owner, info.Group = d["u"+uid], d["g"+gid]
	buf, found := make([]byte, xattrBytes), url.Values{}
	n, _ := unix.Listxattr(file, buf) // Not every filesystem has them.
	for name := range strings.SplitSeq(string(buf[:max(0, n)]), "\x00") {
		if short, ok := strings.CutPrefix(name, xattrSpace); ok {
			if n, err := unix.Getxattr(file, name, buf); err == nil {
				found.Set(short, string(buf[:n]))
			}
		}
	}
	info.Attributes = found.Encode()
}

func parseAttributes(text string) (url.Values, error) {
	attributes, err := url.ParseQuery(text)
	if err != nil {
		return nil, apierr.Invalid.New("attributes: write them as a URL's query: %v", err)
	}
	return attributes, nil
}

func setAttributes(file string, attributes url.Values) error {
	for name := range attributes {
		if err := unix.Setxattr(file, xattrSpace+name, []byte(attributes.Get(name)), 0); err != nil {
			return apierr.Partly(apierr.FileRefused.New("%q was written, but did not take the attribute %q: %v", file, name, err))
		}
	}
	return nil
}
