package identity

import (
	"context"
	"os"
	"path/filepath"
	"strconv"
	"strings"

	"github.com/airlock/airlock/pkg/api/agentv1"
)

// GetActivity implements agentv1.AgentServiceServer. The agent and the kernel's
// threads are in the root cgroup, and so are not counted.
func (s *Service) GetActivity(context.Context, *agentv1.GetActivityRequest) (*agentv1.GetActivityResponse, error) {
	resp := &agentv1.GetActivityResponse{
		NetworkBytes: firstNumber("/sys/class/net/eth0/statistics/rx_bytes") + firstNumber("/sys/class/net/eth0/statistics/tx_bytes"),
	}
	groups, _ := os.ReadDir("/sys/fs/cgroup")
	for _, g := range groups {
		if g.IsDir() {
			resp.CpuMicros += firstNumber(filepath.Join("/sys/fs/cgroup", g.Name(), "cpu.stat"))
		}
	}
	return resp, nil
}

func firstNumber(path string) int64 {
	text, _ := os.ReadFile(path)
	for field := range strings.FieldsSeq(string(text)) {
		if n, err := strconv.ParseInt(field, 10, 64); err == nil {
			return n
		}
	}
	return 0
}
