package cache

import (
	"bytes"
	"context"
	"fmt"
	"io"
	"math/rand/v2"
	"net/http"
	"net/http/httptest"
	"os"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"
)

// rig is a cache in front of a real server.
type rig struct {
	*Cache
	t       *testing.T
	server  *httptest.Server
	fetches atomic.Int32
}

func newRig(t *testing.T, limit int64, handler http.HandlerFunc) *rig {
	c, err := Open(t.TempDir(), limit)
	if err != nil {
		t.Fatal(err)
	}
	r := &rig{Cache: c, t: t}
	r.server = httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, req *http.Request) {
		r.fetches.Add(1)
		handler(w, req)
	}))
	t.Cleanup(r.server.Close)
	return r
}

func fields(text string) http.Header {
	h := http.Header{}
	for line := range strings.SplitSeq(text, "|") {
		if name, value, ok := strings.Cut(line, ": "); ok {
			h.Add(name, value)
		}
	}
	return h
}

func (r *rig) begin(ctx context.Context, tenant, path, headers string) (*http.Response, bool) {
	req, _ := http.NewRequestWithContext(ctx, http.MethodGet, r.server.URL+path, nil)
	req.Header = fields(headers)
	next := r.server.Client().Transport
	var resp *http.Response
	var hit bool
	var err error
	if Takes(req) {
		resp, hit, err = r.Get(tenant, req, next)
	} else {
		resp, err = next.RoundTrip(req)
	}
	if err != nil {
		r.t.Error(err)
		return &http.Response{Body: http.NoBody}, false
	}
	return resp, hit
}

func (r *rig) finish(resp *http.Response) []byte {
	defer resp.Body.Close()
	body, err := io.ReadAll(resp.Body)
	if err != nil {
		r.t.Error(err)
	}
	return body
}

func (r *rig) get(tenant, path string) (body []byte, hit bool) {
	resp, hit := r.begin(r.t.Context(), tenant, path, "")
	return r.finish(resp), hit
}

func noise(n int) []byte {
	data := make([]byte, n)
	_, _ = rand.NewChaCha8([32]byte{}).Read(data)
	return data
}

