package snapshot

import (
	"bytes"
	"context"
	"io"
	"path"
	"slices"
	"strings"
	"testing"

	"google.golang.org/protobuf/proto"

	"github.com/airlock/airlock/pkg/api/snapshotv1"
	"github.com/airlock/airlock/pkg/apierr"
)

func templatesOf(store *memory, keyID string) *Space {
	id, key := TemplateKey(keyID, append([]byte(keyID), testKey...))
	return Private(store, "s", id, key)
}

func writeBlob(t failer, space *Space, data []byte) (sum string) {
	sum = digestOf(data)
	must(0, space.WriteBlob(context.Background(), sum, int64(len(data)), bytes.NewReader(data)))(t)
	return sum
}

func readBlob(space *Space, sum string) ([]byte, error) {
	r, err := space.OpenBlob(context.Background(), sum)
	if err != nil {
		return nil, err
	}
	defer r.Close()
	return io.ReadAll(r)
}

func TestABlobIsSealedAndComesBack(t *testing.T) {
	const segment = 64 << 10
	for _, size := range []int{0, 1, segment - 1, segment, segment + 1, 3 * segment} {
		store := newMemory()
		space := templatesOf(store, "k")
		data := noise(1, size)
		sum := writeBlob(t, space, data)
		if got := must(readBlob(space, sum))(t); !bytes.Equal(got, data) {
			t.Errorf("%d bytes came back changed", size)
		}
		key := space.SealedBlobKey(sum)
		if strings.Contains(key, sum) || size > 16 && bytes.Contains(store.data[key], data[:16]) {
			t.Errorf("%s tells of its content", key)
		}
		other := templatesOf(store, "other")
		store.data[other.SealedBlobKey(sum)] = store.data[key]
		if _, err := readBlob(other, sum); !apierr.Damaged.Has(err) {
			t.Errorf("under another tenant's key: %v", err)
		}
		for _, sent := range [][]byte{noise(2, size+1), data[:size/2], noise(2, size)} {
			store := newMemory()
			err := templatesOf(store, "k").WriteBlob(t.Context(), sum, int64(size), bytes.NewReader(sent))
			if !bytes.Equal(sent, data) && (!apierr.Invalid.Has(err) || len(store.data) > 0) {
				t.Errorf("%d wrong bytes for %d gave %v, and left %d objects", len(sent), size, err, len(store.data))
			}
		}
	}
}

func FuzzDamagedBlob(f *testing.F) {
	store := newMemory()
	space := templatesOf(store, "k")
	sum := writeBlob(f, space, noise(1, 70<<10))
	key := space.SealedBlobKey(sum)
	whole := store.data[key]
	for _, at := range []int{0, 1, 2, 17, 1 + 16 + 64<<10 + 16, len(whole) - 1} {
		f.Add(uint(at), true)
		f.Add(uint(at), false)
	}
	f.Fuzz(func(t *testing.T, at uint, cut bool) {
		at %= uint(len(whole))
		store.data[key] = slices.Clone(whole)
		store.data[key][at] ^= 1
		if cut {
			store.data[key] = whole[:at]
		}
		if _, err := readBlob(space, sum); !apierr.Damaged.Has(err) {
			t.Errorf("got %v", err)
		}
	})
}

func TestOnlyItsTenantOpensAnOriginsTemplate(t *testing.T) {
	tenant := Private(newMemory(), "s", "k", testKey)
	id, _ := TemplateKey("k", testKey)
	whole := &snapshotv1.Manifest{TemplateEnv: map[string]string{"A": "a private value"}, TemplateUser: "someone"}
	must(0, tenant.Under(id).SealTemplate(whole))(t)
	m := must(NewManifest(WithoutTemplate(whole)))(t)
	if bytes.Contains(m.Bytes, []byte("private")) || bytes.Contains(m.Bytes, []byte("someone")) {
		t.Error("the manifest shows the template")
	}
	if err := Private(nil, "s", "k", noise(1, 32)).OpenTemplate(m); !apierr.Damaged.Has(err) {
		t.Errorf("another key gave %v", err)
	}
	if err := tenant.OpenTemplate(m); err != nil || !proto.Equal(m.Manifest, whole) {
		t.Errorf("got %v, %v", m.Manifest, err)
	}
}

func FuzzIsObjectKey(f *testing.F) {
	sum := digestOf(nil)
	for key, want := range map[string]bool{
		"s/key-1/chunks/" + sum: true, "s/public/disks/" + sum: true, "s/templates-key-1/chunks/" + sum: true,
		"s/trash/chunks/" + sum: false, "s/trash/public/chunks/" + sum: false, "t/public/chunks/" + sum: false,
		"s/../chunks/" + sum: false, "s/public/chunks/x": false, "s/public/other/" + sum: false, "": false,
	} {
		if IsObjectKey("s", key) != want {
			f.Errorf("%q: want %v", key, want)
		}
		f.Add(key)
	}
	f.Fuzz(func(t *testing.T, key string) {
		if IsObjectKey("s", key) && (path.Clean(key) != key || strings.HasPrefix(key, trashed("s/"))) {
			t.Errorf("%q was let through", key)
		}
	})
}
