// Package objects is the object store: a folder, or an S3-compatible bucket.
package objects

import (
	"context"
	"fmt"
	"io"
	"iter"
	"net/url"
	"path/filepath"
	"strings"
)

// Store holds objects under keys such as "a/b/c". An object appears whole or not
// at all, and is durable once the call that made it has returned. A key is only
// ever given the same content. Reading or moving a missing object gives
// fs.ErrNotExist; a store that is itself missing gives another error.
type Store interface {
	Put(ctx context.Context, key string, data []byte) error
	// PutFile stores a file that is on disk already, and will never change.
	PutFile(ctx context.Context, key, path string) error
	Open(ctx context.Context, key string) (io.ReadCloser, error)
	Has(ctx context.Context, key string) (bool, error)
	// Move need not be atomic, but the object is always under one of the keys.
	Move(ctx context.Context, from, to string) error
	// Delete takes a missing object for deleted.
	Delete(ctx context.Context, key string) error
	// List gives the keys below a prefix, which ends in "/", in no order. An error is the last thing that it gives.
	// It may or may not give those that come or go meanwhile.
	List(ctx context.Context, prefix string) iter.Seq2[string, error]
}

// Streamer is a Store that takes objects too large for memory, as those of Open do.
type Streamer interface {
	// PutStream stores all of r, and nothing if that fails.
	PutStream(ctx context.Context, key string, r io.Reader) error
}

// Open reads a value of AIRLOCK_BLOB_URL. It does not contact the store.
func Open(ctx context.Context, location string) (Store, error) {
	if dir, ok := FolderOf(location); ok {
		return folder(dir), nil
	}
	if u, err := url.Parse(location); err != nil || u.Scheme != "s3" || u.Host == "" || u.User != nil {
		// Not quoted, since it may hold a password.
		return nil, fmt.Errorf("AIRLOCK_BLOB_URL: want an absolute path, file:///PATH, or s3://BUCKET with the key in AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY")
	}
	return openBucket(ctx, location)
}

// FolderOf returns the folder that a location names, if it names one.
func FolderOf(location string) (string, bool) {
	if u, err := url.Parse(location); err == nil && u.Scheme == "file" && u.Host == "" {
		location = u.Path
	}
	return filepath.Clean(location), strings.HasPrefix(location, "/")
}
