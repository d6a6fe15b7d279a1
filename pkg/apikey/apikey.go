// Package apikey reads an API key as users save and paste it.
package apikey

import (
	"strings"

	"github.com/airlock/airlock/pkg/apierr"
)

// Clean removes the byte-order mark and the white space that a file adds to a key. It
// fails with apierr.Unauthenticated, and says why, for what no header could carry.
func Clean(key string) (string, error) {
	key = strings.TrimSpace(strings.TrimPrefix(strings.TrimSpace(key), "\uFEFF"))
	if strings.HasPrefix(key, "\xff\xfe") || strings.HasPrefix(key, "\xfe\xff") {
		return "", apierr.Unauthenticated.New("the API key starts with the byte-order mark of UTF-16; save it as UTF-8")
	}
	for i, r := range key {
		if r < ' ' || r > '~' {
			return "", apierr.Unauthenticated.New(
				"the API key has the character %U at byte %d, and keys are printable ASCII; copy it again", r, i+1)
		}
	}
	return key, nil
}
