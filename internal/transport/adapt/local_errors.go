package adapt

import (
	"errors"

	spb "google.golang.org/genproto/googleapis/rpc/status"
	"google.golang.org/grpc/status"

	"github.com/protoguard/protoguard/internal/engine"
)

// foreignError marks, in a record's header, an error of Do's function that Connect would
// not have sent as it is. No transport sends this name.
const foreignError = ":foreign-error"

// A statusError is a gRPC status that Do or Peek has made. If a Connect handler returns it, the
// caller gets its code and text. The exception is a foreign one, which replays a back end's error.
type statusError struct {
	status  *status.Status
	foreign bool
}

func (e *statusError) Error() string              { return e.status.String() }
func (e *statusError) GRPCStatus() *status.Status { return e.status }
func (e *statusError) Unwrap() error              { return e.status.Err() }

// OwnError returns a gRPC status that a Connect handler may pass on to its caller.
func OwnError(st *status.Status) error { return &statusError{status: st} }

// Error implements [engine.Transport].
func (AnyErrors) Error(st *spb.Status) error { return OwnError(status.FromProto(st)) }

// RecordOrigin notes in r whether its error is neither Connect's nor the guard's.
func RecordOrigin(e *engine.Engine, r *engine.Reply) {
	own, ok := errors.AsType[*statusError](r.Err)
	if r.Err == nil || ok && !own.foreign || ConnectStatus(r.Err) != nil || e.RefusalIn(r.Err) != nil {
		return
	}
	if r.Header == nil {
		r.Header = map[string][]string{}
	}
	r.Header[foreignError] = []string{"true"}
}

// RestoreOrigin gives the error of a replay what [RecordOrigin] noted.
func RestoreOrigin(r engine.Reply) {
	if replayed, ok := errors.AsType[*statusError](r.Err); ok {
		replayed.foreign = len(r.Header[foreignError]) > 0
	}
}
