package step

import (
	"archive/tar"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"net/http"
	"os"
	"path"
	"strings"
	"time"

	filemode "github.com/tonistiigi/dchapes-mode"

	"github.com/airlock/airlock/pkg/api/agentv1"
	"github.com/airlock/airlock/services/agent/internal/account"
)

// openParcel frees its space once it is closed.
func openParcel(p *agentv1.Step_Parcel) (*os.File, error) {
	f, err := os.Open(p.GetPath())
	if err != nil {
		return nil, err
	}
	return f, os.Remove(p.GetPath())
}

func copyIn(c *agentv1.Step_Copy) (err error) {
	var parcel *os.File
	var fetched *tar.Header
	if c.Url != "" {
		parcel, fetched, err = fetch(c.Url, c.Sha256)
	} else {
		parcel, err = openParcel(c.Parcel)
	}
	if err != nil {
		return err
	}
	defer parcel.Close()
	return change(func() (err error) {
		u := &unpacker{destination: c.Destination, mode: c.Mode}
		if c.SymbolicMode != "" {
			symbolic, err := filemode.ParseWithUmask(c.SymbolicMode, 0)
			if err != nil {
				return err
			}
			u.symbolic = &symbolic
		}
		if u.owner, err = lookUpOwner(c.Owner); err != nil {
			return err
		}
		if fetched != nil {
			return u.add(fetched, parcel)
		}
		return u.unpack(parcel)
	})
}

// lookUpOwner gives a number without a group the group of the same number, as Docker does.
func lookUpOwner(spec string) (*account.Account, error) {
	if spec == "" {
		return nil, nil
	}
	if strings.Trim(spec, "0123456789") == "" {
		spec += ":" + spec
	}
	a, err := account.Lookup(spec)
	return &a, err
}

// fetch goes through the egress gateway, as a command would.
func fetch(url, sum string) (*os.File, *tar.Header, error) {
	resp, err := http.Get(url)
	if err != nil {
		return nil, nil, err
	}
	defer resp.Body.Close()
	if resp.StatusCode != http.StatusOK {
		return nil, nil, fmt.Errorf("%s answered %s", url, resp.Status)
	}
	f, err := os.CreateTemp(stepsDir, "fetched")
	if err != nil {
		return nil, nil, err
	}
	h := sha256.New()
	_, err = io.Copy(io.MultiWriter(f, h), resp.Body)
	_, rewound := f.Seek(0, io.SeekStart)
	if got := fmt.Sprintf("%x", h.Sum(nil)); err == nil && sum != "" && got != sum {
		err = fmt.Errorf("%s has the checksum sha256:%s, and not the one given", url, got)
	}
	modified, unknown := http.ParseTime(resp.Header.Get("Last-Modified"))
	if unknown != nil {
		modified = time.Now()
	}
	before, _, _ := strings.Cut(url, "?")
	return f, &tar.Header{Typeflag: tar.TypeReg, Name: "0/" + path.Base(before), Mode: 0o600, ModTime: modified}, errors.Join(err, rewound, os.Remove(f.Name()))
}

func makeFolder(f *agentv1.Step_MakeFolder) error {
	// As in Docker, a user that is only added later owns nothing yet.
	owner, err := account.Lookup(f.Owner)
	if err != nil {
		return makeFolders(f.Path, nil)
	}
	return makeFolders(f.Path, &owner)
}

// makeFolders gives the owner those that it makes.
func makeFolders(dir string, owner *account.Account) error {
	if info, err := os.Stat(dir); err == nil && info.IsDir() {
		return nil
	}
	if err := makeFolders(path.Dir(dir), owner); err != nil {
		return err
	}
	if target, err := os.Readlink(dir); err == nil {
		if _, err := os.Stat(dir); errors.Is(err, os.ErrNotExist) {
			return makeFolders(linkTarget(dir, target), owner)
		}
	}
	if err := os.Mkdir(dir, 0o755); err != nil || owner == nil {
		return err
	}
	return os.Chown(dir, int(owner.UID), int(owner.GID))
}

func linkTarget(link, target string) string {
	if path.IsAbs(target) {
		return path.Clean(target)
	}
	return path.Join(path.Dir(link), target)
}
