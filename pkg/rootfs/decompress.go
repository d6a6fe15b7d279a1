package rootfs

import (
	"archive/tar"
	"bufio"
	"bytes"
	"compress/bzip2"
	"errors"
	"io"

	"github.com/klauspost/compress/gzip"
	"github.com/klauspost/compress/zstd"
	"github.com/therootcompany/xz"
)

const (
	// maxWindowBytes is the most that zstd's own program accepts unasked.
	maxWindowBytes = 128 << 20
	aheadBuffers   = 4
)

// decompress goes by the first bytes, since media types are often wrong.
func decompress(r io.Reader) (io.ReadCloser, error) {
	in := bufio.NewReaderSize(r, copyBytes)
	head, err := in.Peek(6)
	switch {
	case err != nil && !errors.Is(err, io.EOF):
		return nil, err
	case bytes.HasPrefix(head, []byte("\x1f\x8b\x08")):
		z, err := gzip.NewReader(in)
		if err != nil {
			return nil, err
		}
		return readAhead(z), nil
	case bytes.HasPrefix(head, []byte("\x28\xb5\x2f\xfd")), len(head) > 3 && head[0]&0xf0 == 0x50 && string(head[1:4]) == "\x2a\x4d\x18":
		z, err := zstd.NewReader(in, zstd.WithDecoderMaxWindow(maxWindowBytes), zstd.WithDecoderConcurrency(2))
		if err != nil {
			return nil, err
		}
		return z.IOReadCloser(), nil
	case bytes.HasPrefix(head, []byte("BZh")) && bytes.HasSuffix(head, []byte("1A")):
		return io.NopCloser(bzip2.NewReader(in)), nil
	case bytes.Equal(head, []byte("\xfd7zXZ\x00")):
		z, err := xz.NewReader(in, maxWindowBytes)
		return io.NopCloser(z), err
	}
	return io.NopCloser(in), nil
}

// IsArchive reports whether a file starts like something that Apply can read.
func IsArchive(file *io.SectionReader) bool {
	plain, err := decompress(io.NewSectionReader(file, 0, file.Size()))
	if err != nil {
		return false
	}
	defer plain.Close()
	_, err = tar.NewReader(io.LimitReader(plain, 4*copyBytes)).Next()
	return err == nil || errors.Is(err, tar.ErrInsecurePath)
}

// ahead decompresses on a core of its own.
type ahead struct {
	full, empty chan []byte
	stop        chan struct{}
	buf, rest   []byte
	// err is set before full is closed.
	err error
}

func readAhead(r io.Reader) *ahead {
	a := &ahead{full: make(chan []byte, aheadBuffers), empty: make(chan []byte, aheadBuffers), stop: make(chan struct{})}
	for range aheadBuffers {
		a.empty <- make([]byte, copyBytes/4)
	}
	go func() {
		defer close(a.full)
		for a.err == nil {
			select {
			case buf := <-a.empty:
				n := 0
				for more := 0; n < len(buf) && a.err == nil; n += more {
					more, a.err = r.Read(buf[n:])
				}
				a.full <- buf[:n]
			case <-a.stop:
				return
			}
		}
	}()
	return a
}

func (a *ahead) Read(p []byte) (int, error) {
	for len(a.rest) == 0 {
		if a.buf != nil {
			a.empty <- a.buf[:cap(a.buf)]
		}
		var ok bool
		if a.buf, ok = <-a.full; !ok {
			return 0, a.err
		}
		a.rest = a.buf
	}
	n := copy(p, a.rest)
	a.rest = a.rest[n:]
	return n, nil
}

// Close does not wait for a read that is under way.
func (a *ahead) Close() error {
	close(a.stop)
	return nil
}
