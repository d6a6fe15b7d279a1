// Package limits holds the bounds that more than one part must agree on. Bounds
// on single fields are in the .proto files, and docs/limits.md lists them all.
package limits

const (
	// RequestBytes bounds one request message, or one JSON body.
	RequestBytes = 4 << 20
	// ResponseBytes bounds one answer, and so what a guest can make us hold.
	ResponseBytes = 9 << 20
	// HeaderBytes bounds a call's headers.
	HeaderBytes = 64 << 10
	// EnvBytes bounds the names and values of a set of variables together.
	EnvBytes = 512 << 10
	// ArgumentBytes is Linux's bound on one argument or variable.
	ArgumentBytes = 128<<10 - 1
	// Arguments is how many empty arguments fit in the 2 MiB that Linux has for all of a
	// command's. Each takes a pointer and a NUL.
	Arguments = 2 << 20 / 9
	// PathBytes is Linux's bound on a path.
	PathBytes = 4095
	// IdempotencyKeyBytes bounds an idempotency key.
	IdempotencyKeyBytes = 255

	// ChunkBytes is the most data that we put into one message of a stream.
	ChunkBytes = 128 << 10
	// StreamWindowBytes is how much of a stream each hop buffers. It is fixed,
	// because gRPC would otherwise grow it to 16 MiB.
	StreamWindowBytes = 1 << 20
	// GuestWindowBytes is how much of a stream the agent buffers, out of the
	// guest's own memory.
	GuestWindowBytes = 256 << 10
	// ConnWindowBytes is the same for all of a connection's streams in flight.
	ConnWindowBytes = 8 << 20

	// RelayBytes bounds what a gateway or a worker holds of the calls that it passes on.
	RelayBytes = 2 << 30
	// SandboxRelayBytes is the part of that for one sandbox: room for about 200 stalled HTTP downloads.
	SandboxRelayBytes = 512 << 20
	// ArrivingBytes bounds what a gateway or a worker holds of messages that have not arrived whole.
	ArrivingBytes = 2 << 30
	// SandboxArrivingBytes is the part of that for one guest's replies.
	SandboxArrivingBytes = 256 << 20
)
