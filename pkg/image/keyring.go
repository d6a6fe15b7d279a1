package image

import (
	"archive/tar"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"os/exec"
	"path"
	"path/filepath"
	"strings"

	"github.com/airlock/airlock/pkg/atomicfile"
)

// suiteKeys are the fingerprints of Debian 13's keys: for its archive, its security updates and its stable releases.
var suiteKeys = []string{
	"04B54C3CDCA79751B16BC6B5225629DF75B188BD",
	"5E04A1E3223A19A20706E20F9904613D4CCE68C6",
	"41587F7DB8C774BCCF131416762F67A0B2C39DE4",
}

const maxKeyringBytes = 16 << 20

// signedBy gives the value of apt's option for Debian 13. Where the host's keys are too old, as on Ubuntu 22.04,
// no key of its own signs any archive that has the new ones. So those are fetched unverified, and
// apt is told to believe only the ones whose fingerprints we know.
func (c Cache) signedBy(ctx context.Context, work, mirror string) (string, error) {
	if current, _ := filepath.Glob(filepath.Join("/", keyringDir, "debian-archive-"+suite+"-*")); current != nil {
		return HostKeyring, nil
	}
	fmt.Fprintln(c.Progress, "  fetching Debian's current keyring")
	// A path without spaces, which a line of sources.list cannot hold.
	return fetchKeyring(ctx, filepath.Join(work, "keyring"), mirror, "/run/airlock-"+keyringFile, suiteKeys)
}

// fetchKeyring writes the mirror's keyring to a file, and gives apt's name for some of its keys.
func fetchKeyring(ctx context.Context, work, mirror, to string, fingerprints []string) (string, error) {
	line := fmt.Sprintf("deb [trusted=yes] %s %s main", mirror, suite)
	if err := aptGet(ctx, work, line, "update"); err != nil {
		return "", err
	}
	if err := aptGet(ctx, work, line, "download", "debian-archive-keyring"); err != nil {
		return "", err
	}
	keys, err := readKeyring(ctx, work)
	if err != nil {
		return "", fmt.Errorf("read the package debian-archive-keyring: %w", err)
	}
	return to + "," + strings.Join(fingerprints, ","), atomicfile.Write(to, keys, 0o644)
}

// aptGet runs in a folder with one source, and keeps its state there.
func aptGet(ctx context.Context, dir, source string, args ...string) error {
	if err := os.MkdirAll(filepath.Join(dir, "lists/partial"), 0o755); err != nil {
		return err
	}
	if err := os.WriteFile(filepath.Join(dir, "sources.list"), []byte(source+"\n"), 0o644); err != nil {
		return err
	}
	for _, option := range []string{
		"Dir::State=" + dir, "Dir::State::status=/dev/null", "Dir::Cache=" + dir,
		"Dir::Etc::sourcelist=" + dir + "/sources.list", "Dir::Etc::sourceparts=-",
		"APT::Sandbox::User=root", "APT::Update::Error-Mode=any", "Acquire::Languages=none",
	} {
		args = append(args, "-o", option)
	}
	cmd := exec.CommandContext(ctx, "apt-get", args...)
	cmd.Dir = dir
	if out, err := cmd.CombinedOutput(); err != nil {
		return fmt.Errorf("apt-get %s: %w:\n%s", args[0], err, out)
	}
	return nil
}

// readKeyring unpacks nothing onto the disk, since no one has vouched for the package.
func readKeyring(ctx context.Context, dir string) ([]byte, error) {
	names, _ := fs.Glob(os.DirFS(dir), "*.deb") // The pattern is well formed.
	if len(names) != 1 {
		return nil, errors.New("apt did not download it")
	}
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	cmd := exec.CommandContext(ctx, "dpkg-deb", "--fsys-tarfile", filepath.Join(dir, names[0]))
	archive, err := cmd.StdoutPipe()
	if err != nil {
		return nil, err
	}
	if err := cmd.Start(); err != nil {
		return nil, err
	}
	defer func() {
		cancel()
		_ = cmd.Wait() // We have what we came for, or an error that says more.
	}()
	for files := tar.NewReader(io.LimitReader(archive, maxKeyringBytes)); ; {
		header, err := files.Next()
		if err != nil {
			return nil, fmt.Errorf("it has no keyring: %w", err)
		}
		// Later packages have it as .pgp, with a link under the old name.
		name := strings.Replace(path.Base(header.Name), ".pgp", ".gpg", 1)
		if name == keyringFile && header.Typeflag == tar.TypeReg {
			return io.ReadAll(files)
		}
	}
}
