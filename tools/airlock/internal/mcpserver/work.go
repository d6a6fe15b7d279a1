package mcpserver

import (
	"bytes"
	"cmp"
	"context"
	"fmt"
	"strconv"
	"strings"
	"unicode"
	"unicode/utf8"

	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/client"
)

const (
	// maxOutputBytes is about four thousand tokens.
	maxOutputBytes = 16 << 10
	defaultSeconds = 120
	maxSeconds     = 3600
)

// ends keeps the start and the end of what is written, where the command and its errors are.
type ends struct {
	head, tail []byte
	total      int
}

func (e *ends) Write(p []byte) (int, error) {
	const headBytes, tailBytes = maxOutputBytes / 4, maxOutputBytes * 3 / 4
	n := min(len(p), headBytes-len(e.head))
	e.head, e.tail, e.total = append(e.head, p[:n]...), append(e.tail, p[n:]...), e.total+len(p)
	e.tail = e.tail[max(0, len(e.tail)-tailBytes):]
	return len(p), nil
}

func (e *ends) String() string {
	if cut := e.total - len(e.head) - len(e.tail); cut > 0 {
		return fmt.Sprintf("%s\n[%d bytes left out]\n%s", e.head, cut, e.tail)
	}
	return string(e.head) + string(e.tail)
}

func (s *server) exec(ctx context.Context, in struct {
	inSandbox
	Command string `json:"command" jsonschema:"Shell text"`
	Cwd     string `json:"cwd,omitempty" jsonschema:"The folder to run in; default the home"`
	Seconds int64  `json:"timeout_seconds,omitempty" jsonschema:"When to kill it; default 120, at most 3600"`
},
) (string, error) {
	if in.Seconds = cmp.Or(in.Seconds, defaultSeconds); in.Seconds < 0 || in.Seconds > maxSeconds {
		return "", fmt.Errorf("timeout_seconds must be from 1 to %d; run anything longer in the background", maxSeconds)
	}
	if err := s.own(ctx, &in.Sandbox); err != nil {
		return "", err
	}
	var output ends
	var notes string
	exit, err := s.api.Run(ctx, &airlockv1.StreamExecRequest{SandboxId: in.Sandbox, Command: in.Command, Cwd: in.Cwd, Timeout: &durationpb.Duration{Seconds: in.Seconds}},
		client.Streams{Stdout: &output, Stderr: &output, Refused: func(refusals []*airlockv1.Refusal) {
			for _, r := range refusals[:min(len(refusals), 5)] {
				notes += fmt.Sprintf("\nThe network refused %.260q. Do not retry; only the user can allow it.", r.Host)
			}
		}})
	if exit.GetTimedOut() {
		notes += fmt.Sprintf("\nIt was killed after %d seconds.", in.Seconds)
	}
	if exit.GetOomKilled() {
		notes += "\nIt ran out of memory."
	}
	return fmt.Sprintf("Exit code %d.%s\n%s", exit.GetExitCode(), notes, &output), err
}

func (s *server) read(ctx context.Context, in struct {
	inSandbox
	Path   string `json:"path" jsonschema:"A file or a folder"`
	Offset int64  `json:"offset,omitempty" jsonschema:"The byte to start at; a negative one counts from the end"`
},
) (string, error) {
	if err := s.own(ctx, &in.Sandbox); err != nil {
		return "", err
	}
	info, err := s.api.StatFile(ctx, &airlockv1.StatFileRequest{SandboxId: in.Sandbox, Path: in.Path, FollowLink: true})
	if err != nil || info.Type == airlockv1.FileInfo_FOLDER {
		return s.listFolder(ctx, in.Sandbox, in.Path)
	}
	var content ends
	if _, err = s.api.Download(ctx, &airlockv1.ReadFileRequest{SandboxId: in.Sandbox, Path: in.Path, Offset: in.Offset, Length: new(int64(maxOutputBytes))}, &content); err != nil {
		return "", err
	}
	text := []byte(content.String())
	if bytes.Contains(text, []byte{0}) {
		return "", fmt.Errorf("that is a binary file of %d bytes; inspect it with exec", info.SizeBytes)
	}
	if in.Offset < 0 {
		in.Offset = max(0, info.SizeBytes+in.Offset)
	}
	if in.Offset+int64(len(text)) >= info.SizeBytes {
		return cmp.Or(string(text), "[empty]"), nil
	}
	// The next piece starts with a whole character.
	for n := 0; n < utf8.UTFMax-1 && !utf8.Valid(text[max(0, bytes.LastIndexFunc(text, func(r rune) bool { return r != utf8.RuneError })):]); n++ {
		text = text[:len(text)-1]
	}
	return fmt.Sprintf("%s\n[The file has %d bytes; read on with offset %d.]", text, info.SizeBytes, in.Offset+int64(len(text))), nil
}

func (s *server) listFolder(ctx context.Context, sandbox, path string) (string, error) {
	page, err := s.api.ListFiles(ctx, &airlockv1.ListFilesRequest{SandboxId: sandbox, Path: path})
	var names ends
	for _, f := range page.GetFiles() {
		fmt.Fprintln(&names, f.Name+map[bool]string{true: "/"}[f.Type == airlockv1.FileInfo_FOLDER])
	}
	if page.GetNextPageToken() != "" {
		fmt.Fprint(&names, "[There are more; use exec.]")
	}
	return cmp.Or(names.String(), "[empty folder]"), err
}

func (s *server) write(ctx context.Context, in struct {
	inSandbox
	Path    string `json:"path" jsonschema:"Where to write"`
	Content string `json:"content" jsonschema:"All of the file"`
},
) (string, error) {
	if err := s.own(ctx, &in.Sandbox); err != nil {
		return "", err
	}
	info, err := s.api.Upload(ctx, &airlockv1.WriteFileRequest{SandboxId: in.Sandbox, Path: in.Path}, strings.NewReader(in.Content))
	return fmt.Sprintf("Wrote %d bytes to %.4096s.", len(in.Content), info.GetPath()), err
}

// changesPerPage of usual paths are about maxOutputBytes.
const changesPerPage = 200

func (s *server) diff(ctx context.Context, in struct {
	inSandbox
	Page string `json:"page,omitempty" jsonschema:"Where to go on, as the last answer said"`
},
) (string, error) {
	if err := s.own(ctx, &in.Sandbox); err != nil {
		return "", err
	}
	req := &airlockv1.ListChangesRequest{SandboxId: in.Sandbox, PageSize: changesPerPage, PageToken: in.Page}
	page, err := s.api.ListChanges(ctx, req)
	if err != nil {
		return "", err
	}
	var lines strings.Builder
	for _, change := range page.Changes {
		path := fmt.Sprintf("%.512s", change.Path)
		if strings.ContainsFunc(path, unicode.IsControl) {
			path = strconv.Quote(path)
		}
		fmt.Fprintf(&lines, "%.1s %s\n", change.Kind, path)
	}
	if page.NextPageToken != "" {
		fmt.Fprintf(&lines, "[There are more; go on with the page %q.]", page.NextPageToken)
	}
	return cmp.Or(lines.String(), "Nothing has changed."), nil
}
