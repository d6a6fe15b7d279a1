package main

import (
	"context"
	"errors"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"sync/atomic"
	"time"

	"github.com/johannesboyne/gofakes3"
	"github.com/johannesboyne/gofakes3/backend/s3mem"

	"github.com/airlock/airlock/pkg/testenv"
)

// storeDelay is added to each request to the object store.
const storeDelay = 20 * time.Millisecond

// distantStore is an S3 server that is some way off.
type distantStore struct {
	api        http.Handler
	chunkBytes atomic.Int64
}

func (s *distantStore) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	time.Sleep(storeDelay)
	s.api.ServeHTTP(w, r)
	if r.Method == http.MethodGet && strings.Contains(r.URL.Path, "/chunks/") {
		size, _ := strconv.ParseInt(w.Header().Get("Content-Length"), 10, 64) // An error's answer has none.
		s.chunkBytes.Add(size)
	}
}

func (s *distantStore) forgetReads()            { s.chunkBytes.Store(0) }
func (s *distantStore) chunkBytesRead() float64 { return float64(s.chunkBytes.Load()) }

// withDistantStore measures on a stack of its own, which has such a store and no pool.
func (b *bench) withDistantStore(
	ctx context.Context, name string, measure func(*testenv.Stack, *distantStore) error,
) (err error) {
	backend := s3mem.New()
	if err := backend.CreateBucket("bench"); err != nil {
		return err
	}
	store := &distantStore{api: gofakes3.New(backend).Server()}
	server := httptest.NewServer(store)
	defer server.Close()
	stack, err := testenv.NewStack(filepath.Join(b.dir, name), "AIRLOCK_BLOB_URL=s3://bench?endpoint="+server.URL,
		"AWS_ACCESS_KEY_ID=test", "AWS_SECRET_ACCESS_KEY=test", "AWS_EC2_METADATA_DISABLED=true",
		"AIRLOCK_WORKER_MEMORY=32G", "AIRLOCK_WORKER_CPUS=32")
	if err != nil {
		return err
	}
	if err := stack.Up(); err != nil {
		return err
	}
	defer func() { err = errors.Join(err, stack.Down(), os.RemoveAll(stack.Home)) }()
	if err := stack.FillPool(ctx, 0); err != nil {
		return err
	}
	return measure(stack, store)
}
