package e2e

import (
	"encoding/json"
	"fmt"
	"testing"
)

func TestDoctorVerifiesAStack(t *testing.T) {
	beside(t)
	_, s := shared(t).tenant()
	var steps []struct{ Name, Status string }
	check(t, json.Unmarshal([]byte(s.ok("doctor", "--verify", "--json")), &steps))
	equal(t, "the steps", fmt.Sprint(steps),
		"[{create ok} {command ok} {egress refusal ok} {fork ok} {suspend ok} {resume ok} {delete ok}]")
	equal(t, "sandboxes left", len(s.list()), 0)

	_, cramped := shared(t).tenant("--sandboxes", "1")
	r := cramped.cli("doctor", "--verify")
	equal(t, "the status with no room to fork", r.status, 125)
	contains(t, "the step that failed", r.stdout, "failed  fork")
	contains(t, "its cause", r.stdout, "quota")
	equal(t, "sandboxes left after a failure", len(cramped.list()), 0)
}
