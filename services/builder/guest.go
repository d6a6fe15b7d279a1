package builder

import (
	"bufio"
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/docker/go-units"
	"google.golang.org/grpc/metadata"
	"google.golang.org/protobuf/proto"

	"github.com/airlock/airlock/pkg/api/agentv1"
	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/api/fleetv1"
	"github.com/airlock/airlock/pkg/api/snapshotv1"
	"github.com/airlock/airlock/pkg/apierr"
	"github.com/airlock/airlock/pkg/client"
	"github.com/airlock/airlock/pkg/daemon"
	contract "github.com/airlock/airlock/pkg/guest"
	"github.com/airlock/airlock/pkg/limits"
	"github.com/airlock/airlock/pkg/rpcmeta"
)

const (
	// maxGuests are kept open, for the stages that others copy from.
	maxGuests = 3
	stepFile  = "/dev/.airlock-step"
	root      = "0:0"
)

// guest is a sandbox that steps run in. All that it sends is untrusted.
type guest struct {
	*job
	id     string
	client *client.Client
	conn   io.Closer
	route  metadata.MD
	// layer is the disk that it started on, and stageID what its files are now.
	layer, stageID string
	// caches are the cache mounts that it has been given.
	caches  map[string]bool
	parcels int
}

// findGuest counts the guest as used.
func (j *job) findGuest(match func(*guest) bool) *guest {
	i := slices.IndexFunc(j.guests, match)
	if i < 0 {
		return nil
	}
	g := j.guests[i]
	j.guests = append(slices.Delete(j.guests, i, i+1), g)
	return g
}

// guestAt gives a guest with a stage's files.
func (j *job) guestAt(ctx context.Context, s *stage) (*guest, error) {
	id := s.id()
	if g := j.findGuest(func(g *guest) bool { return g.stageID == id }); g != nil {
		return g, nil
	}
	t, err := j.settle(ctx, s)
	if err != nil {
		return nil, err
	}
	g, err := j.openGuest(ctx, t)
	if err == nil {
		g.stageID = id
	}
	return g, err
}

// openSandbox gives up the build's other guests if it must, and then waits for room.
func (j *job) openSandbox(ctx context.Context, req *fleetv1.OpenSandboxRequest) (*fleetv1.OpenSandboxResponse, error) {
	req.Claim = j.claim
	for waited := false; ; {
		resp, err := j.scheduler.OpenSandbox(ctx, req)
		switch full := apierr.NoCapacity.Has(err); {
		case (full || apierr.OverQuota.Has(err)) && len(j.guests) > 0:
			j.closeOldestGuest(ctx)
		case !full:
			return resp, err
		case !waited:
			waited = true
			j.log.note("waiting for room: %s", explain(err))
		case !daemon.Sleep(ctx, 2*time.Second):
			return nil, err
		}
	}
}

func (j *job) openGuest(ctx context.Context, t *snapshotv1.Template) (*guest, error) {
	if len(j.guests) == maxGuests {
		j.closeOldestGuest(ctx)
	}
	at, err := j.openSandbox(ctx, &fleetv1.OpenSandboxRequest{Template: t})
	if err != nil {
		return nil, err
	}
	conn, err := j.identity.DialWorker(at.Address, at.Worker)
	if err != nil {
		return nil, err
	}
	j.log.note("started the sandbox %s", at.SandboxId)
	g := &guest{
		job: j, id: at.SandboxId, conn: conn, layer: t.Layer, caches: map[string]bool{},
		client: &client.Client{ProcessServiceClient: airlockv1.NewProcessServiceClient(conn), FileServiceClient: airlockv1.NewFileServiceClient(conn)},
		route:  metadata.Pairs(rpcmeta.Tenant, j.tenant, rpcmeta.Generation, strconv.FormatInt(at.Generation, 10)),
	}
	j.guests = append(j.guests, g)
	return g, nil
}

