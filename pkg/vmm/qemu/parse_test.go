package qemu

import (
	"bufio"
	"strings"
	"testing"
)

func FuzzFindMapping(f *testing.F) {
	const maps = "1000-2000 r--p 00000000 fe:00 7 /usr/bin/qemu\n7f00000-7f04000 rw-p 00000000 fe:00 42   /a b/memory (deleted)\n"
	if start, err := findMapping(maps, 42, 0x4000); start != 0x7f00000 || err != nil {
		f.Fatalf("got %x, %v", start, err)
	}
	f.Add(maps)
	f.Fuzz(func(t *testing.T, maps string) {
		if start, err := findMapping(maps, 42, 0x4000); err == nil && start < 0 {
			t.Fatalf("got %x", start)
		}
	})
}

func FuzzReadAnswer(f *testing.F) {
	read := func(text string) (string, error) {
		var result struct{ Status string }
		err := readAnswer(bufio.NewScanner(strings.NewReader(text)), "7", &result)
		return result.Status, err
	}
	const stream = `{"QMP": {}}` + "\n" + `{"event": "STOP"}` + "\n" + `{"id": "6", "error": {"desc": "late"}}` + "\n" + `{"id": "7", "return": {"status": "paused"}}`
	if status, err := read(stream); status != "paused" || err != nil {
		f.Fatalf("got %q, %v", status, err)
	}
	f.Add(stream)
	f.Fuzz(func(t *testing.T, text string) {
		if _, err := read(text); err == nil && !strings.Contains(text, "7") {
			t.Fatal("took another call's answer")
		}
	})
}
