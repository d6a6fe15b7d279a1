package main

import (
	"bufio"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/google/go-containerregistry/pkg/name"
	"github.com/spf13/pflag"

	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/client"
	"github.com/airlock/airlock/pkg/dockerfile"
	"github.com/airlock/airlock/pkg/filetree"
	"github.com/airlock/airlock/pkg/rawtext"
	"github.com/airlock/airlock/pkg/template"
)

// buildSource is the flags that say what to build from.
type buildSource struct {
	image, choice               string
	dockerfile, context, target string
	args                        map[string]string
	snapshot                    string
	filesOnly                   bool
	registry, username          string
	passwordStdin               bool
	// sendContext is set once a build has shown that it reads the context, though its Dockerfile does not.
	sendContext bool
}

func (s *buildSource) addFlags(flags *pflag.FlagSet) {
	flags.StringVar(&s.image, "image", "", "an image: its `REF` in a registry, or the path of a docker save archive or an OCI layout, or - for standard input")
	flags.StringVar(&s.choice, "select", "", "the `name` of the image to take from an archive that has several")
	flags.StringVar(&s.dockerfile, "dockerfile", "", "the `PATH` of a Dockerfile or of its folder, or - for standard input")
	flags.StringVar(&s.context, "context", "", "the `folder` that COPY reads (default the Dockerfile's)")
	flags.StringVar(&s.target, "target", "", "the `stage` to build (default the last)")
	flags.Var(variableFlag(&s.args), "build-arg", "the value of an ARG; NAME alone passes on its value here; may be repeated")
	flags.StringVar(&s.snapshot, "snapshot", "", "a `SNAPSHOT` that its sandboxes carry on from, with its processes")
	flags.BoolVar(&s.filesOnly, "files-only", false, "take only the snapshot's files, which allows any size, a pool and --start")
	flags.StringVar(&s.username, "username", "", "the `user` at the registry (default what docker login has stored)")
	flags.BoolVar(&s.passwordStdin, "password-stdin", false, "read that user's password from standard input")
	flags.StringVar(&s.registry, "registry", "", "the `host` that these are for, if a Dockerfile names several")
}

func (s *buildSource) check(flags *pflag.FlagSet) error {
	switch {
	case len(slices.DeleteFunc([]string{s.image, s.dockerfile, s.snapshot}, func(v string) bool { return v == "" })) != 1:
		return errors.New("give one of --image, --dockerfile and --snapshot")
	case s.dockerfile == "" && anyChanged(flags, "context", "target", "build-arg", "secret"):
		return errors.New("--context, --target, --build-arg and --secret are for the steps of a --dockerfile")
	case s.dockerfile == "" && anyChanged(flags, "allow", "deny") && !anyChanged(flags, "start", "start-entrypoint", "systemd"):
		return errors.New("--allow and --deny are for the steps of a --dockerfile, or for a start command")
	case s.snapshot == "" && s.filesOnly:
		return errors.New("--files-only is for a --snapshot")
	case s.choice != "" && s.archive() == "":
		return errors.New("--select is for an --image that is an archive")
	case (s.username != "") != s.passwordStdin || s.registry != "" && s.username == "":
		return errors.New("give --username and --password-stdin together")
	case s.passwordStdin && (s.image == "-" || s.dockerfile == "-"):
		return errors.New("standard input cannot be both the password and the source")
	}
	return nil
}

// archive is the path that --image names, if it does. No image's name starts as a path does.
func (s *buildSource) archive() string {
	for _, scheme := range []string{"docker-archive:", "oci-archive:", "oci:"} {
		if path, ok := strings.CutPrefix(s.image, scheme); ok {
			return path
		}
	}
	info, err1 := os.Stat(s.image)
	_, err2 := os.Stat(filepath.Join(s.image, "oci-layout"))
	looksIt := s.image == "-" || strings.HasPrefix(s.image, ".") || filepath.IsAbs(s.image)
	if looksIt || s.image != "" && err2 == nil || slices.Contains([]string{".tar", ".tgz", ".gz", ".zst"}, filepath.Ext(s.image)) && err1 == nil && !info.IsDir() {
		return s.image
	}
	return ""
}

