package daemon

import (
	"errors"
	"io"
	"strings"
	"testing"

	"github.com/airlock/airlock/pkg/apierr"
)

func TestRecover(t *testing.T) {
	call := func(act func() error) (err error) {
		defer Recover(t.Context(), "a test", &err)
		return act()
	}
	err := call(func() error { panic("private text") })
	if !apierr.Internal.Has(err) || strings.Contains(err.Error(), "private text") {
		t.Errorf("after a panic: got %v, want INTERNAL without the panic's text", err)
	}
	if err := call(func() error { return io.EOF }); !errors.Is(err, io.EOF) {
		t.Errorf("without a panic: got %v, want the call's own error", err)
	}
}
