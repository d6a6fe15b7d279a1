package images

import (
	"fmt"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"
)

func TestAHugeManifestIsRefusedEvenAfterARedirect(t *testing.T) {
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if strings.Contains(r.URL.Path, "/manifests/") {
			http.Redirect(w, r, "/v2/app/blobs/sha256:0", http.StatusTemporaryRedirect)
		} else if r.URL.Path != "/v2/" {
			fmt.Fprint(w, `{"layers": [`, strings.Repeat("{},", maxJSONBytes), "{}]}")
		}
	}))
	defer server.Close()
	if _, err := Pull(t.Context(), server.Client().Transport, server.Listener.Addr().String()+"/app", nil); err == nil || !strings.Contains(err.Error(), "manifest is over 4 MiB") {
		t.Errorf("got %v", err)
	}
}
