package builder

import (
	"archive/tar"
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"path"
	"strconv"
	"strings"
	"time"
	"unicode"

	filemode "github.com/tonistiigi/dchapes-mode"

	"github.com/moby/buildkit/frontend/dockerfile/instructions"
	"google.golang.org/protobuf/proto"

	"github.com/airlock/airlock/pkg/api/agentv1"
	"github.com/airlock/airlock/pkg/dockerfile"
	"github.com/airlock/airlock/pkg/rootfs"
	"github.com/airlock/airlock/pkg/snapshot"
)

// maxUnpacked bounds the archives of one ADD, each of which takes buffers and a file.
const maxUnpacked = 64

// copying is a COPY, or with add set an ADD.
type copying struct {
	instructions.SourcesAndDest
	from, owner, mode string
	add               *instructions.AddCommand
	choice
}

func (j *job) copy(ctx context.Context, s *stage, c copying) error {
	how := &agentv1.Step_Copy{Destination: s.absolute(c.DestPath), Owner: c.owner}
	if strings.HasSuffix(c.DestPath, "/") || path.Base(c.DestPath) == "." || len(c.SourcePaths)+len(c.SourceContents) > 1 {
		how.Destination += "/"
	}
	if err := setMode(how, c.mode); err != nil {
		return err
	}
	var patterns []string
	for _, source := range c.SourcePaths {
		isURL, err := dockerfile.IsURL(source)
		repository, isGit := dockerfile.ParseRepository(source)
		switch {
		case c.add == nil && isURL:
			err = errors.New("COPY takes no URL; use ADD")
		case isURL && isGit:
			err = j.addRepository(ctx, s, proto.CloneOf(how), repository, c)
		case isURL:
			err = j.addURL(ctx, s, proto.CloneOf(how), source, c.add)
		case c.add == nil || err == nil:
			patterns, err = append(patterns, source), nil
		}
		if err != nil {
			return err
		}
	}
	if len(patterns) > 0 && c.from != "" && j.req.GetDockerfile().GetContexts()[c.from] == "" {
		from, err := j.from(ctx, c.from)
		if err != nil {
			return err
		}
		p, err := j.chooseInStage(ctx, from, patterns, c.choice)
		if err != nil {
			return err
		}
		defer p.close()
		if err := j.copyParcel(ctx, s, how, p); err != nil {
			return err
		}
		patterns = nil
	}
	if len(patterns)+len(c.SourceContents) == 0 {
		return nil
	}
	p := new(parcel)
	defer p.close()
	if err := j.gather(ctx, p, patterns, c); err != nil {
		return err
	}
	return j.copyParcel(ctx, s, how, p)
}

func setMode(how *agentv1.Step_Copy, text string) error {
	if text == "" {
		return nil
	}
	if mode, err := strconv.ParseUint(text, 8, 12); err == nil {
		how.Mode = new(uint32(mode))
		return nil
	}
	if _, err := filemode.Parse(text); err != nil || unicode.IsDigit(rune(text[0])) {
		return fmt.Errorf("--chmod=%s is not a mode; write one such as 755 or u+x", text)
	}
	how.SymbolicMode = text
	return nil
}

func (j *job) copyParcel(ctx context.Context, s *stage, how *agentv1.Step_Copy, p *parcel) error {
	how.Parcel = nil
	return j.advance(ctx, s, wire(how), []*parcel{p}, func(g *guest) (err error) {
		if how.Parcel, err = g.send(ctx, p.write); err != nil {
			return err
		}
		return g.do(ctx, &agentv1.Step{Action: &agentv1.Step_Copy_{Copy: how}})
	})
}

// addURL is cached by its URL and checksum, as a RUN that fetched it would be.
func (j *job) addURL(ctx context.Context, s *stage, how *agentv1.Step_Copy, url string, c *instructions.AddCommand) error {
	how.Url, how.Sha256 = url, strings.TrimPrefix(c.Checksum, "sha256:")
	if c.Checksum != "" && !snapshot.IsDigest(how.Sha256) {
		return errors.New("--checksum: want sha256: and 64 lower-case hex digits")
	}
	if c.Unpack != nil && *c.Unpack {
		return errors.New("ADD --unpack of a URL is not supported; unpack it with RUN")
	}
	if c.Checksum == "" {
		j.log.note("a URL is fetched once, and again only with another --checksum, or --no-cache")
	}
	return j.advance(ctx, s, wire(how), nil, func(g *guest) error { return g.do(ctx, &agentv1.Step{Action: &agentv1.Step_Copy_{Copy: how}}) })
}

// gather fills a parcel from the context and from heredocs.
func (j *job) gather(ctx context.Context, p *parcel, patterns []string, c copying) error {
	if c.add != nil && c.add.Checksum != "" {
		return errors.New("--checksum is only for a URL")
	}
	sources, err := j.chooseInContext(ctx, c.from, patterns, c.choice)
	if err != nil {
		return err
	}
	room := j.maxBytes
	unpack := func(archive io.Reader) (*rootfs.Tree, error) {
		tree, err := rootfs.New(j.dir, room)
		if err != nil {
			return nil, err
		}
		p.held = append(p.held, tree)
		err = tree.Apply(ctx, archive, rootfs.Plain)
		room -= tree.Cost()
		return tree, err
	}
	for i := 0; c.add != nil && (c.add.Unpack == nil || *c.add.Unpack) && i < len(sources); i++ {
		file, notFile := j.context.Open(sources[i].Path)
		if notFile != nil || !rootfs.IsArchive(file) {
			continue
		}
		if len(p.held) == maxUnpacked {
			return fmt.Errorf("one ADD unpacks at most %d archives", maxUnpacked)
		}
		tree, err := unpack(file)
		if err != nil {
			return fmt.Errorf("%s: %w", sources[i].Path, err)
		}
		sources[i] = rootfs.Source{Tree: tree, Path: "/", KeepOwners: true, Selection: sources[i].Selection}
	}
	if len(c.SourceContents) > 0 {
		tree, err := unpack(heredocs(c.SourceContents))
		if err != nil {
			return err
		}
		for _, content := range c.SourceContents {
			sources = append(sources, rootfs.Source{Tree: tree, Path: content.Path})
		}
	}
	return p.fill(ctx, sources)
}

func heredocs(contents []instructions.SourceContent) io.Reader {
	var archive bytes.Buffer
	out := tar.NewWriter(&archive)
	for _, c := range contents {
		// If one cannot be written, it is then not found.
		_ = out.WriteHeader(&tar.Header{Name: c.Path, Mode: 0o644, Size: int64(len(c.Data)), ModTime: time.Now()})
		_, _ = io.WriteString(out, c.Data)
	}
	out.Close()
	return &archive
}
