package filetree

import (
	"errors"
	"io"
	"os"
	"slices"
)

// FirstNames returns the n least names above after, in memory that does not grow with the folder.
func FirstNames(dir *os.File, after string, n int) ([]string, error) {
	const batchSize = 4000
	var first []string
	for {
		batch, err := dir.Readdirnames(batchSize)
		if errors.Is(err, io.EOF) {
			return first, nil
		}
		if err != nil {
			return nil, err
		}
		full := len(first) == n
		first = append(first, slices.DeleteFunc(batch, func(name string) bool { return name <= after || full && name > first[n-1] })...)
		slices.Sort(first)
		first = first[:min(n, len(first))]
	}
}
