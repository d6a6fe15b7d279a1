package e2b

import (
	"cmp"
	"compress/gzip"
	"context"
	"errors"
	"io"
	"mime"
	"net/http"
	"net/url"
	"path"
	"strconv"
	"strings"

	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/apierr"
	"github.com/airlock/airlock/pkg/chunks"
	"github.com/airlock/airlock/pkg/rawtext"
	"github.com/airlock/airlock/services/gateway/internal/body"
)

const maxFilesAtOnce = 10_000

func (e *Edge) download(w http.ResponseWriter, r *http.Request) (int, any, error) {
	v := visitOf(r.Context())
	req := &airlockv1.ReadFileRequest{SandboxId: v.sandbox, User: v.user, Path: rawtext.Encode(r.URL.Query().Get("path"))}
	return 0, nil, e.sendFile(r.Context(), w, req)
}

// sendFile fails only before it has begun its answer.
func (e *Edge) sendFile(ctx context.Context, w http.ResponseWriter, req *airlockv1.ReadFileRequest) error {
	stream, err := e.api.ReadFile(ctx, req)
	if err != nil {
		return err
	}
	first, err := stream.Recv()
	if err != nil {
		return err
	}
	w.Header().Set("Content-Type", "application/octet-stream")
	w.Header().Set("Content-Disposition", mime.FormatMediaType("attachment", map[string]string{"filename": first.Info.GetName()}))
	if first.Length != nil {
		w.Header().Set("Content-Length", strconv.FormatInt(*first.Length, 10))
	}
	if _, err := chunks.NewReader(first, stream.Recv).WriteTo(w); err != nil {
		panic(http.ErrAbortHandler) // A cut must not look like the file's end.
	}
	return nil
}

func (e *Edge) writeFiles(_ http.ResponseWriter, r *http.Request) (int, any, error) {
	if err := body.CheckLength(r, "a write", body.MaxFileBytes); err != nil {
		return 0, nil, err
	}
	name := r.URL.Query().Get("path")
	if r.Header.Get("Content-Encoding") == "gzip" {
		plain, err := gzip.NewReader(r.Body)
		if err != nil {
			return 0, nil, apierr.Invalid.New("the body is not gzip: %v", err)
		}
		r.Body = plain
	}
	parts, err := r.MultipartReader()
	if errors.Is(err, http.ErrNotMultipart) {
		written, err := e.writeFile(r, name, r.Body)
		return http.StatusOK, []object{written}, err
	}
	all := []object{}
	for err == nil && len(all) < maxFilesAtOnce {
		part, unread := parts.NextPart()
		if errors.Is(unread, io.EOF) {
			return http.StatusOK, all, nil
		}
		if err = unread; err == nil && part.FormName() == "file" {
			// FileName would drop the folders.
			_, given, _ := mime.ParseMediaType(part.Header.Get("Content-Disposition"))
			written, err := e.writeFile(r, cmp.Or(name, given["filename"]), part)
			if all = append(all, written); err != nil {
				return 0, nil, err
			}
		}
	}
	return 0, nil, apierr.Invalid.New("the form cannot be read, or has over %d files: %v", maxFilesAtOnce, err)
}

func (e *Edge) writeFile(r *http.Request, name string, content io.Reader) (object, error) {
	v, attributes := visitOf(r.Context()), url.Values{}
	for header := range r.Header {
		if key, ok := strings.CutPrefix(strings.ToLower(header), "x-metadata-"); ok {
			attributes.Set(metadataAttribute+key, r.Header.Get(header))
		}
	}
	info, err := e.api.Upload(r.Context(), &airlockv1.WriteFileRequest{SandboxId: v.sandbox, User: v.user, Path: rawtext.Encode(name), Attributes: attributes.Encode()}, content)
	written := object{"name": info.GetName(), "path": path.Clean(info.GetPath()), "type": "file"}
	if err != nil || len(attributes) == 0 {
		return written, err
	}
	entry, err := e.entryAt(r.Context(), v, info.Path)
	if written["metadata"] = entry.GetMetadata(); err == nil && len(entry.Metadata) == 0 {
		err = unsupported("metadata in a sandbox that carries on from an older release")
	}
	return written, err
}
