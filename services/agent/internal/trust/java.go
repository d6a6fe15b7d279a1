package trust

import (
	"crypto/sha1"
	"encoding/binary"
	"encoding/pem"
	"fmt"
	"slices"
)

// javaKeyStore writes a PEM bundle in the JKS format, which every Java reads.
func javaKeyStore(bundle []byte) []byte {
	const magic, version, trustedCertificate = 0xfeedfeed, 2, 2
	be := binary.BigEndian
	text := func(to []byte, s string) []byte { return append(be.AppendUint16(to, uint16(len(s))), s...) }
	var entries []byte
	var count uint32
	for block, rest := pem.Decode(bundle); block != nil; block, rest = pem.Decode(rest) {
		count++
		entries = text(be.AppendUint32(entries, trustedCertificate), fmt.Sprint("root", count))
		entries = text(be.AppendUint64(entries, 0), "X.509") // Its date, and its type.
		entries = append(be.AppendUint32(entries, uint32(len(block.Bytes))), block.Bytes...)
	}
	store := append(be.AppendUint32(be.AppendUint32(be.AppendUint32(nil, magic), version), count), entries...)
	// The checksum covers Java's usual password in UTF-16, and a phrase that the format fixes.
	sum := sha1.Sum(slices.Concat([]byte("\x00c\x00h\x00a\x00n\x00g\x00e\x00i\x00tMighty Aphrodite"), store))
	return append(store, sum[:]...)
}
