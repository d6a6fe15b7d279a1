package filetree

import (
	"archive/tar"
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"syscall"

	"golang.org/x/sys/unix"
)

const (
	// maxRuns keeps the map of a sparse file within what Go's reader takes.
	maxRuns = 30_000
	// holeBytes is the unit in which holes are found again.
	holeBytes = 4096
	// blockBytes is tar's unit.
	blockBytes = 512

	// sparsePrefix starts the PAX records of GNU's format 1.0, which Go reads and will not write.
	sparsePrefix = "GNU.sparse."
	// standIn takes its place while Go writes the header. It is as long.
	standIn = "GNU_sparse."
)

// run is a part of a file that is no hole.
type run struct{ offset, length int64 }

// runsOf gives nil for a file that is best packed whole.
func runsOf(f *os.File, info fs.FileInfo) (runs []run) {
	if info.Size() < copyBytes || info.Sys().(*syscall.Stat_t).Blocks*blockBytes >= info.Size() {
		return nil
	}
	defer f.Seek(0, io.SeekStart) //nolint:errcheck // It has just been sought in.
	for end := int64(0); end < info.Size(); {
		start, err := f.Seek(end, unix.SEEK_DATA)
		if errors.Is(err, unix.ENXIO) || start >= info.Size() {
			break
		}
		if err != nil {
			return nil
		}
		if end, err = f.Seek(start, unix.SEEK_HOLE); err != nil {
			return nil
		}
		if end > info.Size() || len(runs) == maxRuns {
			end = info.Size()
		}
		runs = append(runs, run{start, end - start})
	}
	// A compressing filesystem takes few blocks too.
	if len(runs) == 1 && runs[0].length == info.Size() {
		return nil
	}
	return append(runs, run{info.Size(), 0})
}

// addSparse writes a file without its holes.
func (p *packer) addSparse(f *os.File, h *tar.Header, runs []run) error {
	index := fmt.Appendln(nil, len(runs))
	var stored int64
	for _, r := range runs {
		index = fmt.Appendf(index, "%d\n%d\n", r.offset, r.length)
		stored += r.length
	}
	index = append(index, padding(int64(len(index)))...)
	// The name is not among these, since it could hold the text of one. Readers then take the header's.
	h.PAXRecords = map[string]string{standIn + "major": "1", standIn + "minor": "0", standIn + "realsize": fmt.Sprint(h.Size)}
	h.Typeflag = tar.TypeReg
	h.Size = int64(len(index)) + stored
	var header bytes.Buffer
	if err := tar.NewWriter(&header).WriteHeader(h); err != nil {
		return err
	}
	head := header.Bytes()
	for key := range h.PAXRecords {
		// The records follow a block that has the name, and come before any record of that.
		records := head[blockBytes:]
		copy(records[bytes.Index(records, []byte(key)):], sparsePrefix)
	}
	if err := p.out.Flush(); err != nil {
		return err
	}
	if _, err := p.raw.Write(append(head, index...)); err != nil {
		return err
	}
	for _, r := range runs {
		n, err := io.CopyBuffer(struct{ io.Writer }{p.raw}, io.NewSectionReader(f, r.offset, r.length), p.buf)
		if err != nil {
			return err
		}
		if n < r.length {
			return fmt.Errorf("%s %w", f.Name(), ErrChanged)
		}
	}
	_, err := p.raw.Write(padding(stored))
	return err
}

func padding(n int64) []byte { return make([]byte, -n&(blockBytes-1)) }

func isSparse(h *tar.Header) bool {
	return h.Typeflag == tar.TypeGNUSparse || h.PAXRecords[sparsePrefix+"major"] != "" || h.PAXRecords[sparsePrefix+"map"] != ""
}

// copyWithHoles writes r to an empty file, and leaves holes for its zeros. Go's reader does not say where they were.
func copyWithHoles(f *os.File, r io.Reader) error {
	buf, zeros := make([]byte, copyBytes), make([]byte, holeBytes)
	for offset := int64(0); ; {
		n, readErr := io.ReadFull(r, buf)
		// from is where the data begins that has not been written.
		from := 0
		for at := 0; at < n+holeBytes; at += holeBytes {
			block := buf[min(at, n):min(at+holeBytes, n)]
			if !bytes.Equal(block, zeros[:len(block)]) {
				continue
			}
			if data := buf[min(from, n):min(at, n)]; len(data) > 0 {
				if _, err := f.WriteAt(data, offset+int64(from)); err != nil {
					return err
				}
			}
			from = at + holeBytes
		}
		offset += int64(n)
		if readErr == nil {
			continue
		}
		// A short last piece ends so, and so does an archive that is cut, which one more read tells apart.
		if _, err := r.Read(buf); !errors.Is(err, io.EOF) {
			return cmp.Or(err, readErr)
		}
		return f.Truncate(offset)
	}
}
