package audit

import (
	"bufio"
	"bytes"
	"cmp"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"hash/crc32"
	"io/fs"
	"log/slog"
	"maps"
	"os"
	"path/filepath"
	"slices"

	"google.golang.org/protobuf/proto"

	"github.com/airlock/airlock/pkg/atomicfile"
)

// A journal is a header line and then records. A record is the length and the CRC-32 of an
// entry, as big-endian 32-bit numbers, and then the entry in protobuf's wire format.
const (
	journalPrefix = "airlock audit journal "
	journalHeader = journalPrefix + "1\n"
	recordHead    = 8
	// slackBytes is how much of a journal may be entries that have been stored since.
	slackBytes = 1 << 20
)

var errLaterFormat = errors.New("a later release wrote it")

// entryKey is what the store tells entries apart by. It ignores a second entry with the same.
type entryKey struct{ sequence, gateway int64 }

func keyOf(e entry) entryKey { return entryKey{e.Sequence, e.Gateway} }

// journal keeps the entries that are not yet stored in a file, so that they outlive the
// process. Nothing is synced: a command must not wait for the disk.
type journal struct {
	path       string
	lock, file *os.File
	fileBytes  int
	// torn is set after a failed write, which may have left part of a record.
	torn bool
	// records are those of the entries that are not yet stored.
	records     map[entryKey][]byte
	recordBytes int
}

// openJournal takes a numbered folder in dir, which several gateways may share. It
// returns the entries that gateways which have ended left in any of them, newest first.
func openJournal(ctx context.Context, dir string) (*journal, []entry, error) {
	if err := os.MkdirAll(dir, 0o700); err != nil {
		return nil, nil, err
	}
	turn, err := atomicfile.Lock(ctx, filepath.Join(dir, "lock"), func() {})
	if err != nil {
		return nil, nil, err
	}
	defer turn.Close()

	j := &journal{records: map[entryKey][]byte{}}
	left := map[entryKey]entry{}
	var others []string
	for n := 1; ; n++ {
		folder := filepath.Join(dir, fmt.Sprint(n))
		if _, err := os.Stat(folder); err != nil && j.lock != nil {
			break
		}
		path := filepath.Join(folder, "journal")
		lock, err := adopt(path, left)
		switch {
		case errors.Is(err, atomicfile.ErrLocked):
		case errors.Is(err, errLaterFormat):
			slog.Warn("an audit journal was left as it is", "file", path, "error", err)
		case err != nil:
			j.lock.Close()
			return nil, nil, err
		case j.lock == nil:
			j.path, j.lock = path, lock
		default:
			others = append(others, path)
			lock.Close()
		}
	}

	for _, e := range left {
		j.keep(e)
	}
	if err := j.rewrite(); err != nil {
		j.lock.Close()
		return nil, nil, err
	}
	for _, path := range others {
		os.Remove(path)
	}
	newestFirst := func(a, b entry) int { return cmp.Compare(b.Sequence, a.Sequence) }
	return j, slices.SortedFunc(maps.Values(left), newestFirst), nil
}

// adopt locks a journal that no running gateway has, and reads its entries.
func adopt(path string, into map[entryKey]entry) (lock *os.File, err error) {
	if err := os.MkdirAll(filepath.Dir(path), 0o700); err != nil {
		return nil, err
	}
	lock, err = atomicfile.TryLock(path + ".lock")
	if err != nil {
		return nil, err
	}
	data, err := os.ReadFile(path)
	if errors.Is(err, fs.ErrNotExist) {
		return lock, nil
	}
	if err == nil {
		err = parseJournal(data, into)
	}
	if err != nil {
		lock.Close()
		return nil, err
	}
	return lock, nil
}

// parseJournal stops at a damaged record, as a power cut can leave. Of two records with
// one key the later counts.
func parseJournal(data []byte, into map[entryKey]entry) error {
	rest, current := bytes.CutPrefix(data, []byte(journalHeader))
	if !current && bytes.HasPrefix(data, []byte(journalPrefix)) {
		return errLaterFormat
	}
	for current && len(rest) >= recordHead {
		size, sum := int(binary.BigEndian.Uint32(rest)), binary.BigEndian.Uint32(rest[4:])
		if size == 0 || size > len(rest)-recordHead {
			break
		}
		wire, e := rest[recordHead:recordHead+size], newEntry()
		if crc32.ChecksumIEEE(wire) != sum || proto.Unmarshal(wire, e) != nil {
			break
		}
		into[keyOf(e)] = e
		if e.Entry == nil {
			delete(into, keyOf(e))
		}
		rest = rest[recordHead+size:]
	}
	if len(rest) > 0 {
		slog.Warn("the end of an audit journal is damaged, and was passed over", "bytes", len(rest))
	}
	return nil
}

// keep notes an entry in memory, and returns its record. An entry that does not marshal has none.
func (j *journal) keep(e entry) []byte {
	wire, err := proto.Marshal(e)
	if err != nil {
		return nil
	}
	record := binary.BigEndian.AppendUint32(make([]byte, 0, recordHead+len(wire)), uint32(len(wire)))
	record = binary.BigEndian.AppendUint32(record, crc32.ChecksumIEEE(wire))
	record = append(record, wire...)
	j.forget(e)
	j.records[keyOf(e)] = record
	j.recordBytes += len(record)
	return record
}

func (j *journal) forget(e entry) {
	j.recordBytes -= len(j.records[keyOf(e)])
	delete(j.records, keyOf(e))
}

// withdraw takes an entry back in the file too, with a record that has its key alone.
func (j *journal) withdraw(e entry) {
	key := newEntry()
	key.Sequence, key.Gateway = e.Sequence, e.Gateway
	j.append(key)
	j.forget(key)
}

// append reports whether the entry is in the file.
func (j *journal) append(e entry) bool {
	record := j.keep(e)
	if j.torn {
		return false
	}
	if _, err := j.file.Write(record); err != nil {
		slog.Warn("the audit journal cannot be written", "error", err)
		j.torn = true
		return false
	}
	j.fileBytes += len(record)
	return true
}

// compact rewrites a file that is torn, or mostly holds entries that have been stored.
func (j *journal) compact() {
	if !j.torn && j.fileBytes <= slackBytes+2*j.recordBytes {
		return
	}
	if err := j.rewrite(); err != nil && !j.torn {
		slog.Warn("the audit journal cannot be rewritten", "error", err)
		j.torn = true
	}
}

func (j *journal) rewrite() error {
	file, err := os.OpenFile(j.path+".new", os.O_CREATE|os.O_TRUNC|os.O_WRONLY, 0o600)
	if err != nil {
		return err
	}
	// Flush returns the first error of the writes.
	out := bufio.NewWriterSize(file, 64<<10)
	_, _ = out.WriteString(journalHeader)
	for _, record := range j.records {
		_, _ = out.Write(record)
	}
	err = out.Flush()
	if err == nil {
		err = os.Rename(file.Name(), j.path)
	}
	if err != nil {
		file.Close()
		return err
	}
	j.file.Close()
	j.file, j.fileBytes, j.torn = file, j.recordBytes, false
	return nil
}

// close leaves in the file only what the next start must store.
func (j *journal) close() error {
	err := j.rewrite()
	j.torn = true
	return errors.Join(err, j.file.Close(), j.lock.Close())
}
