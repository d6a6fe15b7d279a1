package template

import (
	"bytes"
	"strings"
	"testing"

	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/api/snapshotv1"
	"github.com/airlock/airlock/pkg/apierr"
)

var sum = strings.Repeat("ab", 32)

// format1 is a version as that format stores it. It must always open.
var format1 = []byte("\x01\x0a\x01t\x12\x40" + sum + "\x22\x0b\x0a\x06\x0a\x01A\x12\x011\x1a\x01u\x2a\x07\x0a\x05serve\x30\x02\x38\x80\x02\x40\x40")

func TestFormat1(t *testing.T) {
	v, err := Encode(&snapshotv1.Template{
		Tenant: "t", Root: sum, Cpus: 2, MemoryMib: 256, DiskMib: 64,
		Config: &airlockv1.ImageConfig{Env: map[string]string{"A": "1"}, User: "u"}, WarmStart: &airlockv1.WarmStart{Command: "serve"},
	})
	if err != nil || !bytes.Equal(v.Bytes, format1) || !IsDigest(v.Digest) || v.Shape().MemoryMiB != 256 || v.Env()["A"] != "1" {
		t.Fatalf("got %v, %q", err, v.Bytes)
	}
	if _, err := Decode(append([]byte{2}, format1[1:]...)); !apierr.Incompatible.Has(err) {
		t.Errorf("a later format: %v", err)
	}
	if _, err := Encode(&snapshotv1.Template{Root: sum, Layer: "../../etc"}); !apierr.Damaged.Has(err) {
		t.Errorf("a path for a disk: %v", err)
	}
	if _, err := Encode(&snapshotv1.Template{Root: sum, Tenant: strings.Repeat("x", maxBytes)}); !apierr.TooLarge.Has(err) {
		t.Errorf("a large one: %v", err)
	}
}

func TestRefs(t *testing.T) {
	digest := digestPrefix + sum
	for text, want := range map[string]Ref{"a": {Name: "a"}, "a.b:V_1": {Name: "a.b", Tag: "V_1"}, "a@" + digest: {Name: "a", Digest: digest}, digest: {Digest: digest}} {
		if got, ok := ParseRef(text); !ok || got != want {
			t.Errorf("%s: got %+v", text, got)
		}
	}
	for _, text := range []string{"", "A", "a:", "a:b:c", "a/b", "..", "-a", "a\n", "a@sha256:ab", "sha256:ab", strings.Repeat("a", 129)} {
		if _, ok := ParseRef(text); ok {
			t.Errorf("%q passed", text)
		}
	}
	for _, text := range []string{"base", "base:2", digest} {
		if _, _, err := ParseTarget(text); !apierr.Invalid.Has(err) {
			t.Errorf("%q as a target: %v", text, err)
		}
	}
}

func FuzzParseRef(f *testing.F) {
	f.Add("a:latest")
	f.Add("a@" + digestPrefix + sum)
	f.Fuzz(func(t *testing.T, text string) {
		if r, ok := ParseRef(text); ok {
			if again, ok := ParseRef(r.String()); !ok || again.Tagged() != r.Tagged() {
				t.Fatalf("%+v came back as %+v", r, again)
			}
		}
	})
}

func FuzzDecode(f *testing.F) {
	f.Add(format1)
	f.Fuzz(func(t *testing.T, data []byte) {
		if v, err := Decode(data); err == nil && strings.ContainsAny(strings.Join(v.Disks(), "")+v.Snapshot, "./") {
			t.Fatalf("a path passed: %v", v.Template)
		}
	})
}
