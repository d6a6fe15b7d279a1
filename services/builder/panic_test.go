package builder

import (
	"io"
	"testing"

	"github.com/airlock/airlock/pkg/apierr"
)

func TestAPanicInAParcelFailsOnlyItsBuild(t *testing.T) {
	err := writeParcel(t.Context(), io.Discard, func(io.Writer) error { panic("a bug") })
	if !apierr.Internal.Has(err) {
		t.Errorf("got %v", err)
	}
}
