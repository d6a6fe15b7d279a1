// Package sftpserver serves SFTP on a command's standard streams.
package sftpserver

import (
	"bufio"
	"encoding/binary"
	"errors"
	"io"
	"os"
	"slices"

	"github.com/pkg/sftp"
	"golang.org/x/sys/unix"

	"github.com/airlock/airlock/pkg/limits"
)

const (
	// These are OpenSSH's own, and within the library's.
	maxPacket = 256 << 10
	maxData   = maxPacket - 1024

	version = 3

	// The types of packets.
	initType          = 1
	versionType       = 2
	extendedType      = 200
	extendedReplyType = 201

	limitsExtension = "limits@openssh.com"
)

// Serve returns when the client has left.
func Serve() error {
	_ = os.Chdir(os.Getenv("HOME")) // A user need not have one.
	// With a larger pipe, the agent and this process take fewer turns.
	_, _ = unix.FcntlInt(os.Stdin.Fd(), unix.F_SETPIPE_SZ, limits.ChunkBytes)
	_, _ = unix.FcntlInt(os.Stdout.Fd(), unix.F_SETPIPE_SZ, limits.ChunkBytes)
	in := bufio.NewReaderSize(os.Stdin, 4+maxPacket)
	if err := greet(in, os.Stdout); err != nil && !errors.Is(err, io.EOF) {
		return err
	}
	streams := struct {
		io.Reader
		io.WriteCloser
	}{in, os.Stdout}
	server, err := sftp.NewServer(streams, sftp.WithAllocator(), sftp.WithMaxTxPacket(maxData))
	if err != nil {
		return err
	}
	return server.Serve()
}

// greet answers a client's first packets in the library's place, since that cannot offer limits.
// Without them, OpenSSH moves only 32 KiB a packet.
func greet(in *bufio.Reader, out io.Writer) error {
	packet, err := peekPacket(in)
	if err != nil || packet[4] != initType {
		return err
	}
	offered := texts(limitsExtension, "1", "hardlink@openssh.com", "1", "posix-rename@openssh.com", "1",
		"statvfs@openssh.com", "2")
	_, _ = in.Discard(len(packet)) // It is in the buffer.
	if err := send(out, versionType, binary.BigEndian.AppendUint32(nil, version), offered); err != nil {
		return err
	}

	packet, err = peekPacket(in)
	if err != nil || packet[4] != extendedType || !slices.Equal(packet[9:], texts(limitsExtension)) {
		return err
	}
	var values []byte
	const anyOpenFiles = 0
	for _, n := range []uint64{maxPacket, maxData, maxData, anyOpenFiles} {
		values = binary.BigEndian.AppendUint64(values, n)
	}
	err = send(out, extendedReplyType, packet[5:9], values)
	_, _ = in.Discard(len(packet))
	return err
}

// peekPacket gives a length, a type, an id or a version, and the rest.
func peekPacket(in *bufio.Reader) ([]byte, error) {
	head, err := in.Peek(4)
	if err != nil {
		return nil, err
	}
	length := binary.BigEndian.Uint32(head)
	if length < 5 || length > maxPacket {
		return nil, errors.New("the client does not speak SFTP")
	}
	return in.Peek(4 + int(length))
}

func send(out io.Writer, kind byte, first, rest []byte) error {
	_, err := out.Write(texts(string(slices.Concat([]byte{kind}, first, rest))))
	return err
}

// texts puts its length before each.
func texts(all ...string) (encoded []byte) {
	for _, text := range all {
		encoded = append(binary.BigEndian.AppendUint32(encoded, uint32(len(text))), text...)
	}
	return encoded
}