func (j *job) closeOldestGuest(ctx context.Context) {
	g := j.guests[0]
	j.guests = j.guests[1:]
	g.conn.Close()
	_, _ = j.scheduler.CloseSandbox(ctx, &fleetv1.CloseSandboxRequest{Claim: j.claim, SandboxId: g.id}) // It goes with the build anyway.
}

func (g *guest) upload(ctx context.Context, path string, r io.Reader) error {
	_, err := g.client.Upload(metadata.NewOutgoingContext(ctx, g.route), &airlockv1.WriteFileRequest{SandboxId: g.id, Path: path, User: root}, r)
	return err
}

// send gives the guest a parcel, for a step to use.
func (g *guest) send(ctx context.Context, write func(io.Writer) error) (*agentv1.Step_Parcel, error) {
	g.parcels++
	parcel := &agentv1.Step_Parcel{Path: fmt.Sprint("/.airlock-parcel-", g.parcels)}
	r, w := io.Pipe()
	done := make(chan struct{})
	go func() {
		defer close(done)
		w.CloseWithError(writeParcel(ctx, w, write))
	}()
	err := g.upload(ctx, parcel.Path, r)
	r.Close()
	<-done
	return parcel, err
}

func writeParcel(ctx context.Context, w io.Writer, write func(io.Writer) error) (err error) {
	defer daemon.Recover(ctx, "write a parcel", &err)
	out := bufio.NewWriterSize(w, limits.ChunkBytes)
	if err := write(out); err != nil {
		return err
	}
	return out.Flush()
}

func exporting(what agentv1.Step_Export) *agentv1.Step {
	return &agentv1.Step{Action: &agentv1.Step_Export_{Export: what}}
}

// read carries out a step that writes an archive.
func (g *guest) read(ctx context.Context, step *agentv1.Step, w io.Writer) error {
	return g.carryOut(ctx, step, &bounded{w, new(g.maxBytes), g.maxBytes})
}

// do carries out a step whose output belongs in the log.
func (g *guest) do(ctx context.Context, step *agentv1.Step) error {
	return g.carryOut(ctx, step, g.log)
}

func (g *guest) carryOut(ctx context.Context, step *agentv1.Step, stdout io.Writer) error {
	data, err := proto.Marshal(step)
	if err == nil {
		err = g.upload(ctx, stepFile, bytes.NewReader(data))
	}
	if err != nil {
		return err
	}
	var refused []string
	exit, err := g.client.Run(metadata.NewOutgoingContext(ctx, g.route), &airlockv1.StreamExecRequest{
		SandboxId: g.id, Argv: []string{contract.AgentPath, contract.StepCommand, stepFile}, User: root, Cwd: "/", TextOutput: stdout == io.Writer(g.log),
	}, client.Streams{Stdout: stdout, Stderr: g.log, Refused: func(refusals []*airlockv1.Refusal) {
		for _, r := range refusals {
			if r.Allow != "" {
				refused = append(refused, fmt.Sprintf("%s was refused, which --allow '%s' would admit", r.Host, r.Allow))
			} else {
				refused = append(refused, r.Host+" was refused: "+r.Reason)
			}
		}
	}})
	switch {
	case err != nil:
		return err
	case exit.ExitCode == 0:
		if len(refused) > 0 {
			g.log.note("%s", strings.Join(refused, "; "))
		}
		return nil
	case exit.OomKilled:
		return errors.New("it ran out of memory; give the build more with --memory")
	case step.GetRun() == nil:
		return errors.New(strings.Join(append([]string{"it failed"}, refused...), "; "))
	}
	return errors.New(strings.Join(append([]string{fmt.Sprint("it exited with ", exit.ExitCode)}, refused...), "; "))
}

// bounded keeps a guest from filling our disk.
type bounded struct {
	w    io.Writer
	left *int64
	most int64
}

func (b *bounded) Write(p []byte) (int, error) {
	if *b.left -= int64(len(p)); *b.left < 0 {
		return 0, fmt.Errorf("its files take over %s, which is the operator's AIRLOCK_TEMPLATE_MAX_SIZE", units.BytesSize(float64(b.most)))
	}
	return b.w.Write(p)
}
