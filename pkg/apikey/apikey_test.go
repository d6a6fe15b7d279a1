package apikey

import (
	"strings"
	"testing"

	"github.com/airlock/airlock/pkg/apierr"
)

func TestClean(t *testing.T) {
	for _, saved := range []string{"airlock_1", "\uFEFFairlock_1\r\n", " \uFEFF airlock_1\n\n", "airlock_1\u00a0"} {
		if key, err := Clean(saved); key != "airlock_1" || err != nil {
			t.Errorf("%q: got %q, %v", saved, key, err)
		}
	}
	for saved, want := range map[string]string{
		"\xff\xfeairlock_1":    "UTF-16",
		"airlock_\u200b1":      "U+200B at byte 9",
		"airlock_1\nairlock_2": "U+000A",
	} {
		_, err := Clean(saved)
		message := apierr.Message(err)
		if !apierr.Unauthenticated.Has(err) || !strings.Contains(message, want) || strings.Contains(message, "airlock_") {
			t.Errorf("%q: got %v", saved, err)
		}
	}
}
