package connectv2

import (
	"errors"

	"connectrpc.com/connect/v2"
	spb "google.golang.org/genproto/googleapis/rpc/status"

	"github.com/protoguard/protoguard/internal/transport/adapt"
)

// version is this package's [adapt.ConnectVersion].
type version struct{}

func (version) ShowsText() bool { return false }

func (version) Status(err error) *spb.Status {
	found, _ := errors.AsType[*connect.Error](err)
	switch {
	case found == nil:
		return nil
	case found.IsRemote(): // a back end's, which Connect does not pass on
		return &spb.Status{Code: int32(connect.CodeInternal)}
	}
	st := &spb.Status{Code: int32(found.Code()), Message: found.Message()}
	for _, detail := range found.Details() {
		st.Details = append(st.Details, adapt.Detail(detail.Type, detail.Value))
	}
	return st
}

func (version) NewError(st *spb.Status, cause error) error {
	err := connect.NewError(connect.Code(st.GetCode()), st.GetMessage()).WithCause(cause)
	for _, detail := range st.GetDetails() {
		err = err.WithDetail(&connect.ErrorDetail{Type: adapt.TypeName(detail.GetTypeUrl()), Value: detail.GetValue()})
	}
	return err
}
