package dockerfile

import (
	"archive/tar"
	"bytes"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"golang.org/x/text/encoding/unicode"
)

const sample = `# syntax=docker/dockerfile:1
ARG BASE=debian
FROM ${BASE}:13 AS tools
RUN --mount=type=cache,target=/c echo one \
    two
FROM unused AS spare
RUN --mount=type=ssh true
FROM tools AS Last
COPY --from=busybox /bin/busybox /
COPY <<EOF /note
text
EOF
`

func describe(p *Plan) string {
	text := fmt.Sprintf("%v %v %v", p.Images, p.UsesContext, p.UnusedArgs)
	for _, s := range p.Stages {
		text += fmt.Sprint(" ", s.Name, s.Commands)
	}
	return text
}

func TestPlans(t *testing.T) {
	p, err := Read([]byte(sample), "", map[string]string{"BASE": "ubuntu", "TYPO": "1"})
	if want := "[busybox ubuntu:13] false [TYPO] tools[RUN --mount=type=cache,target=/c echo one     two] last[COPY --from=busybox /bin/busybox / COPY <<EOF /note]"; err != nil || describe(p) != want {
		t.Fatalf("got %v, %s", err, describe(p))
	}
	if p, err = Read([]byte(sample), "TOOLS", nil); err != nil || fmt.Sprint(p.Images) != "[debian:13]" {
		t.Errorf("with a target: %v, %v", err, p.Images)
	}
	if _, err = Read([]byte(sample), "none", nil); err == nil || !strings.Contains(err.Error(), `no stage "none"`) {
		t.Errorf("with a wrong target: %v", err)
	}
}

func TestWindowsFilesReadTheSame(t *testing.T) {
	plain, _ := Read([]byte(sample), "", nil)
	crlf := strings.ReplaceAll(sample, "\n", "\r\n")
	utf16, _ := unicode.UTF16(unicode.LittleEndian, unicode.UseBOM).NewEncoder().String(crlf)
	for _, text := range []string{crlf, "\uFEFF" + crlf, utf16} {
		if p, err := Read([]byte(text), "", nil); err != nil || describe(p) != describe(plain) {
			t.Errorf("%.20q: %v", text, err)
		}
	}
}

func TestRefusalsNameTheirLine(t *testing.T) {
	doubling := "ARG A=0123456789abcdef\n" + strings.Repeat("ARG A=$A$A\n", 40) + "FROM x"
	large := strings.Repeat("x", 60_000)
	for text, want := range map[string]string{
		"ARG A=" + large + "\nARG " + strings.Repeat("B=$A ", 1000) + "\nFROM x": "line 2: its variables expand",
		"ARG @=" + large + "\nFROM ${@//?/$@}":                                   "line 2: its variables expand",
		"":                                                                       "line 1: ",
		"RUN true":                                                               "line 1: no build stage",
		"FROM x\n\nFORM y":                                                       "line 3: unknown instruction: FORM",
		"FROM x\nRUN --mount=type=ssh true":                                      "line 2: RUN --mount=type=ssh is not supported",
		"FROM x\nRUN --network=host true":                                        "line 2: RUN --network=host",
		"FROM x\nADD git@example.com:a.git /":                                    "line 2: ADD of a git repository",
		"FROM x AS a\nONBUILD RUN --network=host true\nFROM a": "line 3: ONBUILD RUN --network=host",
		"FROM x\nRUN echo caf\xe9":                             "line 2: it is not UTF-8",
		"FROM --platform=linux/arm64 x":                        "line 1: the platform",
		"ARG B\nFROM $B":                                       "line 2: FROM names nothing",
		"# syntax=example.com/other\nFROM x":                   "line 1: the syntax",
		"FROM x AS a\nCOPY --from=b / /\nFROM a AS b":          "line 3: this stage needs itself",
		"FROM x\n" + strings.Repeat("ENV A=1\n", 1_000):        "line 481: a Dockerfile has at most",
		doubling: "expand to too much",
	} {
		if _, err := Read([]byte(text), "", nil); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%.50q: got %v, want %q", text, err, want)
		}
	}
}

func TestContexts(t *testing.T) {
	for _, c := range []struct{ name, ignore, want string }{
		{"none", "", ".git .git/x a.log docs docs/a.md docs/b.txt main.go"},
		{".dockerignore", "# note\r\n.*\r\n*.log\r\n", "docs docs/a.md docs/b.txt main.go"},
		{".dockerignore", "\uFEFF*\n!docs/*.md\n!main.go", "docs/a.md main.go"},
		{".dockerignore", "**\n!**/*.txt", "docs/b.txt"},
		{"Dockerfile.dockerignore", "/docs/\n*ignore\n.git", "a.log main.go"},
		{".dockerignore", "[", "error"},
	} {
		dir := t.TempDir()
		for _, name := range []string{".git/x", "a.log", "docs/a.md", "docs/b.txt", "main.go", c.name} {
			path := filepath.Join(dir, name)
			if err := errors.Join(os.MkdirAll(filepath.Dir(path), 0o755), os.WriteFile(path, []byte(c.ignore), 0o644), os.RemoveAll(dir+"/none")); err != nil {
				t.Fatal(err)
			}
		}
		var packed bytes.Buffer
		var names []string
		if PackContext(&packed, dir, dir+"/Dockerfile") != nil {
			names = append(names, "error")
		}
		archive := tar.NewReader(&packed)
		for h, err := archive.Next(); err == nil; h, err = archive.Next() {
			if name := filepath.Clean(h.Name); name != "." {
				names = append(names, name)
			}
		}
		if got := strings.Join(names, " "); got != c.want {
			t.Errorf("%q: got %s", c.ignore, got)
		}
	}
}

func FuzzRead(f *testing.F) {
	f.Add([]byte(sample))
	f.Add([]byte("# escape=`\nARG A=${B:-x}\nFROM ${A//x/y}\nADD a https://example.com/b /\nRUN --mount=from=0,target=$T <<A\nx\nA\n"))
	f.Fuzz(func(t *testing.T, content []byte) {
		p, err := Read(content, "", map[string]string{"B": "b"})
		if at, ok := errors.AsType[*Error](err); err != nil && (!ok || at.Line < 1) {
			t.Fatalf("%v has no line", err)
		}
		if err == nil && (len(p.Stages) == 0 || len(p.Images) == 0) {
			t.Fatal("a plan with nothing to start from")
		}
	})
}

func FuzzIgnore(f *testing.F) {
	f.Add([]byte("**/*.log\n!keep/*\n"), "keep/a.log")
	f.Fuzz(func(t *testing.T, content []byte, name string) {
		if filter, err := readIgnore(content); err == nil {
			if pack, _ := filter(name); !pack && len(content) == 0 {
				t.Fatalf("an empty file ignores %q", name)
			}
		}
	})
}
