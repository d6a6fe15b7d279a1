package e2e

import (
	"cmp"
	"context"
	"crypto/rand"
	"fmt"
	"net"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/apierr"
	"github.com/airlock/airlock/pkg/client"
	"github.com/airlock/airlock/pkg/testenv"
)

// fleet is two of every service, as one test uses them. Its stack is the view
// through the first gateway, and second that through the other.
type fleet struct {
	*stack
	second *stack
	*testenv.Fleet
	cables    map[string]*cable
	lostAfter time.Duration
}

// newFleet has the workers a and b.
func newFleet(t *testing.T) *fleet { return startFleet(t, []string{"a", "b"}) }

func startFleet(t *testing.T, workers []string, settings ...string) *fleet {
	onHost(t)
	f := &fleet{cables: map[string]*cable{}, lostAfter: 12 * time.Second}
	identityLife := time.Minute
	if inLab {
		f.lostAfter, identityLife = time.Minute, 5*time.Minute
	}
	f.Fleet = must(testenv.NewFleet(t.Context(), 2, append(slices.Concat(mocks.Settings, settings),
		fmt.Sprint("AIRLOCK_WORKER_LOST_AFTER=", f.lostAfter), fmt.Sprint("AIRLOCK_IDENTITY_LIFETIME=", identityLife))...))(t)
	t.Cleanup(func() { check(t, f.Close()) })
	f.stack, f.second = use(t, must(f.Through("gateway-1"))(t)), use(t, must(f.Through("gateway-2"))(t))
	f.second.Home = "" // Or the logs would be shown twice.
	f.awaitControlPlane()
	for _, name := range workers {
		f.cables[name] = newCable(t, strings.TrimPrefix(f.NATSURL, "nats://"))
		check(t, f.AddWorker(name, f.ok("worker", "token", name), "nats://"+f.cables[name].Addr().String()))
	}
	for _, name := range workers {
		eventually(t, name+" has a warm VM", func() bool { return f.worker(name).GetWarmVms() > 0 })
	}
	f.ok("pool", "set", "base", "0") // So that load alone decides where a sandbox goes.
	return f
}

func (f *fleet) in(t *testing.T) *fleet {
	sub := *f
	sub.stack, sub.second = f.stack.in(t), f.second.in(t)
	return &sub
}

// awaitControlPlane waits until all copies answer, which calls reach in turn.
func (f *fleet) awaitControlPlane() {
	f.t.Helper()
	eventually(f.t, "every gateway, scheduler and broker answers", func() bool {
		for name, part := range f.Parts {
			if strings.HasPrefix(name, "worker") || strings.HasPrefix(name, "egress") || part.Address == "" {
				continue
			}
			conn, err := net.Dial("tcp", part.Address)
			if err != nil {
				return false
			}
			conn.Close()
		}
		for _, s := range []*stack{f.stack, f.stack, f.second, f.second} {
			_, err1 := s.Client.ListPools(s.ctx, &airlockv1.ListPoolsRequest{})
			if _, err2 := s.Client.ListSecrets(s.ctx, &airlockv1.ListSecretsRequest{}); err1 != nil || err2 != nil {
				return false
			}
		}
		return true
	})
}

func (s *stack) worker(name string) *airlockv1.Worker {
	s.t.Helper()
	for w, err := range s.Client.Workers(s.ctx) {
		if check(s.t, err); w.Name == name {
			return w
		}
	}
	return nil
}

func (f *fleet) restart(part string, signal syscall.Signal) {
	f.t.Helper()
	f.Parts[part].Stop(signal)
	check(f.t, f.Parts[part].Start())
}

// on creates sandboxes until one lands on the worker.
func (f *fleet) on(worker string, flags ...string) *box {
	f.t.Helper()
	for range 10 {
		b := f.own(&airlockv1.Sandbox{Id: f.ok(append([]string{"create"}, flags...)...)})
		if b.worker() == worker {
			return b
		}
		if slices.Contains(flags, "--volume") {
			// The volume has one writer, so another sandbox takes this one's weight.
			// A scheduler that has not heard of the deletion would put just any on the wanted worker.
			unwanted := b.worker()
			f.ok("rm", b.Id)
			b = f.on(unwanted)
		}
		defer f.ok("rm", b.Id)
	}
	f.t.Fatalf("nothing is placed on %s", worker)
	return nil
}

func (b *box) worker() string { b.t.Helper(); return must(b.get())(b.t).Worker }

// awaitCheckpoint waits for one that began after now.
func (b *box) awaitCheckpoint() {
	b.t.Helper()
	now := time.Now()
	eventually(b.t, "there is a new checkpoint", func() bool {
		return slices.ContainsFunc(b.snapshots(), func(n *airlockv1.Snapshot) bool {
			return n.State == airlockv1.Snapshot_READY && n.CreateTime.AsTime().After(now)
		})
	})
}

func (b *box) history() (kinds []string) {
	b.t.Helper()
	for _, e := range must(b.Client.ListEvents(b.ctx, &airlockv1.ListEventsRequest{SandboxId: b.Id}))(b.t).Events {
		kinds = append(kinds, e.Kind.String())
	}
	return kinds
}

// insist repeats a call under one idempotency key, at either gateway, as its errors say to.
func insist[Req, Resp any](f *fleet, call func(*client.Client, context.Context, Req, ...grpc.CallOption) (Resp, error), req Req) (Resp, error) {
	keyed := client.WithIdempotencyKey(f.ctx, rand.Text())
	for {
		for _, s := range []*stack{f.stack, f.second} {
			if resp, err := call(s.Client, keyed, req); status.Code(err) != codes.Unavailable {
				return resp, err
			}
		}
	}
}

