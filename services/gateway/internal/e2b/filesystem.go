package e2b

import (
	"cmp"
	"context"
	"io/fs"
	"net/url"
	"path"
	"strconv"
	"strings"

	"google.golang.org/protobuf/proto"

	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/api/e2bv1"
	"github.com/airlock/airlock/pkg/apierr"
	"github.com/airlock/airlock/services/gateway/internal/body"
)

const (
	// metadataAttribute starts the extended attributes that hold a file's metadata.
	metadataAttribute = "e2b."
	maxListingBytes   = 32 << 20
	// itemBytes is about what an entry or an event takes in memory, beside its text.
	itemBytes = 256
	// maxInfoBytes is above all that an honest guest says of a file.
	maxInfoBytes = 64 << 10
)

func (e *Edge) entryAt(ctx context.Context, v visit, name string) (*e2bv1.Entry, error) {
	info, err := e.api.StatFile(ctx, &airlockv1.StatFileRequest{SandboxId: v.sandbox, User: v.user, Path: cmp.Or(name, "."), Detailed: true})
	if err != nil {
		return nil, err
	}
	return e.entryOf(ctx, v, info), nil
}

// entryOf gives a link the type and mode of what it leads to.
func (e *Edge) entryOf(ctx context.Context, v visit, info *airlockv1.FileInfo) *e2bv1.Entry {
	if proto.Size(info) > maxInfoBytes {
		info = &airlockv1.FileInfo{Path: "?"}
	}
	clean := strings.Clone(path.Clean(info.Path))
	entry := &e2bv1.Entry{
		Name: path.Base(clean), Path: clean, Size: info.SizeBytes, Owner: info.Owner, Group: info.Group, ModifiedTime: info.ModifyTime,
		Type: e2bv1.FileType_FILE_TYPE_FILE, IsSymlink: info.Type == airlockv1.FileInfo_LINK, Metadata: map[string]string{},
	}
	attributes, _ := url.ParseQuery(info.Attributes) // A guest wrote them.
	for name := range attributes {
		if key, ok := strings.CutPrefix(name, metadataAttribute); ok {
			entry.Metadata[strings.Clone(strings.ToValidUTF8(key, "?"))] = strings.Clone(strings.ToValidUTF8(attributes.Get(name), "?"))
		}
	}
	if entry.IsSymlink {
		if entry.SymlinkTarget = &info.LinkTarget; !path.IsAbs(info.LinkTarget) {
			entry.SymlinkTarget = new(path.Join(path.Dir(entry.Path), info.LinkTarget))
		}
		if target, err := e.api.StatFile(ctx, &airlockv1.StatFileRequest{SandboxId: v.sandbox, Path: info.Path, FollowLink: true}); err == nil {
			info = target
		} else {
			entry.Type = e2bv1.FileType_FILE_TYPE_SYMLINK
		}
	}
	bits, _ := strconv.ParseUint(info.Mode, 8, 32)
	mode := fs.FileMode(bits).Perm()
	if info.Type == airlockv1.FileInfo_FOLDER {
		entry.Type, mode = e2bv1.FileType_FILE_TYPE_DIRECTORY, mode|fs.ModeDir
	}
	entry.Mode, entry.Permissions = uint32(mode.Perm()), mode.String()
	return entry
}

func (e *Edge) stat(ctx context.Context, v visit, in *e2bv1.PathRequest) (*e2bv1.EntryResponse, error) {
	entry, err := e.entryAt(ctx, v, in.Path)
	return &e2bv1.EntryResponse{Entry: entry}, err
}

func (e *Edge) makeFolder(ctx context.Context, v visit, in *e2bv1.PathRequest) (*e2bv1.EntryResponse, error) {
	switch there, err := e.entryAt(ctx, v, in.Path); {
	case there.GetType() == e2bv1.FileType_FILE_TYPE_DIRECTORY:
		return nil, apierr.FileExists.New("%q exists already", there.Path)
	case err == nil:
		return nil, apierr.Invalid.New("%q exists, and is not a folder", there.Path)
	}
	if _, err := e.api.MakeFolder(ctx, &airlockv1.MakeFolderRequest{SandboxId: v.sandbox, User: v.user, Path: in.Path}); err != nil {
		return nil, err
	}
	return e.stat(ctx, v, in)
}

func (e *Edge) move(ctx context.Context, v visit, in *e2bv1.MoveRequest) (*e2bv1.EntryResponse, error) {
	if _, err := e.api.MoveFile(ctx, &airlockv1.MoveFileRequest{SandboxId: v.sandbox, User: v.user, Path: in.Source, Destination: in.Destination, Overwrite: true}); err != nil {
		return nil, err
	}
	return e.stat(ctx, v, &e2bv1.PathRequest{Path: in.Destination})
}

func (e *Edge) remove(ctx context.Context, v visit, in *e2bv1.PathRequest) (*e2bv1.Empty, error) {
	_, err := e.api.RemoveFile(ctx, &airlockv1.RemoveFileRequest{SandboxId: v.sandbox, User: v.user, Path: in.Path, Recursive: true, AllowMissing: true})
	return &e2bv1.Empty{}, err
}

func (e *Edge) listFolder(ctx context.Context, v visit, in *e2bv1.PathRequest) (*e2bv1.EntryList, error) {
	list, size := new(e2bv1.EntryList), 0
	var add func(folder string, depth uint32) error
	add = func(folder string, depth uint32) error {
		for info, err := range e.api.Files(ctx, &airlockv1.ListFilesRequest{SandboxId: v.sandbox, User: v.user, Path: folder, Detailed: true}) {
			if err != nil {
				return err
			}
			entry := e.entryOf(ctx, v, info)
			cost := proto.Size(info) + itemBytes*(1+len(entry.Metadata))
			if err := body.Hold(ctx, cost); err != nil {
				return err
			}
			list.Entries = append(list.Entries, entry)
			size += cost
			if size > maxListingBytes {
				return apierr.TooLarge.New("the listing takes over %d MiB; ask for less depth, or use a command", maxListingBytes>>20)
			}
			if info.Type == airlockv1.FileInfo_FOLDER && depth > 1 {
				if err := add(info.Path, depth-1); err != nil && !apierr.NoFile.Has(err) {
					return err
				}
			}
		}
		return nil
	}
	// A guest decides how deep its folders go, and each level holds a page.
	const maxDepth = 64
	return list, add(cmp.Or(in.Path, "."), min(in.Depth, maxDepth))
}
