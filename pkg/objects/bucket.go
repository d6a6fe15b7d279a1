package objects

import (
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"iter"
	"net/url"
	"os"
	"strings"
	"time"

	"github.com/aws/aws-sdk-go-v2/service/s3"
	"gocloud.dev/blob"
	"gocloud.dev/gcerrors"
)

// callDeadline bounds a call that moves little data.
const callDeadline = time.Minute

// maxCopyBytes is the most that S3 copies in one call.
const maxCopyBytes = 5_000_000_000

type bucket struct {
	*blob.Bucket
	// These are for the calls that Bucket lacks.
	client       *s3.Client
	signer       *s3.PresignClient
	name, prefix string

	maxCopyBytes int64
}

func openBucket(ctx context.Context, location string) (Store, error) {
	u, err := url.Parse(location)
	if err != nil {
		return nil, err
	}
	query := u.Query()
	prefix := query.Get("prefix")
	query.Del("prefix")
	if path := strings.Trim(u.Path, "/"); path != "" {
		prefix = path + "/"
	}
	// What stores other than Amazon's need. Objects carry checksums of their own.
	for name, value := range map[string]string{
		"use_path_style": "true", "region": "us-east-1",
		"request_checksum_calculation": "when_required", "response_checksum_validation": "when_required",
	} {
		if query.Has("endpoint") && !query.Has(name) && (name != "region" || os.Getenv("AWS_REGION") == "") {
			query.Set(name, value)
		}
	}
	u.Path, u.RawQuery = "", query.Encode()
	whole, client, err := openS3(ctx, u)
	if err != nil {
		return nil, fmt.Errorf("AIRLOCK_BLOB_URL: %w", err)
	}
	return bucket{
		Bucket: blob.PrefixedBucket(whole, prefix),
		client: client, signer: newSigner(client), name: u.Host, prefix: prefix,
		maxCopyBytes: maxCopyBytes,
	}, nil
}

func translate(err error) error {
	if gcerrors.Code(err) == gcerrors.NotFound && !strings.Contains(err.Error(), "NoSuchBucket") {
		return fmt.Errorf("%w: %w", fs.ErrNotExist, err)
	}
	return err
}

func writing() *blob.WriterOptions {
	return &blob.WriterOptions{ContentType: "application/octet-stream"}
}

func (b bucket) Put(ctx context.Context, key string, data []byte) error {
	ctx, cancel := context.WithTimeout(ctx, callDeadline)
	defer cancel()
	return b.WriteAll(ctx, key, data, writing())
}

func (b bucket) PutFile(ctx context.Context, key, path string) error {
	f, err := os.Open(path)
	if err != nil {
		return err
	}
	defer f.Close()
	return b.PutStream(ctx, key, f)
}

func (b bucket) PutStream(ctx context.Context, key string, from io.Reader) error {
	ctx, cancel := context.WithCancel(ctx)
	// Several parts go at once, and the next is only read when one is through.
	const patience = 5 * callDeadline
	r := &watched{io.NopCloser(from), patience, time.AfterFunc(patience, cancel), cancel}
	defer r.Close()
	return b.Upload(ctx, key, r, writing())
}

// Open gives up on a store that sends nothing for callDeadline.
func (b bucket) Open(ctx context.Context, key string) (io.ReadCloser, error) {
	ctx, cancel := context.WithCancel(ctx)
	silence := time.AfterFunc(callDeadline, cancel)
	r, err := b.NewReader(ctx, key, nil)
	if err != nil {
		silence.Stop()
		cancel()
		return nil, translate(err)
	}
	return &watched{r, callDeadline, silence, cancel}, nil
}

// watched cancels a transfer that has stalled.
type watched struct {
	body     io.ReadCloser
	patience time.Duration
	silence  *time.Timer
	cancel   func()
}

func (d *watched) Read(p []byte) (int, error) {
	d.silence.Reset(d.patience)
	return d.body.Read(p)
}

func (d *watched) Close() error {
	d.silence.Stop()
	defer d.cancel()
	return d.body.Close()
}

func (b bucket) Has(ctx context.Context, key string) (bool, error) {
	ctx, cancel := context.WithTimeout(ctx, callDeadline)
	defer cancel()
	return b.Exists(ctx, key)
}

func (b bucket) Move(ctx context.Context, from, to string) error {
	err := b.Copy(ctx, to, from, nil)
	if err != nil && gcerrors.Code(err) != gcerrors.NotFound {
		err = b.afterRefusedCopy(ctx, from, to, err)
	}
	if err != nil {
		return translate(err)
	}
	return b.Delete(ctx, from)
}

// afterRefusedCopy looks at the source, since stores call it a bad request if that
// is too large, and SeaweedFS also if it is missing.
func (b bucket) afterRefusedCopy(ctx context.Context, from, to string, refusal error) error {
	asking, cancel := context.WithTimeout(ctx, callDeadline)
	defer cancel()
	source, err := b.Attributes(asking, from)
	switch {
	case gcerrors.Code(err) == gcerrors.NotFound:
		return err
	case err == nil && source.Size > b.maxCopyBytes:
		return b.copyByReading(ctx, from, to)
	default:
		return refusal
	}
}

func (b bucket) copyByReading(ctx context.Context, from, to string) error {
	// Not Open, which would take a slow write for a silent read.
	source, err := b.NewReader(ctx, from, nil)
	if err != nil {
		return err
	}
	defer source.Close()
	return b.PutStream(ctx, to, source)
}

func (b bucket) Delete(ctx context.Context, key string) error {
	ctx, cancel := context.WithTimeout(ctx, callDeadline)
	defer cancel()
	return ignoreMissing(translate(b.Bucket.Delete(ctx, key)))
}

func (b bucket) List(ctx context.Context, prefix string) iter.Seq2[string, error] {
	return func(yield func(string, error) bool) {
		for all := b.Bucket.List(&blob.ListOptions{Prefix: prefix}); ; {
			object, err := all.Next(ctx)
			if errors.Is(err, io.EOF) {
				return
			}
			if err != nil {
				yield("", err)
				return
			}
			if !yield(object.Key, nil) {
				return
			}
		}
	}
}
