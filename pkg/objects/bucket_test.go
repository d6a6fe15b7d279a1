package objects

import (
	"errors"
	"fmt"
	"io/fs"
	"net/http"
	"net/http/httptest"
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
