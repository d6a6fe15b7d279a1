package e2e

import (
	"bytes"
	"crypto/sha256"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httputil"
	"net/url"
	"os"
	"os/exec"
	"strings"
	"testing"
	"time"

	"github.com/aws/aws-sdk-go-v2/aws"
	v4 "github.com/aws/aws-sdk-go-v2/aws/signer/v4"

	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/credential"
	"github.com/airlock/airlock/pkg/testenv"
)

const (
	awsKeyID = "AKIAREALKEYID"
	awsKeys  = `{"access_key_id": "` + awsKeyID + `", "secret_access_key": "the-real-secret-key"}`
)

// answerIfSigned checks a signature from the wire as AWS does, and then says what it has received.
func answerIfSigned(w http.ResponseWriter, r *http.Request) {
	body, _ := io.ReadAll(r.Body)
	sig, _ := credential.SignatureOf(r)
	hash := r.Header.Get("X-Amz-Content-Sha256")
	if hash == "" {
		hash = fmt.Sprintf("%x", sha256.Sum256(body))
	}
	again := &http.Request{Method: r.Method, Host: r.Host, URL: r.URL, Header: http.Header{}}
	for _, name := range sig.Headers {
		if name == "content-length" {
			again.ContentLength = r.ContentLength
		} else if name != "host" {
			again.Header[http.CanonicalHeaderKey(name)] = r.Header.Values(name)
		}
	}
	at, _ := time.Parse("20060102T150405Z", r.Header.Get("X-Amz-Date"))
	signer := v4.NewSigner(func(o *v4.SignerOptions) { o.DisableURIPathEscaping = sig.Service == "s3" })
	keys := aws.Credentials{AccessKeyID: awsKeyID, SecretAccessKey: "the-real-secret-key"}
	if err := signer.SignHTTP(r.Context(), keys, again, hash, sig.Service, sig.Region, at); err != nil ||
		again.Header.Get("Authorization") != r.Header.Get("Authorization") {
		http.Error(w, "SignatureDoesNotMatch", http.StatusUnauthorized)
		return
	}
	fmt.Fprintf(w, "%s %s %q", sig.Region, sig.Service, body)
}

