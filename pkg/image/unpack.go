package image

import (
	"bytes"
	"compress/gzip"
	"encoding/binary"
	"errors"
	"io"

	"github.com/klauspost/compress/zstd"
	"github.com/ulikunitz/xz"
)

const (
	elfMagic = "\x7fELF"
	// maxUnpackedBytes bounds a kernel or a module.
	maxUnpackedBytes = 512 << 20
)

// unpackKernel returns the ELF kernel inside a bzImage, as Firecracker needs it.
// The offsets are those of Linux's x86 boot protocol.
func unpackKernel(file []byte) ([]byte, error) {
	if bytes.HasPrefix(file, []byte(elfMagic)) {
		return file, nil
	}
	if len(file) < 0x250 || string(file[0x202:0x206]) != "HdrS" {
		return nil, errors.New("neither an ELF kernel nor a bzImage")
	}
	setupSectors := int64(file[0x1f1])
	if setupSectors == 0 {
		setupSectors = 4
	}
	start := (setupSectors+1)*512 + int64(binary.LittleEndian.Uint32(file[0x248:]))
	end := start + int64(binary.LittleEndian.Uint32(file[0x24c:]))
	if end > int64(len(file)) || end-start < 4 {
		return nil, errors.New("the bzImage is cut short")
	}
	// The last four bytes are the unpacked size, which only gzip counts as its own.
	if !bytes.HasPrefix(file[start:], []byte(gzipMagic)) {
		end -= 4
	}
	return unpackELF(file[start:end])
}

const gzipMagic = "\x1f\x8b"

// unpackELF undoes the compression of a kernel or a module.
func unpackELF(data []byte) ([]byte, error) {
	var r io.Reader = bytes.NewReader(data)
	var err error
	switch {
	case bytes.HasPrefix(data, []byte("\x28\xb5\x2f\xfd")):
		var z *zstd.Decoder
		if z, err = zstd.NewReader(r, zstd.WithDecoderConcurrency(1), zstd.WithDecoderMaxMemory(maxUnpackedBytes)); err == nil {
			defer z.Close()
			r = z
		}
	case bytes.HasPrefix(data, []byte("\xfd7zXZ")):
		r, err = xz.NewReader(r)
	case bytes.HasPrefix(data, []byte(gzipMagic)):
		r, err = gzip.NewReader(r)
	}
	if err == nil {
		data, err = io.ReadAll(io.LimitReader(r, maxUnpackedBytes))
	}
	if err != nil || !bytes.HasPrefix(data, []byte(elfMagic)) {
		return nil, errors.Join(errors.New("cannot unpack it to ELF; supply it uncompressed"), err)
	}
	return data, nil
}
