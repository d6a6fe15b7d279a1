package mask

import (
	"bufio"
	"encoding/binary"
	"errors"
	"io"
	"math"
)

// The bits of a frame's first two bytes, from RFC 6455.
const (
	finalBit     = 0x80
	reservedBits = 0x70
	opcodeBits   = 0x0f
	controlBit   = 0x08
	maskedBit    = 0x80
	maxControl   = 125
)

var errBadFrame = errors.New("the host sent a WebSocket frame that cannot be read")

// WebSocket hides the patterns in the messages that a server sends. A message may
// be cut into frames anywhere, so it is framed anew.
func (p Patterns) WebSocket(r io.Reader) io.Reader {
	f := &frames{in: bufio.NewReaderSize(r, 64<<10), stream: Stream{Patterns: p, Patient: true}}
	return &pieces{next: func([]byte) ([]byte, error) { return f.next() }}
}

type frames struct {
	in     *bufio.Reader
	stream Stream
	// left is what remains of the frame being read, and final whether it ends its message.
	left  uint64
	final bool
	// opcode is the message's until its first frame has been sent, and then 0.
	opcode byte
}

func (f *frames) next() ([]byte, error) {
	if f.left == 0 {
		first, size, err := f.readHead()
		if err != nil {
			return nil, err
		}
		if first&controlBit != 0 {
			payload := make([]byte, min(size, maxControl))
			if _, err := io.ReadFull(f.in, payload); err != nil || size > maxControl {
				return nil, errBadFrame
			}
			return frame(first, f.stream.Patterns.hide(payload)), nil
		}
		f.left, f.final, f.opcode = size, first&finalBit != 0, f.opcode|first&opcodeBits
	}
	payload := make([]byte, min(f.left, uint64(f.in.Size())))
	if _, err := io.ReadFull(f.in, payload); err != nil {
		return nil, errBadFrame
	}
	shown, first := f.stream.Next(payload), f.opcode
	if f.left -= uint64(len(payload)); f.left == 0 && f.final {
		shown, first = append(shown, f.stream.End()...), first|finalBit
	}
	f.opcode = 0
	return frame(first, shown), nil
}

func (f *frames) readHead() (first byte, size uint64, err error) {
	var head [2]byte
	if _, err := io.ReadFull(f.in, head[:]); err != nil {
		return 0, 0, err
	}
	// Either would put the payload beyond our reading.
	if head[0]&reservedBits != 0 || head[1]&maskedBit != 0 {
		return 0, 0, errBadFrame
	}
	var long [8]byte
	switch size = uint64(head[1]); size {
	case maxControl + 1:
		_, err = io.ReadFull(f.in, long[6:])
	case maxControl + 2:
		_, err = io.ReadFull(f.in, long[:])
	default:
		return head[0], size, nil
	}
	return head[0], binary.BigEndian.Uint64(long[:]), err
}

func frame(first byte, payload []byte) []byte {
	head := []byte{first, byte(len(payload))}
	if n := len(payload); n > math.MaxUint16 {
		head = binary.BigEndian.AppendUint64([]byte{first, maxControl + 2}, uint64(n))
	} else if n > maxControl {
		head = binary.BigEndian.AppendUint16([]byte{first, maxControl + 1}, uint16(n))
	}
	return append(head, payload...)
}
