package builder

import (
	"context"
	"crypto/sha256"
	"fmt"
	"io"
	"os"

	"google.golang.org/grpc"

	"github.com/airlock/airlock/pkg/api/fleetv1"
	"github.com/airlock/airlock/pkg/apierr"
	"github.com/airlock/airlock/pkg/chunks"
	"github.com/airlock/airlock/pkg/rootfs"
)

// cacheFormat changes when the same inputs would give another result.
const cacheFormat = 1

// keyOf names a result after all that goes into it.
func keyOf(inputs ...any) string {
	return fmt.Sprintf("%x", sha256.Sum256(fmt.Appendf(nil, "%d %q", cacheFormat, inputs)))
}

// cached gives the blob that a key leads to, or "".
func (j *job) cached(ctx context.Context, key string) (string, error) {
	if j.req.NoCache && !j.made[key] {
		return "", nil
	}
	resp, err := j.scheduler.GetCached(ctx, &fleetv1.GetCachedRequest{Claim: j.claim, Key: key})
	return resp.GetSha256(), err
}

// produce stores under a key the blob that write makes.
func (j *job) produce(ctx context.Context, key string, write func(*os.File) error) (string, error) {
	return j.produceWith(ctx, key, write, j.writeBlob)
}

// diskOnce is once for a template's disk.
func (j *job) diskOnce(ctx context.Context, key string, write func(*os.File) error) (string, error) {
	if name, err := j.cached(ctx, key); name != "" || err != nil {
		return name, err
	}
	return j.produceWith(ctx, key, write, j.writeDisk)
}

func (j *job) produceWith(
	ctx context.Context, key string, write func(*os.File) error, store func(context.Context, *os.File) (string, error),
) (string, error) {
	f, err := rootfs.Scratch(j.dir)
	if err != nil {
		return "", err
	}
	defer f.Close()
	if err := write(f); err != nil {
		return "", err
	}
	sum, err := store(ctx, f)
	if err == nil {
		_, err = j.scheduler.SetCached(ctx, &fleetv1.SetCachedRequest{Claim: j.claim, Key: key, Sha256: sum})
	}
	j.made[key] = err == nil
	return sum, err
}

// once is produce, unless the cache has the key.
func (j *job) once(ctx context.Context, key string, write func(*os.File) error) (string, error) {
	if sum, err := j.cached(ctx, key); sum != "" || err != nil {
		return sum, err
	}
	return j.produce(ctx, key, write)
}

func (j *job) writeBlob(ctx context.Context, f *os.File) (string, error) {
	sum, _, err := send(ctx, j.claim, f, j.scheduler.WriteBlob)
	return sum, err
}

func (j *job) writeDisk(ctx context.Context, f *os.File) (string, error) {
	_, resp, err := send(ctx, j.claim, f, j.scheduler.WriteDisk)
	return resp.GetName(), err
}

// send streams a file to the scheduler, and returns its SHA-256 with the answer.
func send[Resp any](
	ctx context.Context, claim *fleetv1.Claim, f *os.File,
	open func(context.Context, ...grpc.CallOption) (grpc.ClientStreamingClient[fleetv1.WriteBlobRequest, Resp], error),
) (string, *Resp, error) {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	h := sha256.New()
	size, err := io.CopyBuffer(h, io.NewSectionReader(f, 0, 1<<62), make([]byte, 1<<20))
	if err != nil {
		return "", nil, err
	}
	stream, err := open(ctx)
	if err != nil {
		return "", nil, err
	}
	first := &fleetv1.WriteBlobRequest{Claim: claim, Sha256: fmt.Sprintf("%x", h.Sum(nil)), SizeBytes: size, MaySeal: true}
	wrap := func(data []byte) *fleetv1.WriteBlobRequest { return &fleetv1.WriteBlobRequest{Data: data} }
	resp, err := chunks.Upload(stream, first, io.NewSectionReader(f, 0, size), wrap, nil)
	return first.Sha256, resp, err
}

// readBlob fails, after read has had all of it, if the blob is damaged.
func (j *job) readBlob(ctx context.Context, sum string, read func(io.Reader) error) error {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	stream, err := j.scheduler.ReadBlob(ctx, &fleetv1.ReadBlobRequest{Claim: j.claim, Sha256: sum})
	if err != nil {
		return err
	}
	h := sha256.New()
	if err := read(io.TeeReader(chunks.NewReader(new(fleetv1.ReadBlobResponse), stream.Recv), h)); err != nil {
		return err
	}
	if fmt.Sprintf("%x", h.Sum(nil)) != sum {
		return apierr.Damaged.New("the object %s in the store is damaged; build with --no-cache", sum)
	}
	return nil
}

// readTree lays blobs over each other.
func (j *job) readTree(ctx context.Context, dialect rootfs.Dialect, sums ...string) (*rootfs.Tree, error) {
	tree, err := rootfs.New(j.dir, j.maxBytes)
	for i := 0; i < len(sums) && err == nil; i++ {
		if err = j.readBlob(ctx, sums[i], func(r io.Reader) error { return tree.Apply(ctx, r, dialect) }); err != nil {
			tree.Close()
		}
	}
	if err != nil {
		return nil, err
	}
	return tree, nil
}
