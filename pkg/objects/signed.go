package objects

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"os"
	"time"

	"github.com/aws/aws-sdk-go-v2/service/s3"

	"github.com/airlock/airlock/pkg/daemon"
)

const (
	// permitLife is how long a signed write may take to begin.
	permitLife = time.Minute
	// fileDeadline bounds the signed write of a whole disk.
	fileDeadline = 30 * time.Minute
	writeTries   = 4
)

// ErrNoBucket means that the store is a folder, whose rights are the filesystem's to keep.
var ErrNoBucket = errors.New("only a bucket takes signed writes, and AIRLOCK_BLOB_URL names a folder")

// Permit is leave to add one object. It has no URL if the store has that already.
type Permit struct {
	URL     string
	Headers map[string]string
}

// Sign gives a permit that cannot replace an object. The store itself sees to that if it
// knows If-None-Match. With any other, only what is added within permitLife is at risk.
func Sign(ctx context.Context, store Store, key string) (Permit, error) {
	b, ok := store.(bucket)
	if !ok {
		return Permit{}, ErrNoBucket
	}
	if has, err := b.Has(ctx, key); has || err != nil {
		return Permit{}, err
	}
	put := &s3.PutObjectInput{Bucket: &b.name, Key: new(b.prefix + key), IfNoneMatch: new("*")}
	signed, err := b.signer.PresignPutObject(ctx, put, s3.WithPresignExpires(permitLife))
	if err != nil {
		return Permit{}, err
	}
	p := Permit{URL: signed.URL, Headers: map[string]string{}}
	for name := range signed.SignedHeader {
		p.Headers[name] = signed.SignedHeader.Get(name)
	}
	return p, nil
}

// Signer gets a permit from someone who may write.
type Signer func(ctx context.Context, key string) (Permit, error)

// WithSignedWrites is for a bucket whose key can only read.
func WithSignedWrites(store Store, sign Signer) (Store, error) {
	b, ok := store.(bucket)
	if !ok {
		return nil, ErrNoBucket
	}
	return signedBucket{Store: b, client: b.client.Options().HTTPClient, sign: sign}, nil
}

type signedBucket struct {
	Store
	client s3.HTTPClient
	sign   Signer
}

func (b signedBucket) Put(ctx context.Context, key string, data []byte) error {
	ctx, cancel := context.WithTimeout(ctx, callDeadline)
	defer cancel()
	return b.write(ctx, key, bytes.NewReader(data), int64(len(data)))
}

func (b signedBucket) PutFile(ctx context.Context, key, path string) error {
	ctx, cancel := context.WithTimeout(ctx, fileDeadline)
	defer cancel()
	f, err := os.Open(path)
	if err != nil {
		return err
	}
	defer f.Close()
	info, err := f.Stat()
	if err != nil {
		return err
	}
	return b.write(ctx, key, f, info.Size())
}

func (b signedBucket) write(ctx context.Context, key string, data io.ReaderAt, size int64) error {
	for try := 1; ; try++ {
		permit, err := b.sign(ctx, key)
		if err != nil || permit.URL == "" {
			return err
		}
		err = b.send(ctx, permit, io.NewSectionReader(data, 0, size))
		if err == nil || try == writeTries || !daemon.Sleep(ctx, 100*time.Millisecond<<try) {
			return err
		}
	}
}

func (b signedBucket) send(ctx context.Context, permit Permit, data *io.SectionReader) error {
	var body io.Reader = http.NoBody
	if data.Size() > 0 {
		body = data
	}
	req, err := http.NewRequestWithContext(ctx, http.MethodPut, permit.URL, body)
	if err != nil {
		return errors.New("the permit's URL is malformed")
	}
	req.ContentLength = data.Size()
	for name, value := range permit.Headers {
		req.Header.Set(name, value)
	}
	resp, err := b.client.Do(req)
	if failure, ok := errors.AsType[*url.Error](err); ok {
		return failure.Err // Without the URL, which tenants must not see.
	}
	if err != nil {
		return err
	}
	defer resp.Body.Close()
	// A failed condition means that someone else has stored the same content.
	if resp.StatusCode != http.StatusOK && resp.StatusCode != http.StatusPreconditionFailed {
		return fmt.Errorf("a signed write was answered with %s", resp.Status)
	}
	return nil
}
