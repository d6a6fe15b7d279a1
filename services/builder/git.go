package builder

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"path"
	"regexp"

	"github.com/airlock/airlock/pkg/api/agentv1"
	"github.com/airlock/airlock/pkg/dockerfile"
	contract "github.com/airlock/airlock/pkg/guest"
	"github.com/airlock/airlock/pkg/template"
)

const checkout = "/checkout"

// cloneScript takes the URL, the ref, the commit that is expected if any, and whether to keep .git.
const cloneScript = `git -c init.defaultBranch=main init -q .
git remote add -- origin "$1"
git fetch -q --depth=1 -- origin "$2"
git checkout -q --detach FETCH_HEAD
commit=$(git rev-parse HEAD)
echo "$2 is $commit"
case $commit in "$3"*) ;; *) echo "That is not the commit of --checksum." >&2; exit 1 ;; esac
git submodule -q update --init --recursive --depth=1
[ "$4" = true ] || find . -name .git -prune -exec rm -rf {} +`

var commitForm = regexp.MustCompile(`^[0-9a-f]{7,64}$`)

// addRepository clones in a sandbox of "base", under the build's rules, since the stage's image need not have git.
func (j *job) addRepository(
	ctx context.Context, s *stage, how *agentv1.Step_Copy, r dockerfile.Repository, c copying,
) error {
	commit := c.add.Checksum
	if commit != "" && !commitForm.MatchString(commit) {
		return errors.New("--checksum: for a git repository, want the commit in lower-case hex")
	}
	if commit == "" && !commitForm.MatchString(r.Ref) {
		j.log.note("a branch or a tag is fetched once, and again only with another --checksum, or --no-cache")
	}
	base, err := j.source(ctx, template.Base)
	if err != nil {
		return err
	}
	clone := base.clone()
	keepGit := c.add.KeepGitDir != nil && *c.add.KeepGitDir
	run := &agentv1.Step_Run{
		Argv:    []string{"/bin/sh", "-ec", cloneScript, "git", r.URL, cmp.Or(r.Ref, "HEAD"), commit, fmt.Sprint(keepGit)},
		Env:     map[string]string{"PATH": contract.DefaultPath, "GIT_TERMINAL_PROMPT": "0"},
		Workdir: checkout,
	}
	err = j.advance(ctx, clone, wire(run), nil, func(g *guest) error {
		return g.do(ctx, &agentv1.Step{Action: &agentv1.Step_Run_{Run: run}})
	})
	if err != nil {
		return err
	}
	p, err := j.chooseInStage(ctx, clone, []string{path.Join(checkout, path.Clean("/"+r.Folder))}, c.choice)
	if err != nil {
		return err
	}
	defer p.close()
	return j.copyParcel(ctx, s, how, p)
}