// cycle is one user's work. Each step must happen once, whatever is repeated.
func (f *fleet) cycle() error {
	labels := map[string]string{"cycle": rand.Text()}
	sb, err := insist(f, (*client.Client).CreateSandbox, &airlockv1.CreateSandboxRequest{Labels: labels})
	if err != nil {
		return fmt.Errorf("create: %w", err)
	}
	secret := "S" + labels["cycle"]
	out, err1 := insist(f, (*client.Client).Exec, &airlockv1.ExecRequest{SandboxId: sb.Id, Command: "echo once >>/tmp/f; cat /tmp/f"})
	_, err2 := insist(f, (*client.Client).SetSecret, &airlockv1.SetSecretRequest{Name: secret, Value: value, Hosts: []string{"api.test"}})
	made, err3 := insist(f, (*client.Client).ListSandboxes, &airlockv1.ListSandboxesRequest{Label: []string{"cycle=" + labels["cycle"]}})
	_, err4 := insist(f, (*client.Client).DeleteSecret, &airlockv1.DeleteSecretRequest{Name: secret})
	_, err5 := insist(f, (*client.Client).DeleteSandbox, &airlockv1.DeleteSandboxRequest{Id: sb.Id})
	if err := cmp.Or(err2, err3, err4, err5, err1); err != nil {
		return fmt.Errorf("sandbox %s: %w", sb.Id, err)
	}
	if out.Stdout != "once\n" || len(made.Sandboxes) != 1 {
		return fmt.Errorf("the command wrote %q, and the create made %d sandboxes", out.Stdout, len(made.Sandboxes))
	}
	return nil
}

// underLoad has users at work before, during and after a fault. They may fail only
// in the ways named. Then the record and the machines must agree.
func (f *fleet) underLoad(fault func(), excused ...apierr.Kind) {
	f.t.Helper()
	var done atomic.Int32
	var stop atomic.Bool
	var users sync.WaitGroup
	for range 2 {
		users.Go(func() {
			for !stop.Load() && f.ctx.Err() == nil {
				if err := f.cycle(); err == nil {
					done.Add(1)
				} else if kind, _ := apierr.KindOf(err); !slices.Contains(excused, kind) {
					f.t.Errorf("a user's work failed: %v", err)
					return
				}
				time.Sleep(200 * time.Millisecond) // The guests under test need some CPU too.
			}
		})
	}
	func() {
		defer users.Wait()
		defer stop.Store(true)
		eventually(f.t, "work has begun", func() bool { return done.Load() > 0 || f.t.Failed() })
		fault()
		after := done.Load()
		eventually(f.t, "work goes on", func() bool { return done.Load() > after+1 || f.t.Failed() })
	}()
	f.agree()
}

// agree waits until each worker holds exactly the VMs that the record has on it.
func (f *fleet) agree() {
	f.t.Helper()
	var last string
	defer func() {
		if last != "" {
			f.t.Log(last)
		}
	}()
	eventually(f.t, "the record and the machines agree", func() bool { last = f.disagreement(); return last == "" })
}

func (f *fleet) disagreement() string {
	placed := map[string]int32{}
	for _, sb := range f.list() {
		switch {
		case sb.Labels["cycle"] != "":
			return "a user's sandbox is left: " + sb.Id
		case sb.State == airlockv1.Sandbox_SUSPENDED, sb.State == airlockv1.Sandbox_FAILED:
			continue
		case sb.State != airlockv1.Sandbox_RUNNING && sb.State != airlockv1.Sandbox_PAUSED:
			return fmt.Sprint(sb.Id, " is ", sb.State)
		}
		if _, err := f.Host(sb.Worker).VMM(sb.Id); err != nil {
			return err.Error()
		}
		placed[sb.Worker]++
	}
	for w, err := range f.Client.Workers(f.ctx) {
		check(f.t, err)
		// Each VM has a cgroup and a folder.
		left := (&stack{f.Host(w.Name), f.t, f.ctx}).leftovers()
		if n := placed[w.Name]; w.State != airlockv1.Worker_READY || w.Used.Sandboxes != n || w.Used.MemoryMib != 512*n || len(left) != int(2*n) {
			return fmt.Sprintf("the record has %d sandboxes on a worker that is %v, and holds %v", n, w, left)
		}
	}
	return ""
}

// cable carries a worker's connections to NATS. Once cut it loses all, in silence.
type cable struct {
	net.Listener
	cut atomic.Bool
}

func newCable(t *testing.T, to string) *cable {
	c := &cable{Listener: must(net.Listen("tcp", "127.0.0.1:0"))(t)}
	t.Cleanup(func() { c.Close() })
	go func() {
		for {
			near, err := c.Accept()
			if err != nil {
				return
			}
			far, err := net.Dial("tcp", to)
			if err != nil {
				near.Close()
				continue
			}
			go c.carry(near, far)
			go c.carry(far, near)
		}
	}()
	return c
}

func (c *cable) carry(from, to net.Conn) {
	defer to.Close()
	for buf, lost := make([]byte, 32<<10), false; ; {
		n, err := from.Read(buf)
		if err != nil || lost && !c.cut.Load() {
			return
		}
		if lost = c.cut.Load(); !lost {
			_, _ = to.Write(buf[:n])
		}
	}
}
