package vault

import (
	"bytes"
	"os"
	"testing"
)

func FuzzUnseal(f *testing.F) {
	path := f.TempDir() + "/keys"
	if _, err := Open(File(path), false); err == nil {
		f.Fatal("a key was made although the database has sealed values")
	}
	before, err := Open(File(path), true)
	if err != nil {
		f.Fatal(err)
	}
	old, backup := before.Seal([]byte("the value"), "row"), path+".backup"
	if err := os.Link(path, backup); err != nil {
		f.Fatal(err)
	}
	v, _ := Open(File(path), false)
	if err := v.Rotate(); err != nil {
		f.Fatal(err)
	}
	moved, _ := v.Reseal(old, "row")
	v, _ = Open(File(path), false)
	for _, sealed := range [][]byte{old, moved} {
		if value, err := v.Unseal(sealed, "row"); string(value) != "the value" || bytes.Contains(sealed, value) {
			f.Errorf("got %q, %v", value, err)
		}
		if _, err := v.Unseal(sealed, "another row"); err == nil {
			f.Error("it opened under another label")
		}
		f.Add(sealed)
	}
	oldKeys, _ := Open(File(backup), false)
	if _, err := oldKeys.Unseal(moved, "row"); err == nil {
		f.Error("the old master key still opens it")
	}
	if _, err := before.Unseal(moved, "row"); err != nil {
		f.Errorf("a broker that shares the file: %v", err)
	}
	f.Fuzz(func(t *testing.T, sealed []byte) {
		if value, err := v.Unseal(sealed, "row"); err == nil && string(value) != "the value" {
			t.Fatalf("got %q", value)
		}
	})
}
