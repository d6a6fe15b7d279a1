package httpapi

import (
	"net/http"
	"net/url"
	"testing"

	"google.golang.org/protobuf/proto"

	"github.com/airlock/airlock/pkg/api/airlockv1"
)

func FuzzParseRange(f *testing.F) {
	for _, seed := range []string{"bytes=0-0", "bytes=5-", "bytes=-5", "bytes=-0", "bytes=-", "bytes=9-1", "bytes=0-999999999999999999"} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, header string) {
		if offset, length, ok := parseRange(header); ok && length != nil && (*length < 1 || offset < 0) {
			t.Fatalf("%q gave %d bytes at %d", header, *length, offset)
		}
	})
}

func FuzzEventID(f *testing.F) {
	f.Add("1:15")
	f.Add("1:")
	f.Fuzz(func(t *testing.T, id string) {
		at, err := parseEventID(id)
		if err != nil {
			return
		}
		_, again := labelProcessEvent(&airlockv1.ProcessEvent{Next: at})
		if back, err := parseEventID(again); err != nil || !proto.Equal(back, at) {
			t.Fatalf("%q became %q, %v", id, again, err)
		}
	})
}

// Whatever is taken from a query or a text message can be sent on.
func FuzzRequests(f *testing.F) {
	for _, seed := range []string{"argv=%ff&argv=b&terminal.rows=3", "env[A]=%ff", "env[%ff]=b", "timeout=1s", "nope=1", `{"resize": {"rows": 1}}`} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, text string) {
		req := new(airlockv1.StreamExecRequest)
		if parseQuery(&http.Request{URL: &url.URL{RawQuery: text}}, req) != nil {
			req.Reset()
		}
		req.Terminal, _ = parseResize([]byte(text))
		if _, err := proto.Marshal(req); err != nil {
			t.Fatalf("%q: %v", text, err)
		}
	})
}
