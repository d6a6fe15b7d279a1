package e2b

import (
	"context"
	"fmt"
	"net/http"
	"path"
	"strconv"

	"google.golang.org/grpc/metadata"

	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/apierr"
	"github.com/airlock/airlock/pkg/names"
	"github.com/airlock/airlock/pkg/rawtext"
	"github.com/airlock/airlock/pkg/rpcmeta"
	"github.com/airlock/airlock/services/gateway/internal/body"
)

// A listing takes a helper for each page of each folder, so both are bounded.
const (
	maxVolumeEntries = 100_000
	maxVolumeFolders = 256
)

// volumeFile is the file that a request names, and what it says of a new one.
type volumeFile struct {
	volume, path string
	user, mode   string
	// keep is set if what is there must not be replaced.
	keep bool
}

// onVolume reads the query that all routes for a volume's files share.
func onVolume(serve func(http.ResponseWriter, *http.Request, volumeFile) (int, any, error)) route {
	return func(w http.ResponseWriter, r *http.Request) (int, any, error) {
		query := r.URL.Query()
		numbers := map[string]uint64{}
		for _, name := range []string{"uid", "gid", "mode"} {
			n, err := strconv.ParseUint(query.Get(name), 10, 32)
			if query.Has(name) && err != nil {
				return 0, nil, apierr.Invalid.New("%s: want a whole number", name)
			}
			numbers[name] = n
		}
		f := volumeFile{
			volume: names.VolumePrefix + volumeID(r),
			path:   rawtext.Encode(path.Join("/", query.Get("path"))),
			keep:   query.Get("force") == "false",
		}
		if query.Has("uid") || query.Has("gid") {
			f.user = fmt.Sprint(numbers["uid"], ":", numbers["gid"])
		}
		if query.Has("mode") {
			f.mode = strconv.FormatUint(numbers["mode"], 8)
		}
		return serve(w, r, f)
	}
}

// freshly has a read see what a sandbox has just written, as E2B's users expect.
func freshly(ctx context.Context) context.Context {
	return metadata.AppendToOutgoingContext(ctx, rpcmeta.CommitFirst, "yes")
}

var volumeEntryTypes = map[airlockv1.FileInfo_Type]string{
	airlockv1.FileInfo_TYPE_UNSPECIFIED: "unknown",
	airlockv1.FileInfo_FILE:             "file",
	airlockv1.FileInfo_FOLDER:           "directory",
	airlockv1.FileInfo_LINK:             "symlink",
	airlockv1.FileInfo_SPECIAL:          "unknown",
}

// volumeEntry gives the time of the last change for all three times.
func volumeEntry(info *airlockv1.FileInfo) object {
	mode, _ := strconv.ParseUint(info.GetMode(), 8, 32) // The agent wrote it so.
	changed := info.GetModifyTime().AsTime()
	entry := object{
		"name":  info.GetName(),
		"type":  volumeEntryTypes[info.GetType()],
		"path":  info.GetPath(),
		"size":  info.GetSizeBytes(),
		"mode":  mode,
		"uid":   info.GetUid(),
		"gid":   info.GetGid(),
		"atime": changed,
		"mtime": changed,
		"ctime": changed,
	}
	if info.GetLinkTarget() != "" {
		entry["target"] = info.LinkTarget
	}
	return entry
}

func (e *Edge) statInVolume(_ http.ResponseWriter, r *http.Request, f volumeFile) (int, any, error) {
	info, err := e.api.StatFile(freshly(r.Context()), &airlockv1.StatFileRequest{SandboxId: f.volume, Path: f.path})
	return http.StatusOK, volumeEntry(info), err
}

func (e *Edge) updateInVolume(w http.ResponseWriter, r *http.Request, f volumeFile) (int, any, error) {
	var in struct{ UID, GID, Mode *uint32 }
	if err := readExactBody(w, r, &in); err != nil {
		return 0, nil, err
	}
	req := &airlockv1.UpdateFileRequest{SandboxId: f.volume, Path: f.path, Uid: in.UID, Gid: in.GID}
	if in.Mode != nil {
		req.Mode = fmt.Sprintf("%o", *in.Mode)
	}
	info, err := e.api.UpdateFile(r.Context(), req)
	return http.StatusOK, volumeEntry(info), err
}

func (e *Edge) removeInVolume(_ http.ResponseWriter, r *http.Request, f volumeFile) (int, any, error) {
	_, err := e.api.RemoveFile(r.Context(), &airlockv1.RemoveFileRequest{SandboxId: f.volume, Path: f.path, Recursive: true})
	return http.StatusNoContent, nil, err
}

func (e *Edge) makeInVolume(_ http.ResponseWriter, r *http.Request, f volumeFile) (int, any, error) {
	req := &airlockv1.MakeFolderRequest{SandboxId: f.volume, Path: f.path, User: f.user, Mode: f.mode}
	info, err := e.api.MakeFolder(r.Context(), req)
	return http.StatusCreated, volumeEntry(info), err
}

func (e *Edge) listInVolume(_ http.ResponseWriter, r *http.Request, f volumeFile) (int, any, error) {
	depth, _ := strconv.Atoi(r.URL.Query().Get("depth"))
	type folder struct {
		path  string
		depth int
	}
	entries, folders := []object{}, []folder{{f.path, 1}}
	ctx := freshly(r.Context())
	for i := 0; i < len(folders); i++ {
		for info, err := range e.api.Files(ctx, &airlockv1.ListFilesRequest{SandboxId: f.volume, Path: folders[i].path}) {
			if err != nil {
				return 0, nil, err
			}
			entries = append(entries, volumeEntry(info))
			if info.Type == airlockv1.FileInfo_FOLDER && folders[i].depth < depth {
				folders = append(folders, folder{info.Path, folders[i].depth + 1})
			}
			if len(entries) > maxVolumeEntries || len(folders) > maxVolumeFolders {
				return 0, nil, apierr.TooLarge.New(
					"the listing has over %d entries, or opens over %d folders; ask for less depth", maxVolumeEntries, maxVolumeFolders)
			}
		}
		ctx = r.Context() // One commit serves the whole listing.
	}
	return http.StatusOK, entries, nil
}

func (e *Edge) readInVolume(w http.ResponseWriter, r *http.Request, f volumeFile) (int, any, error) {
	return 0, nil, e.sendFile(freshly(r.Context()), w, &airlockv1.ReadFileRequest{SandboxId: f.volume, Path: f.path})
}

func (e *Edge) writeInVolume(_ http.ResponseWriter, r *http.Request, f volumeFile) (int, any, error) {
	if err := body.CheckLength(r, "a write", body.MaxFileBytes); err != nil {
		return 0, nil, err
	}
	if f.keep {
		_, err := e.api.StatFile(r.Context(), &airlockv1.StatFileRequest{SandboxId: f.volume, Path: f.path})
		if err == nil {
			return 0, nil, apierr.FileExists.New("%q exists; set force to replace it", f.path)
		}
		if !apierr.NoFile.Has(err) {
			return 0, nil, err
		}
	}
	req := &airlockv1.WriteFileRequest{SandboxId: f.volume, Path: f.path, User: f.user, Mode: f.mode}
	info, err := e.api.Upload(r.Context(), req, r.Body)
	return http.StatusCreated, volumeEntry(info), err
}
