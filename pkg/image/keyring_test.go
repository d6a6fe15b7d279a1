package image

import (
	"net/http"
	"net/http/httptest"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
)

// makeArchive signs an archive with a new key, which its keyring's package has, and prints that key's fingerprint.
const makeArchive = `
export GNUPGHOME=$PWD/gnupg
mkdir -m 700 gnupg
trap 'gpgconf --kill all' EXIT
mkdir -p package/DEBIAN package/usr/share/keyrings dists/trixie/main/binary-amd64
gpg -q --batch --passphrase '' --quick-generate-key archive@example.com ed25519 sign
gpg --export >package/usr/share/keyrings/debian-archive-keyring.pgp
ln -s debian-archive-keyring.pgp package/usr/share/keyrings/debian-archive-keyring.gpg
printf 'Package: debian-archive-keyring\nVersion: 1\nArchitecture: all\nMaintainer: none\nDescription: keys\n' >control
cp control package/DEBIAN/
dpkg-deb --build package keys.deb >/dev/null
sum() { sha256sum <"$1" | cut -d' ' -f1; }
list=main/binary-amd64/Packages
printf 'Filename: keys.deb\nSize: %s\nSHA256: %s\n' "$(stat -c %s keys.deb)" "$(sum keys.deb)" | cat control - >dists/trixie/$list
cd dists/trixie
printf 'Suite: trixie\nDate: %s\nComponents: main\nArchitectures: amd64\nSHA256:\n %s %s %s\n' \
	"$(date -Ru)" "$(sum $list)" "$(stat -c %s $list)" $list | gpg --clearsign >InRelease
gpg --list-keys --with-colons | grep -m1 ^fpr | cut -d: -f10
`

func TestAFetchedKeyringServesOnlyForKnownFingerprints(t *testing.T) {
	for _, program := range []string{"apt-get", "gpg"} {
		if _, err := exec.LookPath(program); err != nil {
			t.Skipf("this needs %s", program)
		}
	}
	archive := t.TempDir()
	script := exec.CommandContext(t.Context(), "sh", "-ec", makeArchive)
	script.Dir = archive
	out, err := script.Output()
	if err != nil {
		t.Fatal(err)
	}
	mirror := httptest.NewServer(http.FileServer(http.Dir(archive)))
	defer mirror.Close()
	// So that a host's proxy is not asked for loopback.
	config := filepath.Join(t.TempDir(), "apt.conf")
	if err := os.WriteFile(config, []byte(`Acquire::http::Proxy::127.0.0.1 "DIRECT";`), 0o644); err != nil {
		t.Fatal(err)
	}
	t.Setenv("APT_CONFIG", config)

	update := func(fingerprints ...string) error {
		work := t.TempDir()
		signedBy, err := fetchKeyring(t.Context(), work, mirror.URL, filepath.Join(work, "keys.gpg"), fingerprints)
		if err != nil {
			t.Fatal(err)
		}
		return aptGet(t.Context(), t.TempDir(), source(signedBy, mirror.URL, suite), "update")
	}
	if err := update(suiteKeys[0], strings.TrimSpace(string(out))); err != nil {
		t.Errorf("with its fingerprint: %v", err)
	}
	if err := update(suiteKeys...); err == nil || !strings.Contains(err.Error(), "not signed") {
		t.Errorf("an impostor's archive gave %v", err)
	}
}
