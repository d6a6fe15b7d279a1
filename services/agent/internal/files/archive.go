package files

import (
	"cmp"
	"errors"
	"io/fs"
	"strings"

	"google.golang.org/grpc"

	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/apierr"
	"github.com/airlock/airlock/pkg/chunks"
	"github.com/airlock/airlock/pkg/filetree"
	"github.com/airlock/airlock/pkg/rawtext"
)

// ReadArchive implements airlockv1.FileServiceServer.
func (s *Service) ReadArchive(req *airlockv1.ReadArchiveRequest, stream grpc.ServerStreamingServer[airlockv1.ReadArchiveResponse]) error {
	t, err := resolve(req)
	if err != nil {
		return err
	}
	name, err := rawtext.Decode(req.Name)
	if err != nil || name == ".." || strings.Contains(name, "/") {
		return apierr.Invalid.New("name: %q is not a file's name", req.Name)
	}
	out := chunks.NewWriter(func(data []byte) error { return stream.Send(&airlockv1.ReadArchiveResponse{Data: data}) })
	skipped, err := filetree.Pack(out, filetree.Source{Path: t.path, Name: cmp.Or(name, filetree.NameOf(t.path)), FollowLink: req.FollowLink})
	if err == nil {
		err = out.Flush()
	}
	if err != nil {
		return explain(failedPath(t.path, err), err)
	}
	return stream.Send(&airlockv1.ReadArchiveResponse{Skipped: rawtext.EncodeAll(skipped)})
}

// WriteArchive implements airlockv1.FileServiceServer.
func (s *Service) WriteArchive(stream grpc.ClientStreamingServer[airlockv1.WriteArchiveRequest, airlockv1.WriteArchiveResponse]) error {
	req, err := stream.Recv()
	if err != nil {
		return err
	}
	t, err := resolve(req)
	if err != nil {
		return err
	}
	if err := makeFolders(t.path, t.owner()); err != nil {
		return explain(t.path, err)
	}
	skipped, err := filetree.Unpack(chunks.NewReader(req, stream.Recv), filetree.Target{Dir: t.path, Owner: t.owner(), Trusted: true})
	if err != nil {
		return apierr.Partly(explain(t.path, err))
	}
	return stream.SendAndClose(&airlockv1.WriteArchiveResponse{Skipped: rawtext.EncodeAll(skipped)})
}

// failedPath names the very file of a tree that an error is about.
func failedPath(top string, err error) string {
	if failure, ok := errors.AsType[*fs.PathError](err); ok {
		return failure.Path
	}
	return top
}
