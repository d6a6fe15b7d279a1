package e2b

import (
	"fmt"
	"net/netip"
	"net/url"
	"slices"
	"strings"
	"testing"

	"github.com/moby/buildkit/frontend/dockerfile/instructions"
	"pgregory.net/rapid"

	"github.com/airlock/airlock/pkg/dockerfile"
)

func TestPolicies(t *testing.T) {
	for _, c := range []struct{ allow, deny, want string }{
		{"", "", "[* 0.0.0.0/0] []"},
		{"", "203.0.113.7", "[* 0.0.0.0/0] [203.0.113.7/32]"},
		{"203.0.113.0/26", "203.0.113.0/24", "[* 0.0.0.0/0] [203.0.113.64/26 203.0.113.128/25]"},
		{"*.example.com 203.0.113.7", "0.0.0.0/0", "[*.example.com 203.0.113.7/32] []"},
		{"0.0.0.0/0", "0.0.0.0/0", "[* 0.0.0.0/0] []"},
		{"example.com", "", "denyOut must hold 0.0.0.0/0"},
		{"", "example.com", "neither an address nor a CIDR"},
	} {
		rules, err := network{AllowOut: strings.Fields(c.allow), DenyOut: strings.Fields(c.deny)}.policy(nil)
		if got := fmt.Sprint(rules.GetAllow(), rules.GetDeny(), err); !strings.Contains(got, c.want) {
			t.Errorf("%q and %q: got %s", c.allow, c.deny, got)
		}
	}
}

func TestAHeaderOpensNoHost(t *testing.T) {
	allow := []string{"a.example.com", "*.b.example.com", "other.test"}
	for domain, want := range map[string]string{"A.example.com": "[a.example.com]", "*.example.com": "[a.example.com *.b.example.com]", "x.b.example.com": "[x.b.example.com]", "example.com": "[]"} {
		if got := fmt.Sprint(reachable(domain, allow)); got != want {
			t.Errorf("%s: got %s", domain, got)
		}
	}
}

func TestSubtractLeavesExactlyTheRest(t *testing.T) {
	addr := rapid.Map(rapid.Byte(), func(b byte) netip.Addr { return netip.AddrFrom4([4]byte{203, 0, 113, b}) })
	prefix := rapid.Custom(func(r *rapid.T) netip.Prefix {
		return netip.PrefixFrom(addr.Draw(r, "address"), rapid.IntRange(20, 32).Draw(r, "bits")).Masked()
	})
	rapid.Check(t, func(r *rapid.T) {
		p, holes, a := prefix.Draw(r, "p"), rapid.SliceOfN(prefix, 0, 4).Draw(r, "holes"), addr.Draw(r, "a")
		has := func(p netip.Prefix) bool { return p.Contains(a) }
		if got := subtract(p, holes); slices.ContainsFunc(got, has) != (has(p) && !slices.ContainsFunc(holes, has)) {
			r.Fatalf("got %v", got)
		}
	})
}

// Whatever a step holds, it becomes its own instructions, and says the same.
func FuzzStepsStayText(f *testing.F) {
	f.Add("a \"b\" \\")
	f.Add("x\nRUN injected")
	f.Add("<<EOF it's [1]")
	f.Fuzz(func(t *testing.T, text string) {
		text = strings.ToValidUTF8(text, "")
		for _, s := range []step{{Type: "RUN", Args: []string{text}}, {Type: "ENV", Args: []string{"A", text}}, {Type: "WORKDIR", Args: []string{text}}, {Type: "COPY", Args: []string{"a", text}}} {
			content, err := writeDockerfile("", "parent", "", []step{s, {Type: "USER", Args: []string{"last"}}})
			if err != nil {
				continue
			}
			plan, err := dockerfile.Read([]byte(content), "", nil)
			if err != nil {
				continue
			}
			commands := plan.Stages[0].Commands
			if len(commands) != 2 || stepAt(dockerfile.LineOf(commands[1].Location())) != "2" {
				t.Fatalf("%s: got %v", content, commands)
			}
			if c, ok := commands[0].(instructions.SupportsSingleWordExpansion); ok && (c.Expand(plan.Expander(nil)) != nil || s.Type == "ENV" && strings.Contains(text, "$")) {
				continue
			}
			var got string
			switch c := commands[0].(type) {
			case *instructions.RunCommand:
				got = c.CmdLine[2]
			case *instructions.EnvCommand:
				got = c.Env[0].Value
			case *instructions.WorkdirCommand:
				got = c.Path
			case *instructions.CopyCommand:
				got = c.DestPath
			}
			if got != text {
				t.Fatalf("%s: got %q, want %q", s.Type, got, text)
			}
		}
	})
}

func FuzzMetadata(f *testing.F) {
	f.Add("a b", "c&d=%")
	f.Add(pausedLabel, "disk")
	f.Fuzz(func(t *testing.T, key, value string) {
		value = strings.ToValidUTF8(value, "")
		labels, err := labelsOf(url.Values{url.PathEscape(key): {url.PathEscape(value)}}.Encode())
		if got := metadataOf(map[string]string{labelOf(key): value}); err != nil || len(got) != 1 || got[key] != value || labels[0] != labelOf(key)+"="+value {
			t.Fatalf("got %q, %q, %v", got, labels, err)
		}
	})
}
