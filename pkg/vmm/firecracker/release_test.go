package firecracker

import (
	"archive/tar"
	"bytes"
	"compress/gzip"
	"crypto/sha256"
	"fmt"
	"net/http"
	"net/http/httptest"
	"os"
	"strings"
	"testing"
)

func TestInstall(t *testing.T) {
	var archive bytes.Buffer
	zipped := gzip.NewWriter(&archive)
	files := tar.NewWriter(zipped)
	for name, prints := range map[string]string{"firecracker-v9.0.0-x86_64.debug": "no", "firecracker-v9.0.0-x86_64": "Firecracker", "jailer-v9.0.0-x86_64": "Jailer"} {
		script := "#!/bin/sh\necho " + prints + " v9.0.0\n"
		_ = files.WriteHeader(&tar.Header{Name: "release-v9.0.0-x86_64/" + name, Size: int64(len(script))})
		_, _ = files.Write([]byte(script))
	}
	_, _ = files.Close(), zipped.Close()
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if r.URL.Path != "/release.tgz" {
			w.WriteHeader(http.StatusNotFound)
		}
		_, _ = w.Write(archive.Bytes())
	}))
	defer server.Close()
	good := Release{Version: "v9.0.0", URL: server.URL + "/release.tgz", SHA256: fmt.Sprintf("%x", sha256.Sum256(archive.Bytes()))}

	dir := t.TempDir() + "/firecracker"
	for words, r := range map[string]Release{
		"not the pinned": {good.Version, good.URL, Pinned.SHA256},
		"404":            {good.Version, server.URL, good.SHA256},
		"lacks":          {"v8.0.0", good.URL, good.SHA256},
	} {
		if err := r.Install(t.Context(), dir); err == nil || !strings.Contains(err.Error(), words) {
			t.Errorf("got %v, want an error with %q", err, words)
		}
		if _, err := os.Stat(dir); err == nil {
			t.Fatalf("%s: something was installed", words)
		}
	}
	if err := good.Install(t.Context(), dir); err != nil {
		t.Fatal(err)
	}
	if d, err := New(t.Context(), dir); err != nil || d.Info().Version != "9.0.0" {
		t.Errorf("got %v, %v", d, err)
	}
}
