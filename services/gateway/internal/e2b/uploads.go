package e2b

import (
	"cmp"
	"context"
	"crypto/sha256"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"os"
	"time"

	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/apierr"
	"github.com/airlock/airlock/pkg/budget"
	"github.com/airlock/airlock/pkg/chunks"
)

const (
	maxUploadBytes = 4 << 30
	// spoolBytes is for all uploads in progress. One tenant gets half at most.
	spoolBytes     = 4 * maxUploadBytes
	uploadDeadline = 15 * time.Minute
)

func newSpool() *budget.Budget {
	return budget.New(budget.Limits{Name: "e2b_spool", What: "data in uploads; let some finish", Total: spoolBytes})
}

// aliasOf makes the SDK's hash of some files the name of their archive.
func aliasOf(hash string) string { return fmt.Sprintf("%x", sha256.Sum256([]byte("e2b "+hash))) }

func (e *Edge) findUpload(_ http.ResponseWriter, r *http.Request) (int, any, error) {
	_, err := e.api.GetUpload(r.Context(), &airlockv1.GetUploadRequest{Sha256: aliasOf(r.PathValue("hash"))})
	at := url.URL{Scheme: cmp.Or(r.Header.Get("X-Forwarded-Proto"), "http"), Host: r.Host, Path: r.URL.Path}
	if r.TLS != nil {
		at.Scheme = "https"
	}
	answer := object{"present": err == nil, "url": at.String(), "headers": object{keyHeader: r.Header.Get(keyHeader)}}
	if apierr.NoUpload.Has(err) {
		err = nil
	}
	return http.StatusCreated, answer, err
}

// upload goes through a file, since ours start with their checksum.
func (e *Edge) upload(w http.ResponseWriter, r *http.Request) (int, any, error) {
	if r.ContentLength < 0 || r.ContentLength > maxUploadBytes {
		return 0, nil, apierr.TooLarge.New("the files of one copy() need a Content-Length of up to %d GiB", maxUploadBytes>>30)
	}
	// Before it takes any room: a token may not upload.
	if _, _, err := e.findUpload(w, r); err != nil {
		return 0, nil, err
	}
	share := e.spool.Account(visitOf(r.Context()).tenant, "")
	if err := share.Take(r.ContentLength); err != nil {
		return 0, nil, err
	}
	defer share.Release(r.ContentLength)
	spool, err := os.CreateTemp("", "airlock-upload-")
	if err != nil {
		return 0, nil, err
	}
	defer spool.Close()
	os.Remove(spool.Name())
	_ = http.NewResponseController(w).SetReadDeadline(time.Now().Add(uploadDeadline))
	sum := sha256.New()
	size, err := io.Copy(io.MultiWriter(spool, sum), r.Body)
	if err != nil {
		return 0, nil, apierr.Unavailable.New("the upload did not arrive whole: %v", err)
	}
	ctx, cancel := context.WithCancel(r.Context())
	defer cancel()
	stream, err := e.api.WriteUpload(ctx)
	if err == nil {
		first := &airlockv1.WriteUploadRequest{Sha256: fmt.Sprintf("%x", sum.Sum(nil)), SizeBytes: size, Alias: aliasOf(r.PathValue("hash"))}
		_, err = chunks.Upload(stream, first, io.NewSectionReader(spool, 0, size), func(data []byte) *airlockv1.WriteUploadRequest { return &airlockv1.WriteUploadRequest{Data: data} }, nil)
	}
	return http.StatusOK, nil, err
}
