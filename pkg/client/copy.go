package client

import (
	"bufio"
	"cmp"
	"context"
	"fmt"
	"io"
	"os"
	"path"
	"strings"

	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/apierr"
	"github.com/airlock/airlock/pkg/chunks"
	"github.com/airlock/airlock/pkg/filetree"
	"github.com/airlock/airlock/pkg/limits"
	"github.com/airlock/airlock/pkg/rawtext"
)

// Copy describes a copy of a file or tree, by the rules of `cp -a`: into To if
// that is a folder or ends in a slash, and otherwise as To. A From that ends in
// "/." stands for its contents. Both are plain paths, not encoded ones.
type Copy struct {
	// Sandbox may also be "volume:NAME".
	Sandbox  string
	From, To string
	// User owns what is copied in. Relative paths in the sandbox start at its home.
	User string
	// FollowLink copies what From points to. Links below it stay links.
	FollowLink bool
	// Progress, if set, is given all that travels.
	Progress io.Writer
}

// landing is the folder that the copy arrives in, and its name there.
func (c Copy) landing(toIsFolder bool) (dir, name string) {
	if toIsFolder || strings.HasSuffix(c.To, "/") || filetree.NameOf(c.To) == "." {
		return c.To, filetree.NameOf(c.From)
	}
	dir, name = path.Split(c.To)
	return cmp.Or(dir, "."), name
}

func (c Copy) observed(r io.Reader) io.Reader {
	if c.Progress == nil {
		return r
	}
	return io.TeeReader(r, c.Progress)
}

// CopyIn copies from here into a sandbox, and returns the names of the devices,
// sockets and named pipes that it left out.
func (c *Client) CopyIn(ctx context.Context, job Copy) (skipped []string, err error) {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	if _, err := os.Lstat(job.From); err != nil {
		return nil, err
	}
	there, err := c.StatFile(ctx, &airlockv1.StatFileRequest{SandboxId: job.Sandbox, Path: rawtext.Encode(job.To), User: job.User, FollowLink: true})
	if err != nil && !apierr.NoFile.Has(err) {
		return nil, err
	}
	dir, name := job.landing(there.GetType() == airlockv1.FileInfo_FOLDER)
	stream, err := c.WriteArchive(ctx)
	if err != nil {
		return nil, err
	}

	r, w := io.Pipe()
	packed := make(chan []string, 1)
	go func() {
		out := bufio.NewWriterSize(w, limits.ChunkBytes)
		skipped, err := filetree.Pack(out, filetree.Source{Path: job.From, Name: name, FollowLink: job.FollowLink})
		packed <- skipped
		w.CloseWithError(cmp.Or(err, out.Flush()))
	}()
	head := &airlockv1.WriteArchiveRequest{SandboxId: job.Sandbox, Path: rawtext.Encode(dir), User: job.User}
	_, err = chunks.Upload(stream, head, job.observed(r), func(data []byte) *airlockv1.WriteArchiveRequest { return &airlockv1.WriteArchiveRequest{Data: data} }, nil)
	r.Close()
	return <-packed, err
}

// CopyOut is CopyIn the other way. Whatever the sandbox sends, nothing but the
// destination is touched, no link is followed, and setuid and setgid are dropped.
func (c *Client) CopyOut(ctx context.Context, job Copy) (skipped []string, err error) {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	here, err := os.Stat(job.To)
	if err == nil && !here.IsDir() && !here.Mode().IsRegular() {
		return nil, fmt.Errorf("%s is a device or pipe; to print a file, run cat in the sandbox", job.To)
	}
	// An earlier copy to the same place may have put it there.
	if link, _ := os.Readlink(job.To); link != "" && err == nil && here.IsDir() {
		return nil, fmt.Errorf("%s is a link to %q; if that is where to copy, write %[1]s/", job.To, link)
	}
	dir, name := job.landing(err == nil && here.IsDir())
	stream, err := c.ReadArchive(ctx, &airlockv1.ReadArchiveRequest{
		SandboxId: job.Sandbox, Path: rawtext.Encode(job.From), User: job.User, Name: rawtext.Encode(name), FollowLink: job.FollowLink,
	})
	if err != nil {
		return nil, err
	}
	last, err := stream.Recv()
	if err != nil {
		return nil, err
	}
	if err := os.MkdirAll(dir, 0o777); err != nil {
		return nil, err
	}
	target := filetree.Target{Dir: dir}
	if name != "." {
		target.Only = name
	}
	skipped, err = filetree.Unpack(job.observed(chunks.NewReader(last, func() (*airlockv1.ReadArchiveResponse, error) {
		msg, err := stream.Recv()
		last = cmp.Or(msg, last)
		return msg, err
	})), target)
	return append(skipped, last.Skipped...), err
}