func TestWhatIsReused(t *testing.T) {
	const fresh, tagged = "Cache-Control: max-age=100", `|Etag: "1"`
	soon := time.Now().Add(time.Hour).UTC().Format(http.TimeFormat)
	for _, c := range []struct{ answer, first, second, want string }{
		{fresh, "", "", "hit"},
		{"Expires: " + soon, "", "", "hit"},
		{"Cache-Control: max-age=0, s-maxage=100", "", "", "hit"},
		{fresh + "|Set-Cookie: a=b", "", "", "hit"},
		{fresh + "|Vary: user-agent", "User-Agent: a", "User-Agent: a", "hit"},
		{fresh + tagged, "", `If-None-Match: "0", W/"1"`, "hit 304"},
		{fresh, "", "Cache-Control: only-if-cached", "hit"},

		{tagged, "", "", "validated"},
		{"Cache-Control: no-cache, max-age=100" + tagged, "", "", "validated"},
		{fresh + "|Age: 100" + tagged, "", "", "validated"},
		{fresh + tagged, "", "Cache-Control: max-age=0", "validated"},
		{fresh + tagged, "", "Cache-Control: min-fresh=200", "validated"},
		{fresh + tagged, "", "Pragma: no-cache", "validated"},
		{tagged, "", `If-None-Match: "0"`, "validated"},
		{tagged, "", `If-None-Match: "1"`, "validated 304"},
		{tagged, "", "Cache-Control: only-if-cached", "none 504"},

		{"", "", "", "fetched"},
		{"Expires: 0", "", "", "fetched"},
		{"Cache-Control: max-age=100, s-maxage=0", "", "", "fetched"},
		{fresh + ", private" + tagged, "", "", "fetched"},
		{fresh + "|Cache-Control: No-Store" + tagged, "", "", "fetched"},
		{fresh + `, no-cache="X-Own"`, "", "", "fetched"},
		{"Set-Cookie: a=b" + tagged, "", "", "fetched"},
		{fresh + "|Vary: *", "", "", "fetched"},
		{fresh + "|Vary: User-Agent", "User-Agent: a", "User-Agent: b", "fetched"},
		{fresh, "Accept: a/b", "Accept: c/d", "fetched"},
		{fresh, "Cache-Control: no-store", "", "fetched"},
		{fresh + ", public", "Authorization: a", "", "fetched"},
		{fresh, "Cookie: a=b", "", "fetched"},
		{fresh, "X-My-Token: a", "", "fetched"},
		{fresh, "", "Authorization: a", "fetched"},
		{fresh, "", "Range: bytes=0-", "fetched"},
	} {
		r := newRig(t, 1<<20, func(w http.ResponseWriter, req *http.Request) {
			for name, values := range fields(c.answer) {
				w.Header()[name] = values
			}
			if req.Header.Get("If-None-Match") == `"1"` {
				w.WriteHeader(http.StatusNotModified)
			}
			fmt.Fprint(w, "body")
		})
		first, _ := r.begin(t.Context(), "a", "/", c.first)
		r.finish(first)
		resp, hit := r.begin(t.Context(), "a", "/", c.second)
		body := r.finish(resp)
		got := map[string]string{"true 1": "hit", "true 2": "validated", "false 2": "fetched", "false 1": "none"}[fmt.Sprint(hit, r.fetches.Load())]
		if resp.StatusCode != http.StatusOK || string(body) != "body" {
			got += fmt.Sprint(" ", resp.StatusCode, string(body))
		}
		if got != c.want || hit && (resp.Header.Get("Set-Cookie") != "" || resp.Header.Get("Age") == "") {
			t.Errorf("%+v: got %s, with %v", c, got, resp.Header)
		}
	}
}

func TestWhatEndsReuse(t *testing.T) {
	var version atomic.Int32
	r := newRig(t, 1<<20, func(w http.ResponseWriter, req *http.Request) {
		w.Header().Set("Cache-Control", "max-age=100")
		w.Header().Set("Etag", fmt.Sprintf(`"%d"`, version.Load()))
		http.ServeContent(w, req, "a.txt", time.Time{}, strings.NewReader(fmt.Sprint(version.Load())))
	})
	want := func(what, tenant, path, want string) {
		t.Helper()
		if body, hit := r.get(tenant, path); fmt.Sprint(string(body), " ", hit) != want {
			t.Errorf("%s: got %s %t, want %s", what, body, hit, want)
		}
	}
	want("first", "a", "/", "0 false")
	version.Add(1)
	want("again", "a", "/", "0 true")
	want("another tenant", "b", "/", "1 false")
	want("a query", "a", "/?signature=x", "1 false")
	want("the query again", "a", "/?signature=x", "1 false")

	resp, _ := r.begin(t.Context(), "a", "/", "Cache-Control: no-cache")
	r.finish(resp)
	want("after a reload", "a", "/", "1 true")

	version.Add(1)
	put := httptest.NewRequestWithContext(t.Context(), http.MethodPut, "/", nil)
	r.Invalidate("a", "http", r.server.Listener.Addr().String(), put, http.StatusForbidden)
	want("after a refused PUT", "a", "/", "1 true")
	r.Invalidate("a", "http", r.server.Listener.Addr().String(), put, http.StatusNoContent)
	want("after a PUT", "a", "/", "2 false")

	if err := Clear(r.dir); err != nil {
		t.Fatal(err)
	}
	want("with its file gone", "a", "/", "2 false")
}

func serving(data []byte, stateLength bool) http.HandlerFunc {
	return func(w http.ResponseWriter, _ *http.Request) {
		w.Header().Set("Cache-Control", "max-age=100")
		if stateLength {
			w.Header().Set("Content-Length", fmt.Sprint(len(data)))
		}
		_, _ = w.Write(data)
	}
}

