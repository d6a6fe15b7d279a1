package e2e

import (
	"strings"
	"testing"

	"github.com/modelcontextprotocol/go-sdk/mcp"

	"github.com/airlock/airlock/pkg/api/airlockv1"
)

type model struct {
	*stack
	*mcp.ClientSession
}

func (s *stack) model(flags ...string) model {
	transport := &mcp.CommandTransport{Command: s.Command(s.ctx, append([]string{"mcp"}, flags...)...)}
	session := must(mcp.NewClient(&mcp.Implementation{Name: "test"}, nil).Connect(s.ctx, transport, nil))(s.t)
	s.t.Cleanup(func() { session.Close() })
	return model{s, session}
}

// call takes pairs of an argument and its value. A failure starts with "error: ".
func (m model) call(tool string, pairs ...any) string {
	m.t.Helper()
	arguments := map[string]any{}
	for ; len(pairs) > 0; pairs = pairs[2:] {
		arguments[pairs[0].(string)] = pairs[1]
	}
	result, err := m.CallTool(m.ctx, &mcp.CallToolParams{Name: tool, Arguments: arguments})
	if err != nil {
		return "error: " + err.Error()
	}
	return map[bool]string{true: "error: "}[result.IsError] + result.Content[0].(*mcp.TextContent).Text
}

func TestMCP(t *testing.T) {
	h := startHosts(t)
	_, s := shared(t).tenant()
	s.setSecret("TOKEN", value, "--host", "api.test")
	flags := []string{"--allow", "docs.test", "--secret", "TOKEN", "--max-sandboxes", "3"}
	m := s.model(flags...)
	tools := must(m.ListTools(s.ctx, nil))(t).Tools
	equal(t, "tools", len(tools), 10)
	contains(t, "the description of "+tools[0].Name, tools[0].Description, "can reach docs.test, and the hosts of the credentials in the variables TOKEN")

	id := m.call("create_sandbox")
	run := func(id, command string) string { return m.call("exec", "sandbox", id, "command", command) }
	equal(t, "a command", run(id, `curl -s -H "Authorization: $TOKEN" https://api.test/; exit 3`), "Exit code 3.\nhello from api.test")
	equal(t, "what the host got", h.header("Authorization"), value)
	contains(t, "a refusal", run(id, "curl -s https://denied.test/"), `refused "denied.test"`)
	contains(t, "a timeout", m.call("exec", "sandbox", id, "command", "sleep 100", "timeout_seconds", 1), "killed after 1 seconds")
	long := run(id, "seq 100000")
	equal(t, "long output", len(long) < 17_000 && strings.Contains(long, "\n1\n2\n") && strings.HasSuffix(long, "\n100000\n"), true)

	m.call("write_file", "sandbox", id, "path", "d/text", "content", strings.Repeat("€", 6000))
	equal(t, "a file's start", m.call("read_file", "sandbox", id, "path", "d/text"), strings.Repeat("€", 5461)+"\n[The file has 18000 bytes; read on with offset 16383.]")
	equal(t, "its rest", m.call("read_file", "sandbox", id, "path", "d/text", "offset", 16383), strings.Repeat("€", 539))
	equal(t, "its folder", m.call("read_file", "sandbox", id, "path", "d"), "text\n")
	contains(t, "a program", m.call("read_file", "sandbox", id, "path", "/bin/true"), "error: that is a binary file")

	snapshot := m.call("snapshot", "sandbox", id)
	run(id, "mv d moved")
	child, restored := m.call("fork", "sandbox", id), m.call("create_sandbox", "snapshot", snapshot)
	equal(t, "the copies", run(child, "ls")+run(restored, "ls"), "Exit code 0.\nmoved\nExit code 0.\nd\n")
	contains(t, "one too many", m.call("create_sandbox"), "error: you have 3 sandboxes")

	wider := s.allowing([]string{"*"})
	contains(t, "asking for more", m.call("create_sandbox", "allow", []string{"*"}), "additional properties")
	for _, got := range []string{run(wider.Id, "true"), m.call("fork", "sandbox", wider.Id), m.call("delete", "id", wider.Id), m.call("create_sandbox", "snapshot", wider.snapshot().Id)} {
		contains(t, "what is not the model's", got, "error: you have no")
	}
	contains(t, "after a restart", s.model(flags...).call("list_sandboxes"), id)
	contains(t, "under a narrower offer", s.model().call("exec", "sandbox", id, "command", "true"), "error: you have no")
	for _, name := range []string{id, child, restored, snapshot} {
		equal(t, "deleting", m.call("delete", "id", name), "Deleted.")
	}
	equal(t, "sandboxes left", len(must(s.Client.ListSandboxes(s.ctx, &airlockv1.ListSandboxesRequest{}))(t).Sandboxes), 1)
	h.received()
}

func TestMCPHasNamesDiffAndRestart(t *testing.T) {
	beside(t)
	_, s := shared(t).tenant()
	s.create(&airlockv1.CreateSandboxRequest{Name: "users-own"})
	m := s.model()
	id := m.call("create_sandbox", "name", "scratch")
	contains(t, "the list", m.call("list_sandboxes"), id+" (scratch)")
	equal(t, "no changes", m.call("diff", "sandbox", "scratch"), "Nothing has changed.")
	m.call("write_file", "sandbox", "scratch", "path", "/made", "content", "x")
	equal(t, "a restart", m.call("restart", "sandbox", "scratch"), "Restarted.")
	equal(t, "its changes", m.call("diff", "sandbox", "scratch"), "A /made\n")
	for _, tool := range []string{"diff", "restart"} {
		contains(t, tool+" of the user's", m.call(tool, "sandbox", "users-own"), "you have no sandbox")
	}
	equal(t, "a delete", m.call("delete", "id", "scratch"), "Deleted.")
}
