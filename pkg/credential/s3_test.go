package credential

import (
	"fmt"
	"net/http"
	"net/url"
	"strings"
	"testing"

	"github.com/airlock/airlock/pkg/api/fleetv1"
	"github.com/airlock/airlock/pkg/policy"
)

func signedRequest(service, query string) *http.Request {
	authorization := fmt.Sprintf("AWS4-HMAC-SHA256 Credential=%s/20260101/eu-1/%s/aws4_request,SignedHeaders=host;range, Signature=%064d",
		Placeholder("S3"), service, 0)
	return &http.Request{Method: "GET", URL: &url.URL{RawQuery: query}, Header: http.Header{"Authorization": {authorization}}}
}

func confined(t testing.TB) *policy.Policy {
	p, err := policy.Compile(&fleetv1.Policy{Secrets: []*fleetv1.Policy_Secret{
		{Name: "S3", Aws: true, Hosts: []string{"s3.test/bucket/team", "bucket.s3.eu.example.com/team"}},
	}})
	if err != nil {
		t.Fatal(err)
	}
	return p
}

func TestAListingCountsAsItsFolder(t *testing.T) {
	p := confined(t)
	for request, want := range map[string]string{
		"s3 s3.test /bucket list-type=2&prefix=team%2F":       "/bucket/team/",
		"s3 s3.test /bucket/ prefix=team/a+b/c&delimiter=/":   "/bucket/team/a%20b/",
		"s3 bucket.s3.eu.example.com / prefix=team/&versions": "/team/",
		// These could list, or read, more than the folder.
		"s3 s3.test /bucket prefix=team":            "",
		"s3 s3.test /bucket list-type=2":            "",
		"s3 s3.test /bucket prefix=team/&prefix=":   "",
		"s3 s3.test /bucket prefix=team/&policy":    "",
		"s3 s3.test /bucket prefix=team/;x":         "",
		"s3 s3.test /bucket prefix=team/../other/":  "",
		"s3 s3.test / prefix=bucket/team/":          "",
		"s3 bucket.s3.eu.example.com /team prefix=": "",
		"s3 elsewhere.test /bucket prefix=team/":    "",
		"execute-api s3.test /bucket prefix=team/":  "",
	} {
		words := strings.Fields(request)
		folder, ok := ListedFolder(p, policy.Target{Name: words[1], Port: 443}, signedRequest(words[0], words[3]), words[2])
		if ok != (want != "") || ok && folder != want {
			t.Errorf("%s: got %q, %t; want %q", request, folder, ok, want)
		}
	}
}

func FuzzListedFolder(f *testing.F) {
	f.Add("prefix=team%2Fa%2F&list-type=2")
	f.Add("prefix=te%61m/&marker=%zz")
	p := confined(f)
	f.Fuzz(func(t *testing.T, query string) {
		r := signedRequest("s3", query)
		_, ok := ListedFolder(p, policy.Target{Name: "s3.test", Port: 443}, r, "/bucket")
		if prefixes := r.URL.Query()["prefix"]; ok && (len(prefixes) != 1 || !strings.HasPrefix(prefixes[0], "team/")) {
			t.Fatalf("%q is taken to keep to its folder", query)
		}
	})
}

func FuzzCopySources(f *testing.F) {
	sourceOf := func(host, header string) (Access, bool) {
		r := &http.Request{URL: new(url.URL), Header: http.Header{"X-Amz-Copy-Source": {header}}}
		sources, ok := CopySources(policy.Target{Name: host, Port: 443}, r)
		if !ok {
			return Access{}, false
		}
		return sources[0], true
	}
	for request, want := range map[string]string{
		"s3.test /bucket/a%20b?versionId=1":    "s3.test/bucket/a%20b",
		"s3.test bucket%2Fa":                   "s3.test/bucket/a",
		"mine.s3.eu.example.com /other/a":      "other.s3.eu.example.com/a",
		"s3.test bucket/team/a?x/../../secret": "",
		"mine.s3.eu.example.com arn:aws:s3/a":  "",
		"s3.test bucket":                       "",
	} {
		host, header, _ := strings.Cut(request, " ")
		if source, _ := sourceOf(host, header); source.Target.Name+source.Request.Path != want {
			f.Errorf("%s: got %v, want %s", request, source, want)
		}
		f.Add(header)
	}
	secret := confined(f).Secrets[0]
	f.Fuzz(func(t *testing.T, header string) {
		source, ok := sourceOf("s3.test", header)
		decoded, _ := url.PathUnescape(versionSuffix.ReplaceAllString(header, ""))
		inside := strings.HasPrefix(strings.TrimPrefix(decoded, "/")+"/", "bucket/team/") && !strings.Contains(decoded, "/../")
		if ok && secret.Covers(source.Target, source.Request) && !inside {
			t.Fatalf("%q may be copied", header)
		}
	})
}

func FuzzSignatureOf(f *testing.F) {
	r := signedRequest("s3", "")
	if sig, _ := SignatureOf(r); fmt.Sprint(sig) != "{"+Placeholder("S3")+" eu-1 s3 [host range]}" {
		f.Errorf("got %v", sig)
	}
	f.Add(r.Header.Get("Authorization"))
	f.Fuzz(func(t *testing.T, header string) {
		sig, ok := SignatureOf(&http.Request{Header: http.Header{"Authorization": {header}}})
		if ok && (sig.Service == "" || strings.ContainsAny(sig.Region+sig.Service, "/, \r\n")) {
			t.Fatalf("%q gives %v", header, sig)
		}
	})
}

func FuzzSetParameter(f *testing.F) {
	if got := SetParameter("a=%zz;b&k%65y=old&key&c=d+e", "key", "a/b c"); got != "a=%zz;b&c=d+e&key=a%2Fb+c" {
		f.Errorf("got %s", got)
	}
	f.Add("key=1&&q=key=2&")
	f.Fuzz(func(t *testing.T, query string) {
		parsed, _ := url.ParseQuery(SetParameter(query, "key", "a&b"))
		if len(parsed) > 0 && fmt.Sprint(parsed["key"]) != "[a&b]" {
			t.Fatalf("%q gives %q", query, parsed["key"])
		}
	})
}
