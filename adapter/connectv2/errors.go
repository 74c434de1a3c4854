package connectv2

import (
	"errors"

	"connectrpc.com/connect/v2"
	spb "google.golang.org/genproto/googleapis/rpc/status"
	"google.golang.org/protobuf/types/known/anypb"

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
	return &spb.Status{Code: int32(found.Code()), Message: found.Message(), Details: details(found)}
}

func init() { adapt.RegisterConnectDetails(details) }

// details returns nil unless err itself is an error of this version.
func details(err error) (all []*anypb.Any) {
	if own, _ := err.(*connect.Error); own != nil { //nolint:errorlint // one that it wraps has another status
		for _, detail := range own.Details() {
			all = append(all, adapt.Detail(detail.Type, detail.Value))
		}
	}
	return all
}

func (version) NewError(st *spb.Status, cause error) error {
	err := connect.NewError(connect.Code(st.GetCode()), st.GetMessage()).WithCause(cause)
	for _, detail := range st.GetDetails() {
		err = err.WithDetail(&connect.ErrorDetail{Type: adapt.TypeName(detail.GetTypeUrl()), Value: detail.GetValue()})
	}
	return err
}
