package httpapi

import (
	"fmt"
	"io"
	"net/http"
	"regexp"
	"strconv"
	"strings"

	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/apierr"
	"github.com/airlock/airlock/pkg/chunks"
	"github.com/airlock/airlock/services/gateway/internal/body"
)

var rangeForm = regexp.MustCompile(`^bytes=(\d{0,18})-(\d{0,18})$`)

// parseRange reads a Range header with one range. HTTP lets a server ignore any
// other, and send the whole file.
func parseRange(header string) (offset int64, length *int64, ok bool) {
	m := rangeForm.FindStringSubmatch(header)
	if m == nil {
		return 0, nil, false
	}
	first, noFirst := strconv.ParseInt(m[1], 10, 64)
	last, noLast := strconv.ParseInt(m[2], 10, 64)
	switch {
	case noFirst != nil && last > 0:
		return -last, nil, true
	case noFirst == nil && noLast != nil:
		return first, nil, true
	case noFirst == nil && first <= last:
		return first, new(last - first + 1), true
	}
	return 0, nil, false
}

func (a *api) readFile(w http.ResponseWriter, r *http.Request) error {
	req := new(airlockv1.ReadFileRequest)
	if err := parseQuery(r, req); err != nil {
		return err
	}
	req.SandboxId = r.PathValue("sandbox")
	// We give out no validators, so no If-Range can match.
	offset, length, ranged := parseRange(r.Header.Get("Range"))
	if ranged = ranged && r.Header.Get("If-Range") == ""; ranged {
		if req.Offset != 0 || req.Length != nil {
			return apierr.Invalid.New("give a Range header, or offset and length, not both")
		}
		req.Offset, req.Length = offset, length
	}
	stream, err := a.files.ReadFile(outgoing(r), req)
	if err != nil {
		return err
	}
	first, err := stream.Recv()
	if err != nil {
		return err
	}
	if ranged && first.GetLength() <= 0 {
		w.Header().Set("Content-Range", fmt.Sprint("bytes */", first.Info.GetSizeBytes()))
		return apierr.OutOfRange.New("the file has %d bytes, and none of them is in the range", first.Info.GetSizeBytes())
	}
	status := http.StatusOK
	if ranged {
		status = http.StatusPartialContent
		w.Header().Set("Content-Range", fmt.Sprintf("bytes %d-%d/%d", first.Offset, first.Offset+*first.Length-1, first.Info.GetSizeBytes()))
	}
	if first.Length != nil && *first.Length >= 0 {
		w.Header().Set("Content-Length", fmt.Sprint(*first.Length))
	}
	w.Header().Set("Accept-Ranges", "bytes")
	download(w, r, status, "application/octet-stream", chunks.NewReader(first, stream.Recv))
	return nil
}

// download sends a guest's bytes, which no browser may take for a page of ours.
func download(w http.ResponseWriter, r *http.Request, status int, contentType string, body io.Reader) {
	w.Header().Set("Content-Type", contentType)
	w.Header().Set("Content-Disposition", "attachment")
	w.WriteHeader(status)
	if r.Method == http.MethodHead {
		return
	}
	if _, err := io.Copy(w, body); err != nil {
		panic(http.ErrAbortHandler) // A cut must not look like the end.
	}
}

func (a *api) writeFile(w http.ResponseWriter, r *http.Request) error {
	if err := body.CheckLength(r, "a file", body.MaxFileBytes); err != nil {
		return err
	}
	head := new(airlockv1.WriteFileRequest)
	if err := parseQuery(r, head); err != nil {
		return err
	}
	if r.Header.Get("Content-Range") != "" {
		return apierr.Invalid.New("Content-Range is not read; to write part of a file, give offset in the query")
	}
	head.SandboxId = r.PathValue("sandbox")
	stream, err := a.files.WriteFile(outgoing(r))
	if err != nil {
		return err
	}
	return upload(w, r, stream, head, func(data []byte) *airlockv1.WriteFileRequest { return &airlockv1.WriteFileRequest{Data: data} }, nil)
}

func (a *api) readArchive(w http.ResponseWriter, r *http.Request) error {
	req := new(airlockv1.ReadArchiveRequest)
	if err := parseQuery(r, req); err != nil {
		return err
	}
	req.SandboxId = r.PathValue("sandbox")
	stream, err := a.files.ReadArchive(outgoing(r), req)
	if err != nil {
		return err
	}
	first, err := stream.Recv()
	if err != nil {
		return err
	}
	download(w, r, http.StatusOK, "application/x-tar", chunks.NewReader(first, stream.Recv))
	return nil
}

func (a *api) writeArchive(w http.ResponseWriter, r *http.Request) error {
	if err := body.CheckLength(r, "an archive", body.MaxFileBytes); err != nil {
		return err
	}
	head := new(airlockv1.WriteArchiveRequest)
	if err := parseQuery(r, head); err != nil {
		return err
	}
	head.SandboxId = r.PathValue("sandbox")
	stream, err := a.files.WriteArchive(outgoing(r))
	if err != nil {
		return err
	}
	return upload(w, r, stream, head, func(data []byte) *airlockv1.WriteArchiveRequest { return &airlockv1.WriteArchiveRequest{Data: data} }, nil)
}

func (a *api) watchFiles(w http.ResponseWriter, r *http.Request) error {
	req := new(airlockv1.WatchFilesRequest)
	if err := parseQuery(r, req); err != nil {
		return err
	}
	req.SandboxId = r.PathValue("sandbox")
	stream, err := a.files.WatchFiles(outgoing(r), req)
	if err != nil {
		return err
	}
	return sendEvents(w, stream.Recv, func(e *airlockv1.FileEvent) (string, string) { return strings.ToLower(e.Type.String()), "" })
}