func TestManyReadersShareOneDownload(t *testing.T) {
	data := noise(3 * aheadBytes)
	for _, stateLength := range []bool{true, false} {
		r := newRig(t, 1<<30, serving(data, stateLength))
		// The first never reads, and then leaves.
		ctx, leave := context.WithCancel(t.Context())
		first, _ := r.begin(ctx, "a", "/", "")
		var readers, begun sync.WaitGroup
		for range 20 {
			begun.Add(1)
			readers.Go(func() {
				resp, hit := r.begin(t.Context(), "a", "/", "")
				begun.Done()
				if !bytes.Equal(r.finish(resp), data) || !hit {
					t.Error("a reader got other bytes, or fetched its own")
				}
			})
		}
		begun.Wait()
		leave()
		first.Body.Close()
		readers.Wait()
		if n := r.fetches.Load(); n != 1 {
			t.Errorf("it was fetched %d times", n)
		}
	}
}

func TestRequestsThatStartTogetherFetchOnce(t *testing.T) {
	r := newRig(t, 1<<30, serving(noise(1000), true))
	var requests sync.WaitGroup
	for i := range 200 {
		requests.Go(func() { r.get("a", fmt.Sprint("/", i%10)) })
	}
	requests.Wait()
	if n := r.fetches.Load(); n != 10 {
		t.Errorf("10 files were fetched %d times", n)
	}
}

func TestABrokenDownloadIsNeverTakenForWhole(t *testing.T) {
	data := noise(1 << 20)
	for _, changes := range []bool{false, true} {
		var r *rig
		cut := make(chan struct{})
		r = newRig(t, 1<<30, func(w http.ResponseWriter, req *http.Request) {
			if r.fetches.Load() > 1 {
				serving(append([]byte(fmt.Sprint(changes)[:1]), data...), false)(w, req)
				return
			}
			serving(append([]byte("f"), data[:len(data)/2]...), false)(w, req)
			<-cut
			panic(http.ErrAbortHandler)
		})
		first, _ := r.begin(t.Context(), "a", "/", "")
		second, _ := r.begin(t.Context(), "a", "/", "")
		first.Body.Close()
		close(cut)
		body, err := io.ReadAll(second.Body)
		second.Body.Close()
		if changes != (err != nil) || err == nil && !bytes.Equal(body[1:], data) {
			t.Errorf("where the file changes: %t; got %d bytes, %v", changes, len(body), err)
		}
		if _, hit := r.get("a", "/"); hit {
			t.Error("the broken download was kept")
		}
	}
}

func (r *rig) bytesOnDisk() (total int64) {
	files, _ := os.ReadDir(r.dir)
	for _, f := range files {
		if info, err := f.Info(); err == nil {
			total += inBlocks(info.Size())
		}
	}
	return total
}

func TestATenantPushesOutOnlyThoseThatHoldMore(t *testing.T) {
	const limit = 1 << 20
	r := newRig(t, limit, serving(noise(100_000), true))
	r.get("small", "/kept")
	for i := range 100 {
		r.get("large", "/often")
		r.get("large", fmt.Sprint("/", i))
	}
	for request, want := range map[string]bool{"small /kept": true, "large /often": true, "large /99": true, "large /0": false} {
		tenant, path, _ := strings.Cut(request, " ")
		if _, hit := r.get(tenant, path); hit != want || r.bytesOnDisk() > limit {
			t.Errorf("%s: hit %t, with %d bytes on disk", request, hit, r.bytesOnDisk())
		}
	}
}

func TestStalledReadersHoldOnlyHalf(t *testing.T) {
	r := newRig(t, 1<<20, serving(noise(100_000), true))
	for i := range 20 {
		resp, _ := r.begin(t.Context(), "stalling", fmt.Sprint("/", i), "")
		defer resp.Body.Close()
		_, _ = io.Copy(io.Discard, resp.Body)
	}
	r.get("other", "/")
	if _, hit := r.get("other", "/"); !hit {
		t.Error("another tenant found no room")
	}
}