func (s *buildSource) fill(ctx context.Context, c *client.Client, req *airlockv1.CreateBuildRequest) (err error) {
	var images []string
	switch archive := s.archive(); {
	case s.snapshot != "":
		req.Source = &airlockv1.CreateBuildRequest_Snapshot_{Snapshot: &airlockv1.CreateBuildRequest_Snapshot{Id: rawtext.Encode(s.snapshot), FilesOnly: s.filesOnly}}
	case s.dockerfile != "":
		images, err = s.readDockerfile(ctx, c, req)
	case archive == "":
		if _, unread := name.ParseReference(s.image); unread != nil || strings.HasSuffix(s.image, ".tar") {
			return fmt.Errorf("--image %q is neither an image's name nor an archive that exists; start a path with ./", s.image)
		}
		images, req.Source = []string{s.image}, &airlockv1.CreateBuildRequest_Image_{Image: &airlockv1.CreateBuildRequest_Image{Reference: s.image}}
	default:
		image := &airlockv1.CreateBuildRequest_Image{Reference: rawtext.Encode(s.choice)}
		req.Source = &airlockv1.CreateBuildRequest_Image_{Image: image}
		image.Upload, err = uploadImage(ctx, c, archive)
	}
	if err == nil {
		req.Credentials, err = s.credentials(images)
	}
	return err
}

func (s *buildSource) readDockerfile(ctx context.Context, c *client.Client, req *airlockv1.CreateBuildRequest) (images []string, err error) {
	path, in := s.dockerfile, os.Stdin
	if info, err := os.Stat(path); err == nil && info.IsDir() {
		path = filepath.Join(path, "Dockerfile")
	}
	if path != "-" {
		if in, err = os.Open(path); err != nil {
			return nil, err
		}
		defer in.Close()
	}
	const most = 1 << 20
	file := &airlockv1.CreateBuildRequest_Dockerfile{Args: s.args, Target: rawtext.Encode(s.target)}
	if file.Content, err = io.ReadAll(io.LimitReader(in, most+1)); err != nil || len(file.Content) > most {
		return nil, cmp.Or(err, fmt.Errorf("%s is over 1 MiB, so it is no Dockerfile", path))
	}
	req.Source = &airlockv1.CreateBuildRequest_Dockerfile_{Dockerfile: file}
	plan, err := dockerfile.Read(file.Content, file.Target, file.Args)
	if err != nil {
		return nil, fmt.Errorf("%s: %w", path, err)
	}
	if plan.UsesContext && path == "-" && s.context == "" {
		return nil, errors.New("the Dockerfile copies files; say from where with --context")
	}
	if plan.UsesContext || s.sendContext || s.context != "" {
		file.Context, err = uploadWritten(ctx, c, func(w io.Writer) error { return dockerfile.PackContext(w, cmp.Or(s.context, filepath.Dir(path)), path) })
	}
	return slices.DeleteFunc(plan.Images, func(image string) bool { return image == "scratch" || template.IsBase(image) }), err
}

func uploadImage(ctx context.Context, c *client.Client, path string) (_ string, err error) {
	in := os.Stdin
	if path != "-" {
		if in, err = os.Open(path); err != nil {
			return "", err
		}
		defer in.Close()
	}
	info, err := in.Stat()
	switch {
	case err != nil:
		return "", err
	case info.Mode().IsRegular():
		return upload(ctx, c, in)
	case !info.IsDir():
		return uploadWritten(ctx, c, func(w io.Writer) error {
			_, err := io.Copy(w, in)
			return err
		})
	}
	if _, err := os.Stat(filepath.Join(path, "index.json")); err != nil {
		return "", fmt.Errorf("%s is not an OCI layout; for a folder with a Dockerfile, use --dockerfile", path)
	}
	return uploadWritten(ctx, c, func(w io.Writer) error {
		_, err := filetree.Pack(w, filetree.Source{Path: path, Name: ".", FollowLink: true})
		return err
	})
}

// uploadWritten goes through a file, since an upload starts with its checksum.
func uploadWritten(ctx context.Context, c *client.Client, write func(io.Writer) error) (string, error) {
	f, err := os.CreateTemp("", "airlock-upload-")
	if err != nil {
		return "", err
	}
	defer f.Close()
	out := bufio.NewWriterSize(f, 1<<20)
	if err := cmp.Or(os.Remove(f.Name()), write(out), out.Flush()); err != nil {
		return "", err
	}
	return upload(ctx, c, f)
}

func upload(ctx context.Context, c *client.Client, f *os.File) (string, error) {
	if info, err := f.Stat(); err == nil && info.Size() > 10<<20 {
		fmt.Fprintln(os.Stderr, "Sending", showBytes(info.Size()))
	}
	return c.UploadForBuild(ctx, f)
}
