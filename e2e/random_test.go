package e2e

import (
	"fmt"
	"math/rand/v2"
	"os"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/apierr"
	"github.com/airlock/airlock/pkg/client"
)

// world is what a sandbox should be: its state, and the letters in its memory.
type world struct {
	state   airlockv1.Sandbox_State
	letters string
}

// move is one call, and what it answered: a state, or letters.
type move struct {
	verb, letter string
	began, ended time.Time
	answer       world
	// undone is set if a rollback cut a first try.
	undone bool
}

// after returns the worlds that a move can lead to, given its answer.
func (m *move) after(w world, saved string, later []*move) []world {
	const running, paused, suspended = airlockv1.Sandbox_RUNNING, airlockv1.Sandbox_PAUSED, airlockv1.Sandbox_SUSPENDED
	switch m.verb {
	case "try":
		// Before the try that counted, a write may have woken it, or been undone.
		ends := []world{w, {running, w.letters}}
		if m.undone {
			ends = append(ends, world{running, w.letters + m.letter})
		}
		return ends
	case "fork":
		// A child finishes the writes that were under way, in an order of its own.
		extra, inherited := strings.CutPrefix(m.answer.letters, w.letters)
		for _, other := range later {
			if other.verb == "write" && other.began.Before(m.ended) {
				extra = strings.Replace(extra, other.letter, "", 1)
			}
		}
		if !inherited || extra != "" {
			return nil
		}
		return []world{w}
	case "pause":
		if w.state == running {
			w.state = paused
		}
	case "suspend":
		w.state = suspended
	case "resume":
		w.state = running
	case "rollback":
		w = world{running, saved}
	case "write":
		w = world{running, w.letters + m.letter}
	}
	if m.answer.state != 0 && m.answer.state != w.state || m.answer.state == 0 && m.answer.letters != w.letters {
		return nil
	}
	return []world{w}
}

// explain returns the worlds that the moves lead to, in every order that fits
// their times and answers.
func explain(w world, moves []*move, saved string) (ends []world) {
	if len(moves) == 0 {
		return []world{w}
	}
	for i, m := range moves {
		if slices.ContainsFunc(moves, func(other *move) bool { return other.ended.Before(m.began) }) {
			continue
		}
		later := slices.Delete(slices.Clone(moves), i, i+1)
		for _, next := range m.after(w, saved, later) {
			ends = append(ends, explain(next, later, saved)...)
		}
	}
	return ends
}

func (b *box) play(m *move, snapshot string) (err error) {
	var sb *airlockv1.Sandbox
	m.began = time.Now()
	switch m.verb {
	case "pause":
		sb, err = b.Client.PauseSandbox(b.ctx, &airlockv1.PauseSandboxRequest{Id: b.Id})
	case "suspend":
		sb, err = b.Client.SuspendSandbox(b.ctx, &airlockv1.SuspendSandboxRequest{Id: b.Id})
	case "resume":
		sb, err = b.Client.ResumeSandbox(b.ctx, &airlockv1.ResumeSandboxRequest{Id: b.Id})
	case "rollback":
		sb, err = b.Client.RollbackSandbox(b.ctx, &airlockv1.RollbackSandboxRequest{Id: b.Id, Snapshot: snapshot})
	case "write":
		// In one step, so that no snapshot holds half of it. A call that is cut is joined again.
		keyed := client.WithIdempotencyKey(b.ctx, m.letter)
		req := &airlockv1.ExecRequest{SandboxId: b.Id, Command: `exec 3>>/dev/shm/letters; flock 3; printf ` + m.letter + ` >&3; read -r all </dev/shm/letters; printf %s "$all"`}
		resp, cut := b.Client.Exec(keyed, req)
		for status.Code(cut) == codes.Aborted {
			m.undone = m.undone || apierr.SandboxEnded.Has(cut)
			resp, cut = b.Client.Exec(keyed, req)
		}
		m.answer.letters, err = resp.GetStdout(), cut
	case "fork":
		var forked *airlockv1.ForkSandboxResponse
		if forked, err = b.Client.ForkSandbox(b.ctx, &airlockv1.ForkSandboxRequest{Id: b.Id}); err != nil {
			return err
		}
		m.ended = time.Now()
		child := &box{b.stack, forked.Children[0].GetSandbox()}
		if child.Sandbox == nil {
			return fmt.Errorf("no child: %v", forked)
		}
		resp, err := child.try(&airlockv1.ExecRequest{Command: "cat /dev/shm/letters"})
		if m.answer.letters = resp.GetStdout(); err == nil {
			_, err = b.Client.DeleteSandbox(b.ctx, &airlockv1.DeleteSandboxRequest{Id: child.Id})
		}
		return err
	}
	m.answer.state, m.ended = sb.GetState(), time.Now()
	return err
}

// TestRandomMoves makes calls at once, and looks for an order in which each answer was true.
func TestRandomMoves(t *testing.T) {
	beside(t)
	rounds := scaled(24)
	if os.Getenv("AIRLOCK_TEST_FULL") != "" {
		rounds = 150
	}
	b := newBox(t)
	b.sh("printf - >/dev/shm/letters")
	snapshot, w := b.snapshot().Id, world{airlockv1.Sandbox_RUNNING, "-"}
	random := rand.New(rand.NewPCG(5, 5))
	verbs := strings.Fields("pause pause suspend suspend resume resume write write write rollback fork")
	for round := range rounds {
		b := b.in(t)
		moves := make([]*move, 2+random.IntN(3))
		var writes, others sync.WaitGroup
		for i := range moves {
			m := &move{verb: verbs[random.IntN(len(verbs))], letter: fmt.Sprint("r", round, "m", i)}
			moves[i] = m
			delay := time.Duration(random.IntN(3)*random.IntN(100)) * time.Millisecond
			map[bool]*sync.WaitGroup{true: &writes, false: &others}[m.verb == "write"].Go(func() {
				time.Sleep(delay) // To vary how they overlap.
				if err := b.play(m, snapshot); err != nil {
					t.Errorf("round %d: %s: %v", round, m.verb, err)
				}
			})
		}
		others.Wait()
		wrote := slices.ContainsFunc(moves, func(m *move) bool { return m.verb == "write" })
		// A pause may have caught a command midway, and that rightly waits.
		if wrote {
			moves = append(moves, &move{verb: "resume"})
			check(t, b.play(moves[len(moves)-1], snapshot))
		}
		writes.Wait()

		now := world{state: b.state()}
		if _, gone := b.VMM(b.Id); (gone != nil) != (now.state == airlockv1.Sandbox_SUSPENDED) {
			t.Fatalf("round %d: it is %s, and of its VM: %v", round, now.state, gone)
		}
		for _, m := range moves {
			if m.verb == "write" {
				moves = append(moves, &move{verb: "try", letter: m.letter, began: m.began, ended: m.ended, undone: m.undone})
			}
		}
		ends := explain(w, moves, "-")
		if wrote {
			now.letters = b.sh("cat /dev/shm/letters")
		}
		i := slices.IndexFunc(ends, func(end world) bool { return end.state == now.state && (!wrote || end.letters == now.letters) })
		if i < 0 || t.Failed() {
			for _, m := range moves {
				t.Logf("%s %s, from %s to %s: %v", m.verb, m.letter, m.began.Format("05.000"), m.ended.Format("05.000"), m.answer)
			}
			t.Fatalf("round %d: no order of these leads from %v to %v", round, w, now)
		}
		w = ends[i]
	}
	b.want("cat /dev/shm/letters", w.letters)
}
