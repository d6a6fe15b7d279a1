package httpapi

import (
	"errors"
	"fmt"
	"io"
	"net/http"
	"sync"
	"time"

	"google.golang.org/protobuf/proto"
)

// heartbeat keeps proxies from closing a quiet stream.
const heartbeat = 15 * time.Second

// sendEvents relays a stream as server-sent events. An error before the first
// message is an ordinary answer, and one after it is an event named "error".
// label gives each message's event name, and its id or "".
func sendEvents[M proto.Message](w http.ResponseWriter, recv func() (M, error), label func(M) (name, id string)) error {
	msg, err := recv()
	if err != nil {
		return err
	}
	w.Header().Set("Content-Type", "text/event-stream")
	w.Header().Set("Cache-Control", "no-store")
	w.Header().Set("X-Accel-Buffering", "no")

	var mu sync.Mutex
	write := func(format string, args ...any) bool {
		mu.Lock()
		defer mu.Unlock()
		_, err := fmt.Fprintf(w, format, args...)
		return errors.Join(err, http.NewResponseController(w).Flush()) == nil
	}
	defer every(heartbeat, func() { write(":\n\n") })()

	for ; err == nil; msg, err = recv() {
		// JSON escapes line breaks, so no output can forge an event.
		data, marshalErr := toJSON.Marshal(msg)
		if err = marshalErr; err != nil {
			break
		}
		name, id := label(msg)
		if id != "" {
			id = "id: " + id + "\n"
		}
		if !write("event: %s\n%sdata: %s\n\n", name, id, data) {
			return nil
		}
	}
	if !errors.Is(err, io.EOF) {
		write("event: error\ndata: %s\n\n", errorJSON(err))
		// For callers that only watch the transport, a cut must look like one.
		panic(http.ErrAbortHandler)
	}
	return nil
}

// every calls tick at intervals, until the returned function has returned.
func every(interval time.Duration, tick func()) (stop func()) {
	stopping := make(chan struct{})
	var ticking sync.WaitGroup
	ticking.Go(func() {
		for {
			select {
			case <-time.After(interval):
				tick()
			case <-stopping:
				return
			}
		}
	})
	return func() {
		close(stopping)
		ticking.Wait()
	}
}

// eventName is the name of the field that is set in a message's oneof "event".
func eventName(msg proto.Message) string {
	m := msg.ProtoReflect()
	if field := m.WhichOneof(m.Descriptor().Oneofs().ByName("event")); field != nil {
		return string(field.Name())
	}
	return "unknown"
}