func TestAWSRequestsAreSignedAgain(t *testing.T) {
	h := startHosts(t)
	h.HandleFunc("/", answerIfSigned)
	_, s := shared(t).tenant()
	s.setSecret("AWS", awsKeys, "--aws", "--host", "GET,PUT s3.test/bucket/team", "--host", "*.aws.test")
	b := s.own(&airlockv1.Sandbox{Id: s.ok("create", "--secret", "AWS")})
	const signed = `curl -s -u "$AWS_ACCESS_KEY_ID:$AWS_SECRET_ACCESS_KEY" --aws-sigv4 aws:amz:eu-1:`
	const chunks = `printf '5;chunk-signature=0\r\nhello\r\n0;chunk-signature=0\r\n\r\n' | `
	for script, want := range map[string]string{
		signed + `s3 -X PUT -d hello 'https://s3.test/bucket/team/a%20b+c?x-id=PutObject'`:         `eu-1 s3 "hello"`,
		signed + `s3 -H 'Range: bytes=500-600' https://s3.test/bucket/team/a`:                      `eu-1 s3 ""`,
		signed + `s3 'https://s3.test/bucket?list-type=2&prefix=team%2F'`:                          `eu-1 s3 ""`,
		signed + `s3 -X PUT -H 'X-Amz-Copy-Source: /bucket/team/a' https://s3.test/bucket/team/b`:  `eu-1 s3 ""`,
		signed + `bedrock --json '{}' 'https://bedrock.aws.test/model/a%3A1/invoke'`:               `eu-1 bedrock "{}"`,
		signed + `s3 https://s3.test/bucket/other/a`:                                               "no rule allows",
		signed + `s3 -X DELETE https://s3.test/bucket/team/a`:                                      "no rule allows",
		signed + `s3 'https://s3.test/bucket?list-type=2&prefix=team'`:                             "no rule allows",
		signed + `s3 -X PUT -H 'X-Amz-Copy-Source: /bucket/other/a' https://s3.test/bucket/team/b`: "may not be read",
		signed + `s3 -X PUT 'https://s3.test/bucket/team/b?x-amz-copy-source=bucket/other'`:        "cannot be checked",
		signed + `s3 'https://s3.test/bucket/team/a?list-type=2'`:                                  "the whole bucket",
		signed + `sts -X PUT -d Action=AssumeRole https://s3.test/bucket/team/a`:                   "can hand out new keys",
		signed + `sts -d Action=GetSessionToken https://sts.aws.test/`:                             "can hand out new keys",
		`curl -s -H "Authorization: Bearer $AWS" https://s3.test/bucket/team/a`:                    "only for requests that are signed",
		chunks + signed + `s3 -X PUT --data-binary @- -H 'X-Amz-Decoded-Content-Length: 5' ` +
			`-H 'X-Amz-Content-Sha256: STREAMING-AWS4-HMAC-SHA256-PAYLOAD' https://s3.test/bucket/team/c`: `eu-1 s3 "hello"`,
	} {
		contains(t, script, b.sh(script), want)
		equal(t, "requests that arrived of "+script, len(h.take()), strings.Count(want, "eu-1"))
	}

	own := s.own(&airlockv1.Sandbox{Id: s.ok("create", "--secret", "AWS", "--env", "AWS_ACCESS_KEY_ID=mine")})
	own.want("echo $AWS_ACCESS_KEY_ID", "mine")
	b.ok("update", b.Id, "--secret", "")
	b.want("echo ${AWS_ACCESS_KEY_ID-gone}", "gone")
}

// serveS3 puts a real S3 server, which checks signatures, behind the mock hosts.
func (h *hosts) serveS3(s *stack) {
	t, dir := h.t, h.t.TempDir()
	weed := inTestBin(t, "s3/bin/weed")
	if _, err := os.Stat(weed); err != nil {
		t.Skip("it needs SeaweedFS and rclone, which `make test-full` installs if it finds micromamba")
	}
	check(t, os.WriteFile(dir+"/s3.json", []byte(`{"identities": [{"name": "a", "actions": ["Admin", "Read", "Write", "List"],
		"credentials": [{"accessKey": "`+awsKeyID+`", "secretKey": "the-real-secret-key"}]}]}`), 0o600))
	server := exec.Command(weed, "server", "-dir=.", "-ip=127.0.0.1", "-volume.port=8081", "-volume.max=20",
		"-master.volumeSizeLimitMB=256", "-s3", "-s3.config=s3.json", "-s3.iam=false", "-s3.port.iceberg=0")
	server.Dir = dir
	check(t, server.Start())
	t.Cleanup(func() {
		_ = server.Process.Kill()
		_ = server.Wait()
	})
	eventually(t, "the S3 server listens", func() bool {
		conn, err := net.Dial("tcp4", "127.0.0.1:8333")
		return err == nil && conn.Close() == nil
	})
	shell := exec.CommandContext(s.ctx, weed, "shell", "-master=127.0.0.1:9333")
	shell.Stdin = strings.NewReader("s3.bucket.create -name bucket\n")
	contains(t, "the bucket", finish(t, shell).stdout, "created bucket")
	h.Handle("/", &httputil.ReverseProxy{Rewrite: func(r *httputil.ProxyRequest) {
		r.Out.URL = &url.URL{Scheme: "http", Host: "127.0.0.1:8333", Path: r.In.URL.Path, RawPath: r.In.URL.RawPath, RawQuery: r.In.URL.RawQuery}
	}})
}

