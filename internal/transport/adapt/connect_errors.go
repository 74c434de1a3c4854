package adapt

import (
	"context"
	"errors"
	"os"
	"strings"

	"google.golang.org/genproto/googleapis/rpc/code"
	spb "google.golang.org/genproto/googleapis/rpc/status"
	"google.golang.org/protobuf/types/known/anypb"
)

// A ConnectVersion is how one major version of Connect treats errors.
type ConnectVersion interface {
	// NewError returns a Connect error that wraps cause, which may be nil.
	NewError(st *spb.Status, cause error) error
	// Status returns the status that Connect sends for its own error in err, or nil if there is none.
	Status(err error) *spb.Status
	// ShowsText reports whether Connect sends the text of errors that are not its own.
	ShowsText() bool
}

// Detail returns a detail of a Connect error as gRPC has it.
func Detail(typeName string, value []byte) *anypb.Any {
	return &anypb.Any{TypeUrl: "type.googleapis.com/" + TypeName(typeName), Value: value}
}

// TypeName returns the message's name in the type URL of a detail.
func TypeName(url string) string { return url[strings.LastIndexByte(url, '/')+1:] }

// Convert makes a Connect error of a gRPC status that comes from the engine: a refusal, or
// what on_reject or a variable's function chose to answer.
func (c *ConnectCall) Convert(err error) error {
	if sent, ok := err.(*sentError); ok { //nolint:errorlint // asSent returns it bare
		return sent.error
	}
	if st := GRPCStatus(err); st != nil && c.Version.Status(err) == nil {
		return c.Version.NewError(st, err)
	}
	return err
}

// FromHandler turns the guard's own errors into Connect errors, since a handler may pass them on
// from Spend, Peek or Do. It leaves any other gRPC status to Connect. That may be a back end's,
// whose code and text are not meant for this caller.
func (c *ConnectCall) FromHandler(err error) error {
	if err == nil {
		return nil
	}
	own := c.Engine.RefusalIn(err)
	if found, ok := errors.AsType[*statusError](err); own == nil && ok && !found.foreign {
		own = found
	}
	if own == nil || c.Version.Status(err) != nil {
		return err
	}
	return c.Version.NewError(GRPCStatus(own), err)
}

// A sentError is a handler's error that is not Connect's own.
type sentError struct {
	error
	// sent is the status that Connect sends for it, and a replay must tell no more. seen is the
	// status that expressions see, so that a rule on a gRPC status counts the same calls at every
	// door.
	sent, seen *spb.Status
}

func (e *sentError) Unwrap() error { return e.error }

func (c *ConnectCall) asSent(err error) error {
	if err = c.FromHandler(err); err == nil || c.Version.Status(err) != nil {
		return err
	}
	sent := &spb.Status{Code: int32(code.Code_UNKNOWN)}
	switch {
	case errors.Is(err, context.Canceled):
		sent.Code = int32(code.Code_CANCELLED)
	case errors.Is(err, context.DeadlineExceeded), errors.Is(err, os.ErrDeadlineExceeded):
		sent.Code = int32(code.Code_DEADLINE_EXCEEDED)
	}
	if c.Version.ShowsText() {
		sent.Message = string([]rune(err.Error())) // protobuf takes only UTF-8
	}
	if seen := GRPCStatus(err); seen != nil {
		return &sentError{err, sent, seen}
	}
	return &sentError{err, sent, sent}
}

func (c *ConnectCall) statusOf(err error) *spb.Status {
	if sent, ok := errors.AsType[*sentError](err); ok {
		return sent.seen
	}
	if st := c.Version.Status(err); st != nil {
		return st
	}
	return GRPCStatus(err)
}

// Status implements [engine.Transport].
func (c *ConnectCall) Status(err error) (code.Code, string, bool) {
	st := c.statusOf(err)
	return code.Code(st.GetCode()), st.GetMessage(), st != nil
}

// Details implements [engine.Transport].
func (c *ConnectCall) Details(err error) []*anypb.Any { return c.statusOf(err).GetDetails() }

// Error implements [engine.Transport].
func (c *ConnectCall) Error(st *spb.Status) error { return c.Version.NewError(st, nil) }