func TestAStalledDownloadIsNotJoined(t *testing.T) {
	var r *rig
	r = newRig(t, 1<<20, func(w http.ResponseWriter, req *http.Request) {
		serving([]byte("body"), false)(w, req)
		if r.fetches.Load() == 1 {
			_ = http.NewResponseController(w).Flush()
			<-req.Context().Done()
		}
	})
	r.stallAfter = time.Millisecond
	stalled, _ := r.begin(t.Context(), "a", "/", "")
	defer stalled.Body.Close()
	go func() { _, _ = io.Copy(io.Discard, stalled.Body) }()
	for joined := true; joined; {
		var retry *http.Response
		if retry, joined = r.begin(t.Context(), "a", "/", ""); !joined && string(r.finish(retry)) != "body" {
			t.Error("the retry got another body")
		}
		retry.Body.Close()
	}
}

// Files of all sizes, stated or not, are read whole or in part, from a cache too small for them.
func TestRandomReadersGetTheirBytes(t *testing.T) {
	const limit = 1 << 20
	data := noise(limit)
	sizeOf := func(file int) int { return file * file * 1500 }
	r := newRig(t, limit, func(w http.ResponseWriter, req *http.Request) {
		var file int
		_, _ = fmt.Sscanf(req.URL.Path, "/%d", &file)
		serving(data[file:file+sizeOf(file)], file%2 == 0)(w, req)
	})
	var readers sync.WaitGroup
	for seed := range uint64(8) {
		readers.Go(func() {
			random := rand.New(rand.NewPCG(seed, 0))
			for range 100 {
				file := random.IntN(20)
				want := data[file : file+min(sizeOf(file), random.IntN(limit/2))]
				ctx, leave := context.WithCancel(t.Context())
				resp, _ := r.begin(ctx, fmt.Sprint(random.IntN(2)), fmt.Sprint("/", file), "")
				got, err := io.ReadAll(io.LimitReader(resp.Body, int64(len(want))))
				resp.Body.Close()
				leave()
				if err != nil || !bytes.Equal(got, want) {
					t.Errorf("seed %d, file %d: got %d of %d bytes, %v", seed, file, len(got), len(want), err)
				}
			}
		})
	}
	readers.Wait()
	if held := r.bytesOnDisk(); held > r.used.disk || r.used.disk > limit {
		t.Errorf("the files take %d bytes, and %d are counted", held, r.used.disk)
	}
	r.mu.Lock()
	var keys []key
	for k := range r.entries {
		keys = append(keys, k)
	}
	r.mu.Unlock()
	for _, k := range keys {
		r.removeAll(k)
	}
	if r.used != (size{}) || len(r.tenants)+len(r.flights) > 0 || r.bytesOnDisk() > 0 {
		t.Errorf("once it is empty, it counts %+v, and has %d bytes", r.used, r.bytesOnDisk())
	}
}

func FuzzHead(f *testing.F) {
	f.Add(`Cache-Control: max-age=99999999999, no-cache="a, b"|Age: 1, 2|Vary: a,,b|Date: x`)
	f.Add("Expires: Fri, 31 Dec 9999 23:59:59 GMT|Date: Mon, 01 Jan 0001 00:00:00 GMT|Etag: W/")
	f.Fuzz(func(t *testing.T, text string) {
		header, now := fields(text), time.Now()
		wants, err := requestDirectives(&http.Request{Header: header})
		h, storable := newHead(header, now, now)
		if !storable || err != nil {
			return
		}
		if h.age(now) < 0 || h.serves(wants, now) && h.age(now) >= h.lifetime || h.header.Get("Set-Cookie") != "" {
			t.Fatalf("%q is served at %s of %s", text, h.age(now), h.lifetime)
		}
		if h.header.Get("Etag") != "" && !h.isValidatedBy(header) {
			t.Fatalf("%q does not validate itself", text)
		}
	})
}
