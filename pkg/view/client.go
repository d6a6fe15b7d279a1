package view

import (
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"log/slog"
	"net"
	"os"
	"path/filepath"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"
	"golang.org/x/sys/unix"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"

	"github.com/airlock/airlock/pkg/api/layerv1"
	"github.com/airlock/airlock/pkg/apierr"
	"github.com/airlock/airlock/pkg/daemon"
	"github.com/airlock/airlock/pkg/snapshot"
	"github.com/airlock/airlock/pkg/unixsock"
)

const (
	// callDeadline bounds a call to a server, which may be stopped or broken.
	callDeadline = 30 * time.Second
	// mostWants bounds the wants of one server that are seen to at once. It sends the others again.
	mostWants = 1024
)

// Server is a connection to a view server.
type Server struct {
	dir     string
	service layerv1.ViewServiceClient
	stop    context.CancelFunc
	// stopped is closed when the connection is. done is closed too if the server has ended.
	stopped, done chan struct{}
}

func connect(dir string, supply Supplier) (*Server, error) {
	conn, err := grpc.NewClient("passthrough:views", grpc.WithTransportCredentials(insecure.NewCredentials()),
		grpc.WithContextDialer(func(ctx context.Context, _ string) (net.Conn, error) {
			return unixsock.Dial(ctx, filepath.Join(dir, socketFile))
		}))
	if err != nil {
		return nil, err
	}
	ctx, stop := context.WithCancel(context.Background())
	s := &Server{dir: dir, service: layerv1.NewViewServiceClient(conn), stop: stop}
	s.stopped, s.done = make(chan struct{}), make(chan struct{})
	go func() {
		defer close(s.stopped)
		defer conn.Close()
		for s.listening(ctx) {
			s.answerWants(ctx, supply)
			if !daemon.Sleep(ctx, 10*time.Millisecond) {
				return
			}
		}
		s.bury()
	}()
	return s, nil
}

// listening is false only when the server is sure to have ended.
func (s *Server) listening(ctx context.Context) bool {
	conn, err := unixsock.Dial(ctx, filepath.Join(s.dir, socketFile))
	if err == nil {
		conn.Close()
	}
	return !errors.Is(err, unix.ECONNREFUSED) && !errors.Is(err, fs.ErrNotExist)
}

func (s *Server) bury() {
	const shown = 2000
	if log, err := os.Open(filepath.Join(s.dir, logFile)); err == nil {
		words, _ := io.ReadAll(io.LimitReader(log, shown))
		log.Close()
		if len(words) > 0 {
			slog.Error("a view server has failed", "log", string(words))
		}
	}
	unmount(s.dir)
	os.RemoveAll(s.dir)
	close(s.done)
}

// answerWants returns when the stream breaks.
func (s *Server) answerWants(ctx context.Context, supply Supplier) {
	stream, err := s.service.Supply(ctx)
	if err != nil {
		return
	}
	var sending sync.Mutex
	var answering errgroup.Group
	answering.SetLimit(mostWants)
	for {
		want, err := stream.Recv()
		if err != nil {
			return
		}
		answering.TryGo(func() error {
			if !supply(want) {
				return nil
			}
			sending.Lock()
			defer sending.Unlock()
			return stream.Send(&layerv1.SupplyRequest{ChunkId: want.ChunkId})
		})
	}
}

// Name finds the server again in a later process's pool.
func (s *Server) Name() string { return filepath.Base(s.dir) }

// Path is the file of a view. Only the process that started the server has it.
func (s *Server) Path(view string) string { return filepath.Join(s.dir, mountPoint, view) }

// Done is closed once the server has ended.
func (s *Server) Done() <-chan struct{} { return s.done }

// Ended reports whether Done is closed.
func (s *Server) Ended() bool {
	select {
	case <-s.done:
		return true
	default:
		return false
	}
}

// Attach sets a machine's views.
func (s *Server) Attach(ctx context.Context, req *layerv1.AttachRequest) error {
	ctx, cancel := context.WithTimeout(ctx, callDeadline)
	defer cancel()
	if _, err := s.service.Attach(ctx, req); err != nil {
		return fmt.Errorf("the view server did not take the layers: %s", apierr.Message(err))
	}
	return nil
}

// Detach takes a machine's views away. A VMM that waits for a read cannot die before that.
func (s *Server) Detach(machine string) error {
	ctx, cancel := context.WithTimeout(context.Background(), callDeadline)
	defer cancel()
	_, err := s.service.Detach(ctx, &layerv1.DetachRequest{Machine: machine})
	if err != nil && s.listening(ctx) {
		return fmt.Errorf("the view server did not let go of the layers: %s", apierr.Message(err))
	}
	return nil
}

// FirstReads lists the windows of a view that were read first. It is only a hint, so it does not fail.
func (s *Server) FirstReads(ctx context.Context, view string) []int64 {
	ctx, cancel := context.WithTimeout(ctx, callDeadline)
	defer cancel()
	resp, _ := s.service.GetFirstReads(ctx, &layerv1.GetFirstReadsRequest{View: view})
	return resp.GetWindows()[:min(len(resp.GetWindows()), snapshot.MaxFirstReads)]
}
