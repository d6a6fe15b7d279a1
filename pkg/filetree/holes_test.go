package filetree

import (
	"bytes"
	"errors"
	"math/rand/v2"
	"os"
	"os/exec"
	"path/filepath"
	"syscall"
	"testing"
)

// GNU tar reads the archives too, since we write their sparse entries ourselves.
func TestHolesAreKept(t *testing.T) {
	const size = 8 << 20
	for seed, name := range []string{"a", "b", "c", "d", "with " + standIn + "realsize=1"} {
		random := rand.New(rand.NewPCG(uint64(seed), 0))
		source, ours, theirs := filepath.Join(t.TempDir(), name), t.TempDir(), t.TempDir()
		f, err := os.Create(source)
		if err != nil {
			t.Fatal(err)
		}
		err = f.Truncate(size - random.Int64N(2*holeBytes))
		for range seed * 3 {
			_, writeErr := f.WriteAt(bytes.Repeat([]byte("x"), random.IntN(20_000)), random.Int64N(size))
			err = errors.Join(err, writeErr)
		}
		var packed bytes.Buffer
		_, packErr := Pack(&packed, Source{Path: source, Name: name})
		_, unpackErr := Unpack(bytes.NewReader(packed.Bytes()), Target{Dir: ours})
		gnu := exec.Command("tar", "-xC", theirs)
		gnu.Stdin = bytes.NewReader(packed.Bytes())
		want, readErr := os.ReadFile(source)
		if err := errors.Join(err, f.Close(), packErr, unpackErr, gnu.Run(), readErr); err != nil {
			t.Fatalf("%s: %v", name, err)
		}
		for _, copied := range []string{filepath.Join(ours, name), filepath.Join(theirs, name)} {
			got, err := os.ReadFile(copied)
			var st syscall.Stat_t
			if err := errors.Join(err, syscall.Stat(copied, &st)); err != nil || !bytes.Equal(got, want) {
				t.Fatalf("%s differs: %v", copied, err)
			}
			if taken := max(st.Blocks*blockBytes, int64(packed.Len())); taken > size/8 {
				t.Errorf("%s takes %d bytes", copied, taken)
			}
		}
	}
}
