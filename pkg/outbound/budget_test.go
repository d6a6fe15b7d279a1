package outbound

import (
	"bufio"
	"context"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"slices"
	"strings"
	"testing"
	"time"

	"golang.org/x/net/http2"

	"github.com/airlock/airlock/pkg/budget"
	"github.com/airlock/airlock/pkg/credential"
)

const shareBytes = 8 << 20

// proxy forwards to a host that holds /hold open, sends /endless for ever, and answers all else.
type proxy struct {
	net.Listener
	t       *testing.T
	budget  *budget.Budget
	refused chan error
}

func (p *proxy) Accept() (net.Conn, error) {
	conn, err := p.Listener.Accept()
	if err != nil {
		return nil, err
	}
	return &HeadConn{Conn: conn, Account: p.budget.Account("", "a"), Refused: func(err error) { p.refused <- err }}, nil
}

func serveHost(w http.ResponseWriter, r *http.Request) {
	switch r.URL.Path {
	case "/hold":
		<-r.Context().Done()
	case "/endless":
		for chunk := make([]byte, 64<<10); r.Context().Err() == nil; {
			_, _ = w.Write(chunk)
		}
	default:
		n, _ := io.Copy(io.Discard, r.Body)
		fmt.Fprint(w, n)
	}
}

func newProxy(t *testing.T) *proxy {
	host := httptest.NewUnstartedServer(http.HandlerFunc(serveHost))
	host.Config.Protocols = new(http.Protocols)
	host.Config.Protocols.SetHTTP1(true)
	host.Config.Protocols.SetUnencryptedHTTP2(true)
	host.Start()
	t.Cleanup(host.Close)
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	p := &proxy{Listener: listener, t: t, refused: make(chan error, 1000)}
	p.budget = budget.New(budget.Limits{What: "data", Total: 4 * shareBytes, Sandbox: shareBytes})
	transports := NewTransports(nil, new(net.Dialer).DialContext)
	server := NewServer(MaxHeaderBytes, func(w http.ResponseWriter, r *http.Request, conn *HeadConn) {
		release, err := ChargeHead(conn.Account, r)
		if err != nil {
			p.refused <- err
			RefuseHead(w, r, conn, "host.test", err)
			return
		}
		defer release()
		Forward(w, r, Hop{
			Transport: transports, Scheme: "http", Address: host.Listener.Addr().String(), Account: conn.Account,
			Rewrite: func(*http.Request) {},
			Answer:  func(*http.Response) error { return nil },
			Fail:    func(err error) { Refuse(w, "host.test", err) },
		})
	})
	go server.Serve(p) //nolint:errcheck // It ends with the test.
	t.Cleanup(func() { server.Close() })
	return p
}

// send writes to a new connection, which lasts until ctx ends.
func (p *proxy) send(ctx context.Context, text string) net.Conn {
	conn, err := net.Dial("tcp", p.Addr().String())
	if err != nil {
		p.t.Fatal(err)
	}
	context.AfterFunc(ctx, func() { conn.Close() })
	_, _ = io.WriteString(conn, text) // It fails if the head is refused midway.
	return conn
}

func (p *proxy) await(what string, reached func() bool) {
	for deadline := time.Now().Add(time.Minute); !reached(); time.Sleep(10 * time.Millisecond) {
		if time.Now().After(deadline) {
			p.t.Fatalf("gave up waiting until %s; %d bytes are held", what, p.budget.Held())
		}
	}
}

func frame(kind http2.FrameType, payload string) string {
	var out strings.Builder
	_ = http2.NewFramer(&out, nil).WriteRawFrame(kind, 0, min(1, uint32(len(payload))), []byte(payload))
	return out.String()
}

