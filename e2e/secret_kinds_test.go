package e2e

import (
	"bytes"
	"compress/gzip"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/credential"
	"github.com/airlock/airlock/pkg/mocknet"
)

// useOtherKinds has a sandbox use a secret of each other kind. All that is secret in them
// has value in it, so that a search for that finds them too.
func useOtherKinds(b *box, h *hosts) {
	h.HandleFunc("/token", func(w http.ResponseWriter, _ *http.Request) {
		w.Header().Set("Content-Type", "application/json")
		fmt.Fprintf(w, `{"access_token": "a%s", "refresh_token": "r%[1]s"}`, value)
	})
	h.HandleFunc("/everything", func(w http.ResponseWriter, r *http.Request) {
		fmt.Fprint(w, r.Header, r.URL.Query(), r.URL)
	})
	b.setSecret("K_OAUTH", fmt.Sprintf(`{"client_id": "me", "client_secret": "c%s", "refresh_token": "first%[1]s"}`, value),
		"--host", "oauth.test", "--oauth2", "https://login.test/token", "--header", "X-Token: {}")
	b.setSecret("K_AWS", fmt.Sprintf(`{"access_key_id": "AKIAEXAMPLE", "secret_access_key": "k%s", "session_token": "s%[1]s"}`, value),
		"--host", "aws.test", "--aws")
	b.setSecret("K_QUERY", value, "--host", "query.test", "--query", "key")
	b.ok("update", b.Id, "--secret", "KEY=WHOLE", "--secret", "K_OAUTH", "--secret", "K_AWS", "--secret", "K_QUERY")
	echoes := b.sh(`curl -sf --aws-sigv4 aws:amz:eu-1:s3 -u "$AWS_ACCESS_KEY_ID:x" https://{aws,oauth,query}.test/everything`)
	for _, masked := range []string{"X-Token:[*" + stars, "X-Amz-Security-Token:[*" + stars, "key:[" + stars, "?key=" + stars,
		"Credential=***********/", "Signature=" + strings.Repeat("*", 64)} {
		contains(b.t, "the echoes", echoes, masked)
	}
}

func TestOAuth2(t *testing.T) {
	h := startHosts(t)
	var issued atomic.Int32
	var revoked atomic.Bool
	h.HandleFunc("/token", func(w http.ResponseWriter, r *http.Request) {
		w.Header().Set("Content-Type", "application/json")
		if _, password, _ := r.BasicAuth(); revoked.Load() || password != "client-secret" ||
			r.PostFormValue("refresh_token") != fmt.Sprint("refresh-", issued.Load()) {
			w.WriteHeader(http.StatusBadRequest)
			fmt.Fprint(w, `{"error": "invalid_grant", "error_description": "The user has left."}`)
			return
		}
		fmt.Fprintf(w, `{"access_token": "access-%d", "refresh_token": "refresh-%[1]d", "expires_in": 1}`, issued.Add(1))
	})
	h.Handle("/moved", http.RedirectHandler("https://login.test/token", http.StatusTemporaryRedirect))
	h.HandleFunc("/me", func(w http.ResponseWriter, r *http.Request) {
		fmt.Fprint(w, r.Header.Get("Authorization") == fmt.Sprint("Bearer access-", issued.Load()), " ", r.Header.Get("Authorization"))
	})
	operator := shared(t)
	_, s := operator.tenant()
	const client = "\uFEFF{\r\n\"client_id\": \"me\", \"client_secret\": \"client-secret\", \"refresh_token\": \"refresh-0\"}"
	s.setSecret("CRM", client, "--host", "api.test", "--oauth2", "https://login.test/token")
	b := s.own(&airlockv1.Sandbox{Id: s.ok("create", "--secret", "CRM")})
	const call = `curl -s -H "Authorization: Bearer $CRM" https://api.test/me`
	b.want(call, "true Bearer ********")
	b.wantCurl("https://login.test/token", noSuchHost)

	operator.ok("secret", "rotate-master-key")
	eventually(t, "the token has been renewed twice", func() bool {
		contains(t, "a call", b.sh(call), "true Bearer ********")
		return issued.Load() >= 3 || t.Failed()
	})
	revoked.Store(true)
	const cause = "the provider answered 400 invalid_grant: The user has left."
	eventually(t, "the guest is told of the refusal", func() bool { return strings.Contains(b.sh(call), cause) })
	contains(t, "the listing", s.ok("secret", "ls"), cause)
	b.logLines(cause)

	for tokenURL, words := range map[string]string{
		"https://closed.test/token":   "its address is private",
		"https://impostor.test/token": "certificate",
		"https://login.test/moved":    "the provider answered 307",
	} {
		s.setSecret("CRM", client, "--host", "api.test", "--oauth2", tokenURL)
		contains(t, tokenURL, b.sh(call), words)
	}
	h.neverConnectedAt(mocknet.Closed)
	for tokenURL, words := range map[string]string{
		"http://login.test/token": "https://", "https://" + mocknet.Closed: "private", "https://u:p@login.test": "password",
	} {
		body := `{"hosts": ["api.test"], "oauth2": {"client_id": "me", "client_secret": "long enough", "token_url": "` + tokenURL + `"}}`
		contains(t, tokenURL, s.http("PUT", "/v1/secrets/BAD", body).body, words)
	}
}

