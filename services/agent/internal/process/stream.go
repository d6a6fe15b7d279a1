package process

import (
	"errors"
	"io"
	"unicode/utf8"

	"google.golang.org/grpc"
	"google.golang.org/grpc/status"

	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/apierr"
	"github.com/airlock/airlock/services/agent/internal/output"
)

type eventStream = grpc.ServerStreamingServer[airlockv1.ProcessEvent]

// StreamExec implements airlockv1.ProcessServiceServer.
func (s *Service) StreamExec(req *airlockv1.StreamExecRequest, stream eventStream) error {
	p, reader, err := s.start(stream.Context(), req, options{openStdin: req.OpenStdin, terminal: req.Terminal}, true)
	if err != nil {
		return err
	}
	defer reader.Close()
	return (&sender{service: s, stream: stream, asText: req.TextOutput}).run(p, reader)
}

// AttachProcess implements airlockv1.ProcessServiceServer.
func (s *Service) AttachProcess(req *airlockv1.AttachProcessRequest, stream eventStream) error {
	p, err := s.find(req.ProcessId)
	if err != nil {
		return err
	}
	end := s.position(p.log.End())
	if req.Epoch != 0 && req.Epoch != end.Epoch {
		return apierr.WrongState.New("the position is from epoch %d, and the sandbox is in epoch %d; attach from the start", req.Epoch, end.Epoch)
	}
	if req.Offset > end.Offset {
		return apierr.OutOfRange.New("offset %d is past the end of the output, which is at %d", req.Offset, end.Offset)
	}
	out := &sender{service: s, stream: stream, asText: req.TextOutput, offset: req.Offset}
	// An earlier stream may have held back the start of a character.
	for i := range out.decoders {
		out.decoders[i].Decode(p.log.Before(output.Stream(i), req.Offset, utf8.UTFMax-1))
	}
	return out.run(p, p.log.Follow(req.Offset, false))
}

// sender turns a log into events.
type sender struct {
	service  *Service
	stream   eventStream
	asText   bool
	offset   int64
	decoders [2]output.Decoder
}

func (s *sender) run(p *process, reader *output.Reader) error {
	err := s.send(&airlockv1.ProcessEvent{Event: &airlockv1.ProcessEvent_Started{Started: s.service.describe(p)}})
	for err == nil {
		var piece output.Piece
		switch piece, err = reader.Next(s.stream.Context()); {
		case errors.Is(err, io.EOF):
			return s.sendExit(p.exit)
		case err != nil:
			return status.FromContextError(err).Err()
		}
		s.offset = piece.Next
		err = s.sendPiece(piece)
	}
	return err
}

func (s *sender) sendPiece(piece output.Piece) error {
	switch {
	case piece.Missed > 0:
		s.decoders = [2]output.Decoder{}
		return s.send(&airlockv1.ProcessEvent{Event: &airlockv1.ProcessEvent_Gap_{Gap: &airlockv1.ProcessEvent_Gap{MissedBytes: piece.Missed}}})
	case s.asText:
		return s.sendOutput(piece.Stream, &airlockv1.ProcessEvent_Output{Text: s.decoders[piece.Stream].Decode(piece.Data)})
	default:
		return s.sendOutput(piece.Stream, &airlockv1.ProcessEvent_Output{Data: piece.Data})
	}
}

func (s *sender) sendOutput(stream output.Stream, out *airlockv1.ProcessEvent_Output) error {
	switch {
	case out.Text == "" && len(out.Data) == 0:
		return nil
	case stream == output.Stdout:
		return s.send(&airlockv1.ProcessEvent{Event: &airlockv1.ProcessEvent_Stdout{Stdout: out}})
	default:
		return s.send(&airlockv1.ProcessEvent{Event: &airlockv1.ProcessEvent_Stderr{Stderr: out}})
	}
}

func (s *sender) sendExit(exit *airlockv1.Exit) error {
	for i := 0; s.asText && i < len(s.decoders); i++ {
		if err := s.sendOutput(output.Stream(i), &airlockv1.ProcessEvent_Output{Text: s.decoders[i].Flush()}); err != nil {
			return err
		}
	}
	return s.send(&airlockv1.ProcessEvent{Event: &airlockv1.ProcessEvent_Exit{Exit: exit}})
}

func (s *sender) send(event *airlockv1.ProcessEvent) error {
	event.Next = s.service.position(s.offset)
	return s.stream.Send(event)
}
