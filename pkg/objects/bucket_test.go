package objects

import (
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/aws/aws-sdk-go-v2/service/s3"
	"github.com/johannesboyne/gofakes3"
	"github.com/johannesboyne/gofakes3/backend/s3mem"
)

// serveBucket serves the bucket "sandboxes", and returns the query that leads to it.
// It answers with the status that refuse gives, unless that is 0.
func serveBucket(t *testing.T, refuse func(*http.Request) int) (*s3mem.Backend, string) {
	t.Setenv("AWS_ACCESS_KEY_ID", "test")
	t.Setenv("AWS_SECRET_ACCESS_KEY", "test")
	t.Setenv("AWS_EC2_METADATA_DISABLED", "true")
	backend := s3mem.New()
	check(t, backend.CreateBucket("sandboxes"))
	api := gofakes3.New(backend).Server()
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if status := refuse(r); status != 0 {
			w.WriteHeader(status)
			return
		}
		api.ServeHTTP(w, r)
	}))
	t.Cleanup(server.Close)
	return backend, "?endpoint=" + server.URL
}

func openServed(t *testing.T, refuse func(*http.Request) int) bucket {
	_, query := serveBucket(t, refuse)
	s, err := Open(t.Context(), "s3://sandboxes/ours"+query)
	check(t, err)
	return s.(bucket)
}

func never(*http.Request) int { return 0 }

func TestBucket(t *testing.T) {
	backend, query := serveBucket(t, never)
	suite(t, "s3://sandboxes/under/here"+query, "s3://other"+query)
	suite(t, "s3://sandboxes"+query+"&prefix=named-", "s3://other"+query)
	suite(t, "s3://sandboxes"+query, "s3://other"+query)
	for _, key := range []string{"under/here/a/d/1", "named-a/d/1", "a/d/1"} {
		if _, err := backend.HeadObject("sandboxes", key); err != nil {
			t.Error(err)
		}
	}
}

func TestAcceptEncodingIsSentButNotSigned(t *testing.T) {
	_, query := serveBucket(t, func(r *http.Request) int {
		signature := r.Header.Get("Authorization")
		if !strings.Contains(signature, "SignedHeaders=") || strings.Contains(signature, "accept-encoding") {
			t.Errorf("%s %s is signed as %q", r.Method, r.URL, signature)
		}
		if got := r.Header.Get("Accept-Encoding"); got != "identity" {
			t.Errorf("%s %s accepts %q", r.Method, r.URL, got)
		}
		return 0
	})
	suite(t, "s3://sandboxes"+query, "s3://other"+query)
}

func TestAThrottledCallIsRepeated(t *testing.T) {
	var calls atomic.Int32
	b := openServed(t, func(*http.Request) int {
		if calls.Add(1) == 1 {
			return http.StatusTooManyRequests
		}
		return 0
	})
	check(t, b.Put(t.Context(), "a", []byte("whole")))
	if got := read(t, b, "a"); got != "whole" {
		t.Errorf("it holds %q", got)
	}
}

func TestAnObjectThatIsTooLargeToCopyIsMoved(t *testing.T) {
	b := openServed(t, func(r *http.Request) int {
		if r.Header.Get("X-Amz-Copy-Source") != "" {
			return http.StatusBadRequest
		}
		return 0
	})
	b.maxCopyBytes = 1 << 20
	// It takes several parts.
	large := strings.Repeat("0123456789", 2<<20)
	ctx := t.Context()
	check(t, errors.Join(b.Put(ctx, "large", []byte(large)), b.Put(ctx, "small", []byte("kept"))))
	check(t, b.Move(ctx, "large", "moved"))
	if read(t, b, "moved") != large || read(t, b, "large") != "missing" {
		t.Error("it has not moved whole")
	}
	if b.Move(ctx, "small", "other") == nil || read(t, b, "small") != "kept" {
		t.Error("a refusal with another cause was passed over")
	}
	if err := b.Move(ctx, "large", "again"); !errors.Is(err, fs.ErrNotExist) {
		t.Errorf("moving nothing: %v", err)
	}
}

func TestOnlyOurOldUploadsAreAborted(t *testing.T) {
	b := openServed(t, never)
	ctx := t.Context()
	check(t, AbortUploads(ctx, b, "store/", time.Now()))
	for _, key := range []string{"ours/store/a", "ours/store/b", "ours/other/c", "theirs/d"} {
		_, err := b.client.CreateMultipartUpload(ctx, &s3.CreateMultipartUploadInput{Bucket: &b.name, Key: &key})
		check(t, err)
	}
	for _, round := range []struct {
		before time.Time
		left   string
	}{
		{time.Now().Add(-time.Hour), "[ours/other/c ours/store/a ours/store/b theirs/d]"},
		{time.Now().Add(time.Hour), "[ours/other/c theirs/d]"},
	} {
		check(t, AbortUploads(ctx, b, "store/", round.before))
		listed, err := b.client.ListMultipartUploads(ctx, &s3.ListMultipartUploadsInput{Bucket: &b.name})
		check(t, err)
		var keys []string
		for _, upload := range listed.Uploads {
			keys = append(keys, *upload.Key)
		}
		if fmt.Sprint(keys) != round.left {
			t.Errorf("left %v, want %s", keys, round.left)
		}
	}
}

func TestSignedWritesAddAndNeverReplace(t *testing.T) {
	var failures atomic.Int32
	writer := openServed(t, func(r *http.Request) int {
		if r.URL.Query().Has("X-Amz-Signature") && failures.Add(-1) >= 0 {
			return http.StatusServiceUnavailable
		}
		return 0
	})
	var last Permit
	worker, err := WithSignedWrites(writer, func(ctx context.Context, key string) (_ Permit, err error) {
		last, err = Sign(ctx, writer, key)
		return last, err
	})
	check(t, err)
	file := filepath.Join(t.TempDir(), "file")
	check(t, os.WriteFile(file, []byte("whole"), 0o444))
	failures.Store(1)
	check(t, errors.Join(worker.Put(t.Context(), "a/empty", nil), worker.PutFile(t.Context(), "a/file", file)))
	if !strings.Contains(last.URL, "if-none-match") {
		t.Errorf("the condition is not signed: %s", last.URL)
	}
	// One that is used again finds the object there.
	check(t, worker.(signedBucket).send(t.Context(), last, io.NewSectionReader(strings.NewReader("other"), 0, 5)))
	check(t, worker.Put(t.Context(), "a/file", []byte("other")))
	if got := read(t, writer, "a/empty") + read(t, writer, "a/file"); got != "whole" || last.URL != "" {
		t.Errorf("the store has %q, and the last permit is %q", got, last.URL)
	}
	failures.Store(writeTries)
	if err := worker.Put(t.Context(), "a/refused", nil); err == nil || strings.Contains(err.Error(), "Signature") {
		t.Errorf("a refusal gave %v", err)
	}
	if _, err := WithSignedWrites(folder(t.TempDir()), nil); !errors.Is(err, ErrNoBucket) {
		t.Errorf("a folder gave %v", err)
	}
}
