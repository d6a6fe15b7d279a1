package body

import (
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"

	"github.com/airlock/airlock/pkg/apierr"
	"github.com/airlock/airlock/pkg/budget"
)

func TestBodiesAreChargedUntilTheirRequestsEnd(t *testing.T) {
	buffers := budget.New(budget.Limits{Total: 16 << 20})
	var releases []func()
	read := func(tenant string) error {
		ctx, release := WithAccount(t.Context(), buffers.Account(tenant, ""))
		releases = append(releases, release)
		r := httptest.NewRequestWithContext(ctx, http.MethodPost, "/", strings.NewReader(strings.Repeat("1", 1<<20)))
		_, err := ReadJSON(httptest.NewRecorder(), r)
		return err
	}
	for i, tenant := range []string{"a", "a", "a", "b"} {
		err := read(tenant)
		if wantRefusal := i == 2; apierr.LimitReached.Has(err) != wantRefusal {
			t.Errorf("body %d, of tenant %s: %v", i, tenant, err)
		}
	}
	for _, release := range releases {
		release()
	}
	if held := buffers.Held(); held != 0 {
		t.Errorf("%d bytes are still held", held)
	}
}
