// Package console serves the web console. It is only files: the browser calls the
// HTTP API with the key that its user gives it.
package console

import (
	"embed"
	"io/fs"
	"net/http"
	"strings"
)

const prefix = "/console/"

//go:embed static
var static embed.FS

// policy lets no markup or script come from anywhere but these files. The terminal styles itself inline.
const policy = "default-src 'none'; script-src 'self'; style-src 'self' 'unsafe-inline'; img-src 'self'; connect-src 'self'; " +
	"base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'"

// Claims reports whether a request is for the console. At the root, only a browser's is.
func Claims(r *http.Request) bool {
	return strings.HasPrefix(r.URL.Path+"/", prefix) || r.URL.Path == "/" && strings.Contains(r.Header.Get("Accept"), "text/html")
}

// Serve answers such a request.
func Serve(w http.ResponseWriter, r *http.Request) {
	if !strings.HasPrefix(r.URL.Path, prefix) {
		http.Redirect(w, r, prefix, http.StatusFound)
		return
	}
	w.Header().Set("Content-Security-Policy", policy)
	w.Header().Set("Cross-Origin-Opener-Policy", "same-origin")
	w.Header().Set("Referrer-Policy", "no-referrer")
	w.Header().Set("X-Content-Type-Options", "nosniff")
	w.Header().Set("Cache-Control", "no-cache")
	files, _ := fs.Sub(static, "static") // The name is valid.
	http.StripPrefix(prefix, http.FileServerFS(files)).ServeHTTP(w, r)
}
