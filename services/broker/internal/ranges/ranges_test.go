package ranges

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"
	"testing/iotest"
	"time"

	"github.com/airlock/airlock/services/broker/internal/mask"
)

const secret = "a-very-secret-value"

var patterns = mask.Of(secret)

func serve(content string, r *http.Request) *http.Response {
	w := httptest.NewRecorder()
	http.ServeContent(w, r, "a.txt", time.Time{}, strings.NewReader(content))
	resp := w.Result()
	resp.Body = io.NopCloser(iotest.OneByteReader(resp.Body))
	return resp
}

func asking(header string) *http.Request {
	r := httptest.NewRequestWithContext(context.Background(), http.MethodGet, "/", nil)
	r.Header.Set("Range", header)
	return r
}

func show(resp *http.Response, body io.Reader) string {
	if resp.StatusCode == http.StatusRequestedRangeNotSatisfiable {
		return "416"
	}
	data, err := io.ReadAll(body)
	return fmt.Sprint(resp.StatusCode, resp.Header["Content-Range"], resp.Header["Content-Length"], string(data), err)
}

// checkRange wants the guest to get what it would of a file that had been masked as a whole.
func checkRange(t *testing.T, content, header string) {
	r := asking(header)
	part := Widen(r, patterns.Longest())
	if part == nil {
		if r.Header.Get("Range") != "" {
			t.Fatalf("%q is passed on", header)
		}
		return
	}
	resp := serve(content, r)
	body := patterns.PatientReader(resp.Body)
	if resp.StatusCode == http.StatusPartialContent {
		var err error
		if body, err = part.Narrow(resp, patterns.PatientReader); err != nil {
			t.Fatalf("%q: %v", header, err)
		}
	}
	honest := serve(patterns.Text(content), asking(strings.ToLower(header)))
	if got, want := show(resp, body), show(honest, honest.Body); got != want && (part.first != absent || part.last != 0) {
		t.Fatalf("%q:\ngot  %s\nwant %s", header, got, want)
	}
}

func TestEveryRangeIsMaskedAsTheWholeWouldBe(t *testing.T) {
	content := secret + strings.Repeat(".", 40) + secret + strings.Repeat("-", 40) + secret
	for first := range len(content) + 40 {
		checkRange(t, content, fmt.Sprintf("bytes=%d-", first))
		checkRange(t, content, fmt.Sprintf("bytes=-%d", first+1))
		for _, length := range []int{0, 1, 7, 30, 200} {
			checkRange(t, content, fmt.Sprintf("bytes=%d-%d", first, first+length))
		}
	}
}

func FuzzRange(f *testing.F) {
	for _, header := range []string{"bytes=3-9", "Bytes= 0-", "bytes=-4", "bytes=-0", "bytes=0-1,3-4", "bytes=9-3", "items=1-2"} {
		f.Add("x"+secret, header)
	}
	f.Fuzz(func(t *testing.T, content, header string) { checkRange(t, "."+content, header) })
}

func TestAHostThatSendsAnotherRange(t *testing.T) {
	content := strings.Repeat(".", 300) + secret + strings.Repeat(".", 300)
	for sent, want := range map[string]string{
		"bytes=0-":      "bytes 200-399/619",
		"bytes=100-310": "bytes 200-260/619",
		"bytes=199-500": errUnsafe.Error(),
		"bytes=100-210": errUnsafe.Error(),
		"bytes=0-9,20-": errUnsafe.Error(),
	} {
		resp := serve(content, asking(sent))
		_, err := Widen(asking("bytes=200-399"), 50).Narrow(resp, patterns.PatientReader)
		if got := resp.Header.Get("Content-Range"); err == nil && got != want || err != nil && err.Error() != want {
			t.Errorf("%s: got %s, %v; want %s", sent, got, err, want)
		}
	}

	resp := serve(content, asking("bytes=0-"))
	resp.Body = io.NopCloser(io.LimitReader(resp.Body, 310))
	body, _ := Widen(asking("bytes=200-399"), 50).Narrow(resp, patterns.PatientReader)
	if data, err := io.ReadAll(body); !errors.Is(err, io.ErrUnexpectedEOF) || strings.Contains(string(data), "a") {
		t.Errorf("a body that ends early gives %q, %v", data, err)
	}
}
