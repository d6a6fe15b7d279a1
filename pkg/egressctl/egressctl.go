// Package egressctl is the line from a worker to the egress gateway beside it:
// messages with a length before them, over a Unix socket that can carry sockets.
package egressctl

import (
	"bytes"
	"encoding/binary"
	"fmt"
	"io"
	"net"
	"os"

	"golang.org/x/sys/unix"
	"google.golang.org/protobuf/proto"
)

const (
	maxMessageBytes = 2 << 20
	// AttachFiles is how many descriptors come with ATTACH.
	AttachFiles = 3
)

// Send writes one message, with files.
func Send(conn *net.UnixConn, msg proto.Message, files ...*os.File) error {
	body, err := proto.Marshal(msg)
	if err != nil {
		return err
	}
	var rights []byte
	for _, f := range files {
		rights = append(rights, unix.UnixRights(int(f.Fd()))...)
	}
	if _, _, err := conn.WriteMsgUnix(binary.BigEndian.AppendUint32(nil, uint32(len(body))), rights, nil); err != nil {
		return err
	}
	_, err = conn.Write(body)
	return err
}

// Receive reads one message, and takes up to maxFiles files. The kernel closes
// any others.
func Receive(conn *net.UnixConn, msg proto.Message, maxFiles int) (files []*os.File, err error) {
	head, control := make([]byte, 4), make([]byte, min(maxFiles, 1)*unix.CmsgSpace(4*maxFiles))
	n, controlBytes, _, _, err := conn.ReadMsgUnix(head, control)
	if err != nil {
		return nil, err
	}
	messages, _ := unix.ParseSocketControlMessage(control[:controlBytes])
	for _, m := range messages {
		fds, _ := unix.ParseUnixRights(&m)
		for _, fd := range fds {
			files = append(files, os.NewFile(uintptr(fd), "received"))
		}
	}
	if err := readMessage(io.MultiReader(bytes.NewReader(head[:n]), conn), msg); err != nil {
		Close(files)
		return nil, err
	}
	return files, nil
}

func readMessage(r io.Reader, msg proto.Message) error {
	var size uint32
	if err := binary.Read(r, binary.BigEndian, &size); err != nil {
		return err
	}
	if size > maxMessageBytes {
		return fmt.Errorf("a message of %d bytes", size)
	}
	body := make([]byte, size)
	if _, err := io.ReadFull(r, body); err != nil {
		return err
	}
	return proto.Unmarshal(body, msg)
}

// Close closes files.
func Close(files []*os.File) {
	for _, f := range files {
		f.Close()
	}
}
