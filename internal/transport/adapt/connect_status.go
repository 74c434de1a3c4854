package adapt

import (
	"errors"
	"net/http"
	"strings"

	"google.golang.org/genproto/googleapis/rpc/code"
	spb "google.golang.org/genproto/googleapis/rpc/status"
	"google.golang.org/protobuf/types/known/anypb"
)

// Do and net/http routes accept Connect's errors, but their programs must not have to link
// Connect. So this file cannot name its types, and knows its errors by their methods.
type (
	connectError interface {
		error
		Message() string
		Unwrap() error
	}
	connectV1Error interface{ Meta() http.Header }
	connectV2Error interface{ IsRemote() bool }
)

// detailReaders has a function from each Connect adapter that the program links.
var detailReaders []func(error) []*anypb.Any

// RegisterConnectDetails lets [ConnectStatus] keep the details of one version's errors. read
// returns nil for any other error, and does not unwrap. Call it only from an init function.
func RegisterConnectDetails(read func(error) []*anypb.Any) {
	detailReaders = append(detailReaders, read)
}

// ConnectStatus returns the status of the outermost Connect error in err, of either version,
// or nil. It has details only if the program links that version's adapter.
func ConnectStatus(err error) *spb.Status {
	found, ok := errors.AsType[connectError](err)
	if !ok {
		return nil
	}
	_, isV1 := found.(connectV1Error)
	v2, isV2 := found.(connectV2Error)
	switch {
	case !isV1 && !isV2:
		return ConnectStatus(found.Unwrap())
	case isV2 && v2.IsRemote(): // a back end's, which v2 never passes on
		return &spb.Status{Code: int32(code.Code_INTERNAL)}
	}
	st := &spb.Status{Code: int32(codeOf(found)), Message: found.Message()}
	for _, read := range detailReaders {
		st.Details = append(st.Details, read(found)...)
	}
	return st
}

// codeOf reads the error's text, which is "code" or "code: message". The Connect protocol fixes
// the names of the codes. They are gRPC's in lower case, with one in another spelling.
func codeOf(err connectError) code.Code {
	name, _, _ := strings.Cut(err.Error(), ":")
	if name == "canceled" {
		return code.Code_CANCELLED
	}
	if number := code.Code_value[strings.ToUpper(name)]; number != 0 { // an error is never OK
		return code.Code(number)
	}
	return code.Code_UNKNOWN
}
