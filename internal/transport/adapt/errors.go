package adapt

import (
	"errors"
	"reflect"
	"strings"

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

// ConnectStatus returns the status of the Connect error in err, of either version,
// or nil. It serves Do and net/http, whose programs must not have to link Connect, and
// so cannot name its types. The Connect adapters use a [ConnectVersion] instead.
func ConnectStatus(err error) *spb.Status {
	found, ok := errors.AsType[interface {
		error
		Message() string
		Unwrap() error
	}](err)
	if !ok {
		return nil
	}
	v := reflect.ValueOf(found)
	if v.Kind() != reflect.Pointer || v.IsNil() || !strings.HasPrefix(v.Type().Elem().PkgPath(), "connectrpc.com/connect") {
		return ConnectStatus(found.Unwrap())
	}
	if v2, ok := found.(interface{ IsRemote() bool }); ok && v2.IsRemote() {
		return &spb.Status{Code: int32(code.Code_INTERNAL)} // a back end's, which v2 never passes on
	}
	st := &spb.Status{Code: int32(v.MethodByName("Code").Call(nil)[0].Uint()), Message: found.Message()}
	if st.GetCode() == 0 { // an error is never OK
		st.Code = int32(code.Code_UNKNOWN)
	}
	for _, detail := range v.MethodByName("Details").Call(nil)[0].Seq2() {
		var name string
		var value []byte
		if v1, ok := reflect.TypeAssert[connectV1Detail](detail); ok {
			name, value = v1.Type(), v1.Bytes()
		} else {
			name, value = detail.Elem().FieldByName("Type").String(), detail.Elem().FieldByName("Value").Bytes()
		}
		st.Details = append(st.Details, Detail(name, value))
	}
	return st
}

type connectV1Detail interface {
	Type() string
	Bytes() []byte
}
