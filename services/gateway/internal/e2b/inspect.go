package e2b

import (
	"context"
	"regexp"
	"slices"
	"strings"

	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/apierr"
)

// For a Compose task, Inspect builds a template that installs Docker, and counts on E2B's systemd to
// start the daemon. It has no setting to name another. Our builds start no systemd, so that one is
// built from the template "docker" instead, whose daemon is running.
const dockerTemplate = "docker"

var inspectDockerName = regexp.MustCompile(`^inspect-dind-\d+cpu-\d+mb$`)

func isInspectsDocker(name string, steps []step) bool {
	return inspectDockerName.MatchString(name) && slices.ContainsFunc(steps, func(s step) bool {
		return s.Type == "RUN" && len(s.Args) > 0 && strings.Contains(s.Args[0], "docker-ce")
	})
}

// buildOnDocker gives a build its source, and keeps the name and size that it asked for.
func (e *Edge) buildOnDocker(ctx context.Context, req *airlockv1.CreateBuildRequest) error {
	docker, err := e.api.GetTemplate(ctx, &airlockv1.GetTemplateRequest{Name: dockerTemplate})
	if apierr.NoTemplate.Has(err) {
		return apierr.Invalid.New("Inspect's Compose tasks run on the template %s; run `airlock template install %[1]s`",
			dockerTemplate)
	}
	if err != nil {
		return err
	}
	// Inspect runs Docker through sudo, and reads and writes files as E2B's default user.
	content := "FROM " + docker.Name + "@" + docker.Digest + "\nUSER user\nWORKDIR /home/user\n"
	req.Source = &airlockv1.CreateBuildRequest_Dockerfile_{
		Dockerfile: &airlockv1.CreateBuildRequest_Dockerfile{Content: []byte(content)},
	}
	// A start command runs as the template's user. Inspect gives `docker info` ten seconds, and as
	// the check it brings Docker's plugins into the snapshot's memory.
	req.WarmStart = &airlockv1.WarmStart{
		Command:      "[ -d /run/systemd/system ] || exec sudo dockerd",
		ReadyCommand: "sudo docker info",
		Timeout:      docker.WarmStart.GetTimeout(),
	}
	return nil
}
