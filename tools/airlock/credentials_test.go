package main

import (
	"fmt"
	"strings"
	"testing"
)

func FuzzCredentials(f *testing.F) {
	for text, want := range map[string]string{
		`{"access_key_id": "id", "secret_access_key": "hush"}`:                                                      "id hush  <nil>",
		"{\r\n\"Version\": 1,\r\n\"AccessKeyId\": \" id\", \"SecretAccessKey\": \"hush\", \"SessionToken\": \"s\"}": "id hush s <nil>",
		`{"Credentials": {"AccessKeyId": "id"}}`:                                                                    `lacks "access_key_id", at the top`,
		`{"access_key_id": 7, "secret_access_key": "hush"}`:                                                         "must be text",
		`{"access_key_id": "a", "AccessKeyId": "b"}`:                                                                "two spellings",
		"{\n\"secret_access_key\": hush}":                                                                           "not JSON in UTF-8 (line 2)",
		`"hush"`:                                                                                                    "not a JSON object",
	} {
		c, err := parseAWS(text)
		got := fmt.Sprintln(c.GetAccessKeyId(), c.GetSecretAccessKey(), c.GetSessionToken(), err)
		if !strings.Contains(got, want) {
			f.Errorf("%s: got %s, want %s", text, got, want)
		}
		f.Add(text)
	}
	f.Fuzz(func(t *testing.T, text string) {
		c, err := parseOAuth2(text, "https://a.test")
		if err == nil && c.ClientId == "" || err != nil && !strings.HasPrefix(err.Error(), "standard input") {
			t.Fatalf("%q gives %v, %v", text, c, err)
		}
	})
}
