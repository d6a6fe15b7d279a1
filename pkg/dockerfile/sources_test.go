package dockerfile

import (
	"path"
	"slices"
	"strings"
	"testing"
)

func TestParseRepository(t *testing.T) {
	for source, want := range map[string]Repository{
		"https://example.com/a.git":           {URL: "https://example.com/a.git"},
		"https://example.com/a.git#v1":        {"https://example.com/a.git", "v1", ""},
		"https://example.com/a.git#:docs":     {"https://example.com/a.git", "", "docs"},
		"git://example.com:9418/a#main:b/c:d": {"git://example.com:9418/a", "main", "b/c:d"},
	} {
		if got, ok := ParseRepository(source); !ok || got != want {
			t.Errorf("%s: got %+v, %v; want %+v", source, got, ok, want)
		}
	}
	for _, source := range []string{"https://example.com/a.tar", "https://example.com/a#b.git", "https://example.com/a.git/x"} {
		if _, ok := ParseRepository(source); ok {
			t.Errorf("%s was taken for a repository", source)
		}
	}
}

func TestParseParents(t *testing.T) {
	for source, want := range map[string]Parents{
		"a/b.txt":       {"/a/b.txt", "a/b.txt", ""},
		"./x/./y/b.txt": {"/x/y/b.txt", "y/b.txt", ""},
		"a/b*/c":        {"/a", "a", "a/b*/c"},
		"x/./**/go.mod": {"/x", ".", "**/go.mod"},
		"../../a":       {"/a", "a", ""},
	} {
		if got := ParseParents(source); got != want {
			t.Errorf("%s: got %+v, want %+v", source, got, want)
		}
	}
}

// Whatever a source says, the copy stays below its destination.
func FuzzSources(f *testing.F) {
	f.Add("a/./../b*/c")
	f.Add("https://example.com/a.git#main:docs")
	f.Fuzz(func(t *testing.T, source string) {
		p := ParseParents(source)
		if path.IsAbs(p.Under) || slices.Contains(strings.Split(p.Under, "/"), "..") || p.Fixed != path.Join("/", p.Fixed) {
			t.Errorf("%q gives %+v", source, p)
		}
		if r, _ := ParseRepository(source); !strings.HasPrefix(source, r.URL) || strings.Contains(r.Ref, ":") {
			t.Errorf("%q gives %+v", source, r)
		}
	})
}

func FuzzReadTriggers(f *testing.F) {
	for _, text := range []string{"COPY . /app", "RUN <<END\ntrue\nEND", "ONBUILD RUN true", "FROM base", "RUN a\nRUN b", ""} {
		f.Add(text)
	}
	f.Fuzz(func(t *testing.T, text string) {
		commands, err := ReadTriggers([]string{text})
		if err != nil {
			return
		}
		if len(commands) != 1 || slices.Contains([]string{"ONBUILD", "FROM"}, strings.ToUpper(commands[0].Name())) {
			t.Errorf("%q gives %v", text, commands)
		}
	})
}
