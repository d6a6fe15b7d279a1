package e2b

import (
	"crypto/sha256"
	"encoding/hex"
	"encoding/json"
	"fmt"
	"maps"
	"regexp"
	"slices"
	"strings"
	"unicode/utf8"

	"github.com/airlock/airlock/pkg/apierr"
)

// E2B's metadata is any text, and we keep it in labels, which have a form and a size.
const (
	// hexLabel starts a key of metadata that is no label's name.
	hexLabel = ownLabels + "hex/"
	// partLabel starts the labels that share an entry which fits in no single one.
	partLabel = ownLabels + "part/"

	// These are the API's bounds.
	maxLabels          = 64
	maxLabelNameBytes  = 128
	maxLabelValueBytes = 1024
)

var labelForm = regexp.MustCompile(`^[A-Za-z0-9_][A-Za-z0-9_./-]*$`)

func labelOf(key string) string {
	if labelForm.MatchString(key) && !strings.HasPrefix(key, ownLabels) {
		return key
	}
	return hexLabel + hex.EncodeToString([]byte(key))
}

// addMetadata adds to the edge's own labels.
func addMetadata(labels, metadata map[string]string) error {
	own := len(labels)
	for key, value := range metadata {
		maps.Copy(labels, entryLabels(key, value))
	}
	if len(labels) > maxLabels {
		return apierr.Invalid.New("metadata: it takes %d labels, one for each entry and each KiB of a long one, "+
			"and a sandbox has room for %d; put large values in a file", len(labels)-own, maxLabels-own)
	}
	return nil
}

// entryLabels are those that a sandbox has if, and only if, it has this entry. So they also serve as a filter.
func entryLabels(key, value string) map[string]string {
	name := labelOf(key)
	if len(name) <= maxLabelNameBytes && len(value) <= maxLabelValueBytes && !strings.Contains(value, "\x00") {
		return map[string]string{name: value}
	}
	labels, id := map[string]string{}, sha256.Sum256([]byte(key))
	rest := array(key, value)
	for i := 0; rest != ""; i++ {
		end := min(len(rest), maxLabelValueBytes)
		for end < len(rest) && !utf8.RuneStart(rest[end]) {
			end--
		}
		labels[fmt.Sprintf("%s%x/%02d", partLabel, id[:12], i)] = rest[:end]
		rest = rest[end:]
	}
	return labels
}

func metadataOf(labels map[string]string) map[string]string {
	metadata, joined := map[string]string{}, map[string]string{}
	for _, label := range slices.Sorted(maps.Keys(labels)) {
		if encoded, ok := strings.CutPrefix(label, hexLabel); ok {
			key, _ := hex.DecodeString(encoded)
			metadata[string(key)] = labels[label]
		} else if part, ok := strings.CutPrefix(label, partLabel); ok {
			id, _, _ := strings.Cut(part, "/")
			joined[id] += labels[label]
		} else if !strings.HasPrefix(label, ownLabels) {
			metadata[label] = labels[label]
		}
	}
	for _, text := range joined {
		// Our own API can change a part, and the entry is then left out.
		var entry [2]string
		if json.Unmarshal([]byte(text), &entry) == nil {
			metadata[entry[0]] = entry[1]
		}
	}
	return metadata
}
