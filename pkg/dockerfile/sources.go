package dockerfile

import (
	"path"
	"strings"
)

// Repository is a source of ADD that git fetches.
type Repository struct {
	// Ref is a branch, a tag or a commit, and Folder the part to take. Either may be empty.
	URL, Ref, Folder string
}

// ParseRepository reads URL#REF:FOLDER, and reports whether a URL is a git repository's.
func ParseRepository(source string) (Repository, bool) {
	url, fragment, _ := strings.Cut(source, "#")
	ref, folder, _ := strings.Cut(fragment, ":")
	return Repository{url, ref, folder}, strings.HasPrefix(url, "git://") || strings.HasSuffix(url, ".git")
}

// Parents is a source of COPY --parents, taken apart.
type Parents struct {
	// Fixed is the path up to its first wildcard. Under is the part of that which the copy keeps.
	Fixed, Under string
	// Pattern is all that the copy keeps. It is empty if the source has no wildcard.
	Pattern string
}

// ParseParents keeps the folders after "/./", or all of them.
func ParseParents(source string) Parents {
	pivot, kept, found := strings.Cut(source, "/./")
	if !found {
		pivot, kept = "", source
	}
	kept = path.Clean("/" + kept)[1:]
	p := Parents{Under: path.Clean(kept)}
	if wildcard := strings.IndexAny(kept, "*?["); wildcard >= 0 {
		p.Under = path.Dir(kept[:wildcard] + "x")
		p.Pattern = kept
	}
	p.Fixed = path.Join(path.Clean("/"+pivot), p.Under)
	return p
}
