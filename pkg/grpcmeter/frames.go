package grpcmeter

import (
	"encoding/binary"

	"golang.org/x/net/http2"
)

const frameHeaderBytes = 9

// frame is the header of an HTTP/2 frame.
type frame struct {
	kind   http2.FrameType
	flags  http2.Flags
	stream uint32
}

func (f frame) endsStream() bool {
	return (f.kind == http2.FrameData || f.kind == http2.FrameHeaders) && f.flags.Has(http2.FlagDataEndStream)
}

// frameScanner follows one direction of a connection, in whatever pieces it comes. Unlike
// http2.Framer it copies no payload and never waits. gRPC refuses what is malformed.
type frameScanner struct {
	// skip is how many bytes are to be passed over first.
	skip   int
	header []byte

	// These describe the frame whose header is whole.
	frame frame
	// left counts the rest of its payload, of which the last padding bytes are no data.
	left, padding int
	// awaitsPadding is set while the next byte is the padding's length.
	awaitsPadding bool
}

// scan calls onData with each piece of a stream's data, and onFrame at the end of each frame.
func (s *frameScanner) scan(p []byte, onData func(stream uint32, data []byte) error, onFrame func(frame)) error {
	skipped := min(s.skip, len(p))
	s.skip -= skipped
	p = p[skipped:]
	for len(p) > 0 {
		n := 1
		switch {
		case len(s.header) < frameHeaderBytes:
			n = s.addToHeader(p)
		case s.awaitsPadding:
			s.padding = int(p[0])
			s.awaitsPadding = false
			s.left--
		default:
			n = min(len(p), s.left)
			if data := min(n, s.left-s.padding); s.frame.kind == http2.FrameData && data > 0 {
				if err := onData(s.frame.stream, p[:data]); err != nil {
					return err
				}
			}
			s.left -= n
		}
		p = p[n:]
		if len(s.header) == frameHeaderBytes && s.left == 0 {
			s.header = s.header[:0]
			onFrame(s.frame)
		}
	}
	return nil
}

// addToHeader returns how much of p it has used.
func (s *frameScanner) addToHeader(p []byte) int {
	n := min(len(p), frameHeaderBytes-len(s.header))
	s.header = append(s.header, p[:n]...)
	if len(s.header) < frameHeaderBytes {
		return n
	}
	const reservedBit = 1 << 31
	s.frame = frame{
		kind:   http2.FrameType(s.header[3]),
		flags:  http2.Flags(s.header[4]),
		stream: binary.BigEndian.Uint32(s.header[5:]) &^ reservedBit,
	}
	s.left = int(binary.BigEndian.Uint32(s.header) >> 8)
	s.padding = 0
	s.awaitsPadding = s.frame.kind == http2.FrameData && s.frame.flags.Has(http2.FlagDataPadded)
	return n
}