func TestS3Clients(t *testing.T) {
	testenv.NeedFull(t)
	_, s := shared(t).tenant()
	h := startHosts(t)
	h.serveS3(s)
	s.setSecret("S3", awsKeys, "--aws", "--host", "s3.test/bucket/team")
	b := s.own(&airlockv1.Sandbox{Id: s.ok("create", "--secret", "S3", "--memory", "1G",
		"--env", "AWS_ENDPOINT_URL=https://s3.test", "--env", "AWS_DEFAULT_REGION=us-east-1")})
	b.ok("cp", inTestBin(t, "s3/bin/rclone"), b.Id+":/usr/local/bin/")
	b.ok("cp", inTestBin(t, "s3/python"), b.Id+":/python")
	data := must(io.ReadAll(noise(3, 12<<20)))(t)
	b.put("/root/data", string(data))
	sum := hashOf(t, bytes.NewReader(data))
	const setUp = "set -eo pipefail; export PYTHONPATH=/python; aws() { python3 -m awscli \"$@\"; }; sum() { sha256sum | cut -c-64; }\n"
	inParts := func(client string) {
		var parts, ranges int
		for _, r := range h.take() {
			parts += len(r.URL.Query()["partNumber"])
			ranges += len(r.Header["Range"])
		}
		equal(t, client+" sent parts and asked for ranges", parts > 1 && ranges > 0, true)
	}

	b.want(setUp+`python3 - <<'E'
import boto3, botocore.exceptions, hashlib
s3 = boto3.client("s3")
s3.upload_file("data", "bucket", "team/boto é+1")
s3.download_file("bucket", "team/boto é+1", "back")
print(hashlib.file_digest(open("back", "rb"), "sha256").hexdigest())
s3.put_object(Bucket="bucket", Key="team/small", Body=b"0123456789")
print(s3.get_object(Bucket="bucket", Key="team/small", Range="bytes=2-4")["Body"].read())
s3.copy_object(Bucket="bucket", Key="team/copy", CopySource="bucket/team/small")
print([o["Key"] for o in s3.list_objects_v2(Bucket="bucket", Prefix="team/")["Contents"]])
for refused in (lambda: s3.put_object(Bucket="bucket", Key="other", Body=b""), lambda: s3.list_objects_v2(Bucket="bucket"),
        lambda: s3.copy_object(Bucket="bucket", Key="team/x", CopySource="bucket/other")):
    try: refused()
    except botocore.exceptions.ClientError as e: print(e.response["ResponseMetadata"]["HTTPStatusCode"])
E`, sum+"\nb'234'\n['team/boto é+1', 'team/copy', 'team/small']\n403\n403\n403")
	inParts("boto3")

	b.want(setUp+"cat data | aws s3 cp - s3://bucket/team/cli; aws s3 cp s3://bucket/team/cli - | sum", sum)
	inParts("the AWS CLI")

	// As docs/secrets.md has it.
	const remote = `export RCLONE_CONFIG=/dev/null RCLONE_CONFIG_S3_TYPE=s3 RCLONE_CONFIG_S3_PROVIDER=Other \
		RCLONE_CONFIG_S3_ENDPOINT=https://s3.test RCLONE_CONFIG_S3_ENV_AUTH=true RCLONE_CONFIG_S3_NO_CHECK_BUCKET=true` + "\n"
	b.want(setUp+remote+`cat data | rclone rcat s3:bucket/team/streamed; rclone cat s3:bucket/team/streamed | sum
		rclone cat --offset 2 --count 3 s3:bucket/team/small`, sum+"\n234")
	inParts("rclone")
	b.want(setUp+remote+`mkdir /mnt/team; rclone mount s3:bucket/team /mnt/team --vfs-cache-mode writes --daemon >/dev/null 2>&1
		sum </mnt/team/cli; echo written >/mnt/team/new; rm /mnt/team/copy
		until rclone cat s3:bucket/team/new | grep written; do sleep 1; done; ls /mnt/team; fusermount3 -u /mnt/team`,
		sum+"\nwritten\nboto é+1\ncli\nnew\nsmall\nstreamed")
}
