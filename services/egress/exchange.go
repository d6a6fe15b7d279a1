package egress

import (
	"cmp"
	"context"
	"errors"
	"io"
	"net/http"
	"sync/atomic"

	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/credential"
	"github.com/airlock/airlock/pkg/outbound"
)

// exchange notes what became of one request.
type exchange struct {
	w              http.ResponseWriter
	entry          *airlockv1.EgressLogEntry
	viaBroker      bool
	sent, received atomic.Int64
	cached         atomic.Bool
	// out is nil unless the answer has a TLS connection to itself.
	out *cork
	// err is why the answer was Airlock's own.
	err error
}

func (x *exchange) sending(out *http.Request) {
	if out.Body != nil {
		out.Body = &counted{out.Body, &x.sent}
	}
}

func (x *exchange) answered(resp *http.Response) error {
	x.entry.Status = int32(resp.StatusCode)
	if !x.viaBroker {
		credential.StripOwnHeaders(resp.Header)
	} else if reason := resp.Header.Get(credential.RefusedHeader); reason != "" {
		x.err = &outbound.RefusedError{Reason: reason}
	} else if reason := resp.Header.Get(credential.FailedHeader); reason != "" {
		x.err = errors.New(reason)
	}
	body := &counted{resp.Body, &x.received}
	if upgraded, ok := resp.Body.(io.Writer); ok {
		resp.Body = &countedBothWays{body, upgraded, &x.sent}
	} else {
		resp.Body = &bulkAware{ReadCloser: cuttable{body, resp.Request.Context()}, out: x.out}
	}
	return nil
}

func (x *exchange) failed(err error) {
	if x.err, x.entry.Status = err, http.StatusBadGateway; x.viaBroker && !errors.Is(err, context.Canceled) {
		x.err = errors.New("the request needs a secret, and the secrets broker did not answer")
	}
	if _, refused := errors.AsType[*outbound.RefusedError](err); refused {
		x.entry.Status = http.StatusForbidden
	}
	outbound.Refuse(x.w, x.entry.Host, x.err)
}

// cuttable takes no end of a body for real once its request is cancelled: a host
// may answer our leaving by finishing the body early.
type cuttable struct {
	io.ReadCloser
	request context.Context
}

func (c cuttable) Read(p []byte) (int, error) {
	n, err := c.ReadCloser.Read(p)
	if err != nil {
		err = cmp.Or(c.request.Err(), err)
	}
	return n, err
}

type counted struct {
	io.ReadCloser
	read *atomic.Int64
}

func (c *counted) Read(p []byte) (int, error) {
	n, err := c.ReadCloser.Read(p)
	c.read.Add(int64(n))
	return n, err
}

type countedBothWays struct {
	*counted
	w       io.Writer
	written *atomic.Int64
}

func (c *countedBothWays) Write(p []byte) (int, error) {
	n, err := c.w.Write(p)
	c.written.Add(int64(n))
	return n, err
}