func TestLargeHeadsStayWithinTheShare(t *testing.T) {
	const line = "GET /hold HTTP/1.1\r\nHost: host.test\r\n"
	large := "X-Large: " + strings.Repeat("a", 250<<10) + "\r\n"
	for name, head := range map[string]string{
		"whole":              line + large + "\r\n",
		"unfinished":         line + large,
		"of many fields":     line + strings.Repeat("a: b\r\n", 5000),
		"after a request":    "GET / HTTP/1.1\r\nHost: host.test\r\n\r\n" + line + large,
		"unfinished, HTTP/2": http2Preface + frame(http2.FrameSettings, "") + frame(http2.FrameHeaders, "\x82"),
	} {
		t.Run(name, func(t *testing.T) {
			p := newProxy(t)
			ctx, cancel := context.WithCancel(t.Context())
			for range 40 {
				p.send(ctx, head)
			}
			p.await("most are refused", func() bool { return len(p.refused) >= 28 })
			if held := p.budget.Held(); held > shareBytes {
				t.Errorf("%d bytes are held", held)
			}
			// A body is no head, whatever its size.
			body := strings.Repeat("\n", 1<<20)
			put := fmt.Sprintf("PUT / HTTP/1.1\r\nHost: host.test\r\nContent-Length: %d\r\n\r\n", len(body))
			conn := p.send(ctx, put+body)
			resp, err := http.ReadResponse(bufio.NewReader(conn), nil)
			if err != nil || resp.StatusCode != http.StatusOK {
				t.Errorf("an ordinary request got %v, %v", resp, err)
			}
			cancel()
			p.await("all is given back", func() bool { return p.budget.Held() == 0 })
		})
	}
}

func (p *proxy) getOverHTTP2(ctx context.Context, path string, header http.Header) (*http.Response, error) {
	transport := &http.Transport{Protocols: new(http.Protocols)}
	transport.HTTP2 = &http.HTTP2Config{MaxReceiveBufferPerStream: 64 << 10}
	transport.Protocols.SetUnencryptedHTTP2(true)
	req, err := http.NewRequestWithContext(ctx, http.MethodGet, "http://"+p.Addr().String()+path, nil)
	if err != nil {
		return nil, err
	}
	req.Header = header
	return transport.RoundTrip(req)
}

func TestALargeHeadOverHTTP2IsServedOrToldWhyNot(t *testing.T) {
	p := newProxy(t)
	large := http.Header{"X-Large": {strings.Repeat("a", 30<<10)}}
	if resp, err := p.getOverHTTP2(t.Context(), "/", large); err != nil || resp.StatusCode != http.StatusOK {
		t.Fatalf("got %v, %v", resp, err)
	}
	p.await("all is given back", func() bool { return p.budget.Held() == 0 })
	if err := p.budget.Account("", "a").Take(shareBytes); err != nil {
		t.Fatal(err)
	}
	// This much fits in one frame.
	resp, err := p.getOverHTTP2(t.Context(), "/", http.Header{"X-Large": {strings.Repeat("a", 15<<10)}})
	if err != nil || !strings.Contains(resp.Header.Get(credential.RefusedHeader), "too much data") {
		t.Errorf("got %v, %v", resp, err)
	}
}

func TestUnreadAnswersStayWithinTheShare(t *testing.T) {
	p := newProxy(t)
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	var bodies []io.Reader
	for range 8 {
		resp, err := p.getOverHTTP2(ctx, "/endless", http.Header{})
		if err != nil {
			t.Fatal(err)
		}
		bodies = append(bodies, resp.Body)
	}
	p.await("the share is full", func() bool { return p.budget.Held() == shareBytes })
	resp, err := p.getOverHTTP2(ctx, "/endless", http.Header{})
	if err != nil {
		t.Fatal(err)
	}
	// The stall is what is tested, and nothing outside tells when it has been noticed.
	p.await("one more that stalls is cut", func() bool {
		time.Sleep(2 * stallAfter)
		_, err := io.CopyN(io.Discard, resp.Body, 4*windowBytes)
		return err != nil
	})
	for _, body := range bodies {
		if _, err := io.CopyN(io.Discard, body, 4*windowBytes); err != nil {
			t.Errorf("one that had room: %v", err)
		}
	}
	cancel()
	p.await("all is given back", func() bool { return p.budget.Held() == 0 })
}

// However a connection's bytes are cut into reads, they cost the same.
func FuzzScanHeads(f *testing.F) {
	f.Add([]byte(frame(http2.FrameHeaders, "abc")+frame(http2.FrameContinuation, "d")), uint8(1))
	f.Add([]byte(frame(http2.FrameData, "")+frame(http2.FrameHeaders, "")), uint8(4))
	f.Fuzz(func(t *testing.T, frames []byte, step uint8) {
		data := append([]byte(http2Preface), frames...)
		pieces, got := new(HeadConn), int64(0)
		for piece := range slices.Chunk(data, int(step)+1) {
			got = pieces.scan(piece)
		}
		if want := new(HeadConn).scan(data); got != want {
			t.Fatalf("got %d, want %d", got, want)
		}
	})
}
