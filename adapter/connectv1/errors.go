package connectv1

import (
	"cmp"
	"errors"

	"connectrpc.com/connect"
	spb "google.golang.org/genproto/googleapis/rpc/status"
	"google.golang.org/protobuf/types/known/anypb"

	"github.com/protoguard/protoguard/internal/transport/adapt"
)

// version is this package's [adapt.ConnectVersion].
type version struct{}

func (version) ShowsText() bool { return true }

func (version) Status(err error) *spb.Status {
	found, _ := errors.AsType[*connect.Error](err)
	if found == nil {
		return nil
	}
	return &spb.Status{Code: int32(cmp.Or(found.Code(), connect.CodeUnknown)), Message: found.Message(), Details: details(found)} // an error is never OK
}

func init() { adapt.RegisterConnectDetails(details) }

// details returns nil unless err itself is an error of this version.
func details(err error) (all []*anypb.Any) {
	if own, _ := err.(*connect.Error); own != nil { //nolint:errorlint // one that it wraps has another status
		for _, detail := range own.Details() {
			all = append(all, adapt.Detail(detail.Type(), detail.Bytes()))
		}
	}
	return all
}

func (version) NewError(st *spb.Status, cause error) error {
	err := connect.NewError(connect.Code(st.GetCode()), &messageError{st.GetMessage(), cause})
	for _, packed := range st.GetDetails() {
		detail, _ := connect.NewErrorDetail(packed) // takes an Any as it is
		err.AddDetail(detail)
	}
	return err
}

// A messageError gives its cause another text, since Connect sends that of the error it wraps.
type messageError struct {
	message string
	cause   error
}

func (e *messageError) Error() string { return e.message }
func (e *messageError) Unwrap() error { return e.cause }
