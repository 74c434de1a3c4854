package adapt

import (
	"errors"

	"google.golang.org/genproto/googleapis/rpc/code"
	spb "google.golang.org/genproto/googleapis/rpc/status"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/anypb"
)

// GRPCErrors is the part of an [engine.Transport] whose errors are gRPC statuses.
type GRPCErrors struct{}

// Status implements [engine.Transport].
func (GRPCErrors) Status(err error) (code.Code, string, bool) {
	st, ok := status.FromError(err)
	return code.Code(st.Code()), st.Message(), ok
}

// Details implements [engine.Transport].
func (GRPCErrors) Details(err error) []*anypb.Any { return status.Convert(err).Proto().GetDetails() }

// Error implements [engine.Transport].
func (GRPCErrors) Error(st *spb.Status) error { return status.ErrorProto(st) }

// AnyErrors is [GRPCErrors] for functions that may also return Connect's errors.
type AnyErrors struct{ GRPCErrors }

// Status implements [engine.Transport].
func (e AnyErrors) Status(err error) (code.Code, string, bool) {
	if st := ConnectStatus(err); st != nil {
		return code.Code(st.GetCode()), st.GetMessage(), true
	}
	return e.GRPCErrors.Status(err)
}

// Details implements [engine.Transport].
func (e AnyErrors) Details(err error) []*anypb.Any {
	if st := ConnectStatus(err); st != nil {
		return st.GetDetails()
	}
	return e.GRPCErrors.Details(err)
}

// GRPCStatus returns the gRPC status in err, or nil. As Connect does, it leaves out the text of any wrapper.
func GRPCStatus(err error) *spb.Status {
	found, ok := errors.AsType[interface {
		error
		GRPCStatus() *status.Status
	}](err)
	if !ok {
		return nil
	}
	return found.GRPCStatus().Proto()
}
