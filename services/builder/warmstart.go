package builder

import (
	"cmp"
	"errors"
	"slices"
	"strings"

	"google.golang.org/protobuf/proto"

	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/ports"
	"github.com/airlock/airlock/pkg/rawtext"
)

// warmStartOf is the build's own, or else that of the template that it starts from. It is nil if neither has one.
func warmStartOf(req *airlockv1.CreateBuildRequest, s *stage) (*airlockv1.WarmStart, error) {
	w := proto.CloneOf(cmp.Or(req.WarmStart, s.warmStart))
	if w == nil {
		return nil, nil
	}
	w.Systemd = w.Systemd || s.warmStart.GetSystemd()
	// The rules that a template was built under are not those of a build that starts from it.
	w.Egress = nil
	if len(req.Egress.GetAllow()) > 0 {
		w.Egress = req.Egress
	}
	if !w.Entrypoint {
		return w, nil
	}
	w.Entrypoint = false
	w.Argv = rawtext.EncodeAll(slices.Concat(s.config.Entrypoint, s.config.Cmd))
	if len(w.Argv) == 0 {
		return nil, errors.New("the image has neither ENTRYPOINT nor CMD; give the command with --start")
	}
	if w.ReadyCommand == "" && w.ReadyPort == 0 {
		w.ReadyPort = onlyPort(s.config.ExposedPorts)
	}
	return w, nil
}

// onlyPort is zero unless exactly one TCP port is exposed.
func onlyPort(exposed []string) (only int32) {
	for _, text := range exposed {
		number, isTCP := strings.CutSuffix(text, "/tcp")
		if !isTCP && strings.Contains(text, "/") {
			continue
		}
		port, err := ports.Parse(number)
		if err != nil || only != 0 {
			return 0
		}
		only = port
	}
	return only
}