func TestSecretInAQuery(t *testing.T) {
	h := startHosts(t)
	h.HandleFunc("/login", func(w http.ResponseWriter, r *http.Request) {
		http.Redirect(w, r, "/in?next="+url.QueryEscape(r.RequestURI), http.StatusFound)
	})
	_, s := shared(t).tenant()
	s.setSecret("MAPS", value, "--host", "maps.test", "--query", "key")
	b := s.own(&airlockv1.Sandbox{Id: s.ok("create", "--secret", "MAPS", "--allow", "elsewhere.test")})
	b.sh(`curl -sf "https://maps.test/a?key=$MAPS&q=$MAPS" https://maps.test/b "https://elsewhere.test/?key=$MAPS"`)
	placeholder, key := credential.Placeholder("MAPS"), "key="+url.QueryEscape(value)
	h.received("GET maps.test/a?q="+placeholder+"&"+key, "GET maps.test/b?"+key, "GET elsewhere.test/?key="+placeholder)
	redirect := b.sh("curl -si https://maps.test/login")
	contains(t, "a redirect", redirect, "key%3D"+stars)
	equal(t, "it shows the value", strings.Contains(redirect+b.logLines("/login"), value[3:11]), false)
}

func TestRangesWithASecret(t *testing.T) {
	h := startHosts(t)
	model := must(io.ReadAll(noise(7, scaled(8<<20))))(t)
	h.HandleFunc("/model", func(w http.ResponseWriter, r *http.Request) {
		http.ServeContent(w, r, "", time.Time{}, bytes.NewReader(model))
	})
	h.HandleFunc("/echo", func(w http.ResponseWriter, r *http.Request) {
		padding := strings.Repeat(".", 1000)
		http.ServeContent(w, r, "", time.Time{}, strings.NewReader(padding+r.Header.Get("X-Key")+padding))
	})
	var packed bytes.Buffer
	zipped := gzip.NewWriter(&packed)
	must(io.WriteString(zipped, "the whole"))(t)
	check(t, zipped.Close())
	h.HandleFunc("/packed", func(w http.ResponseWriter, r *http.Request) {
		w.Header().Set("Content-Encoding", "gzip")
		http.ServeContent(w, r, "a.txt", time.Time{}, bytes.NewReader(packed.Bytes()))
	})
	_, s := shared(t).tenant()
	s.setSecret("HUB", value, "--host", "hub.test", "--header", "X-Key: {}")
	b := s.own(&airlockv1.Sandbox{Id: s.ok("create", "--secret", "HUB")})
	b.want(`curl -sf -r 0-99999 -o m https://hub.test/model; curl -sf -C - -o m -w '%{http_code} ' https://hub.test/model; sha256sum <m`,
		"206 "+hashOf(t, bytes.NewReader(model))+"  -")
	b.wantCurl(fmt.Sprintf("-r %d- https://hub.test/model", len(model)), "416")

	_, client := b.inside()
	piece := func(path string, first, last int) string {
		r := must(http.NewRequestWithContext(b.ctx, "GET", "https://hub.test"+path, nil))(t)
		r.Header.Set("Range", fmt.Sprintf("bytes=%d-%d", first, last))
		resp := must(client.Do(r))(t)
		defer resp.Body.Close()
		return string(must(io.ReadAll(resp.Body))(t))
	}
	byteByByte := func() (text string) {
		for i := range len(value) + 2 {
			text += piece("/echo", 999+i, 999+i)
		}
		return text
	}
	equal(t, "an echo, byte by byte", byteByByte(), "."+stars+".")
	equal(t, "a piece of gzip", piece("/packed", 5, 9), "the whole")

	s.setSecret("HUB", value, "--host", "hub.test", "--header", "X-Key: {}", "--unchecked-ranges")
	equal(t, "that piece, by the owner's choice", piece("/packed", 5, 9), packed.String()[5:10])
	equal(t, "what that choice gives up", byteByByte(), "."+value+".")
}
