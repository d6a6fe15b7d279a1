package credential

import (
	"net/http"
	"net/url"
	"regexp"
	"slices"
	"strings"

	"github.com/airlock/airlock/pkg/policy"
)

// bucketHost matches the names that have a bucket in front, at the stores that are known to use them.
// Any other host is taken to have the bucket first in its paths.
var bucketHost = regexp.MustCompile(
	`^(.+)\.(s3[.-].+\..+|storage\.googleapis\.com|[^.]+\.r2\.cloudflarestorage\.com|[^.]+\.digitaloceanspaces\.com)$`)

// listingParameters are all that a listing of objects, versions or uploads has.
var listingParameters = []string{
	"list-type", "prefix", "delimiter", "max-keys", "marker", "continuation-token", "start-after", "encoding-type",
	"fetch-owner", "x-id", "versions", "uploads", "key-marker", "version-id-marker", "upload-id-marker", "max-uploads",
}

// ListedFolder is the path of the folder to which an S3 listing keeps, so that rules on paths can allow
// it. It holds only for a request that is signed for one of the sandbox's secrets, to one of its hosts.
func ListedFolder(p *policy.Policy, t policy.Target, r *http.Request, path string) (folder string, ok bool) {
	if r.Method != http.MethodGet || !slices.ContainsFunc(p.Secrets, func(s policy.Secret) bool { return signedFor(r, s) }) {
		return "", false
	}
	bucket := strings.TrimSuffix(path, "/")
	bucketSegments := 1
	if bucketHost.MatchString(t.Name) {
		bucketSegments = 0
	}
	prefix, isListing := listingPrefix(r.URL.RawQuery)
	if sig, _ := SignatureOf(r); sig.Service != "s3" || !isListing || strings.Count(bucket, "/") != bucketSegments {
		return "", false
	}
	// The prefix "a/b" also lists "a/bc", so only its whole segments count.
	folder = bucket + "/" + escapeKey(prefix[:strings.LastIndex(prefix, "/")+1])
	listing := policy.Request{Method: http.MethodGet, Path: folder}
	return folder, slices.ContainsFunc(p.Secrets, func(s policy.Secret) bool {
		return signedFor(r, s) && s.Covers(t, listing)
	})
}

func listingPrefix(rawQuery string) (prefix string, ok bool) {
	query, err := url.ParseQuery(rawQuery)
	if err != nil {
		return "", false
	}
	for name, values := range query {
		if len(values) != 1 || !slices.Contains(listingParameters, name) {
			return "", false
		}
	}
	return query.Get("prefix"), query.Has("prefix")
}

func escapeKey(key string) string { return (&url.URL{Path: key}).EscapedPath() }

// Access is something that an S3 request does beyond what its own path says.
type Access struct {
	Target  policy.Target
	Request policy.Request
}

var versionSuffix = regexp.MustCompile(`\?versionId=[A-Za-z0-9._%+=-]*$`)

// CopySources lists the objects that a request would copy, each as the GET that would read it.
// It fails for a source that it cannot be sure of.
func CopySources(t policy.Target, r *http.Request) (sources []Access, ok bool) {
	for name := range r.URL.Query() {
		if strings.HasSuffix(strings.ToLower(name), "-source") {
			return nil, false
		}
	}
	for name, values := range r.Header {
		name = strings.ToLower(strings.ReplaceAll(name, "_", "-"))
		if strings.HasSuffix(name, "-rename-source") {
			return nil, false
		}
		if !strings.HasSuffix(name, "-copy-source") {
			continue
		}
		for _, value := range values {
			source, ok := copySource(t, value)
			if !ok {
				return nil, false
			}
			sources = append(sources, source)
		}
	}
	return sources, true
}

func copySource(t policy.Target, text string) (source Access, ok bool) {
	text = versionSuffix.ReplaceAllString(text, "")
	object, err := url.PathUnescape(text)
	if err != nil || strings.ContainsAny(text, "?#") {
		return source, false
	}
	bucket, key, _ := strings.Cut(strings.TrimPrefix(object, "/"), "/")
	path := "/" + bucket + "/" + key
	if m := bucketHost.FindStringSubmatch(t.Name); m != nil {
		path = "/" + key
		if t.Name, ok = policy.Name(bucket + "." + m[2]); !ok {
			return source, false
		}
	}
	return Access{t, policy.Request{Method: http.MethodGet, Path: escapeKey(path)}}, key != ""
}

// objectParameters are those of the calls that act on one object, beside the ones that start with "response-".
var objectParameters = []string{
	"x-id", "versionId", "partNumber", "uploadId", "max-parts", "part-number-marker",
	"acl", "attributes", "legal-hold", "restore", "retention", "select", "select-type", "tagging",
}

// BucketAccess reports whether a store might take an S3 request for one on its whole bucket.
// Some do so for a bucket's parameter, such as "delete", whatever key follows in the path.
func BucketAccess(t policy.Target, r *http.Request, path string) (Access, bool) {
	query, err := url.ParseQuery(r.URL.RawQuery)
	// With this header, MinIO unpacks an archive into the bucket.
	onBucket := err != nil || r.Header.Get("X-Amz-Meta-Snowball-Auto-Extract") != ""
	for name := range query {
		startsUpload := name == "uploads" && r.Method == http.MethodPost
		onObject := slices.Contains(objectParameters, name) || strings.HasPrefix(name, "response-") || startsUpload
		onBucket = onBucket || !onObject
	}
	bucket, _, _ := strings.Cut(strings.TrimPrefix(path, "/"), "/")
	if bucketHost.MatchString(t.Name) {
		bucket = ""
	}
	return Access{t, policy.Request{Method: r.Method, Path: "/" + bucket}}, onBucket
}
