package nethttp

import (
	"errors"
	"fmt"
	"net/http"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	"github.com/protoguard/protoguard/internal/transport/adapt"
	"github.com/protoguard/protoguard/internal/transport/httpapi"
)

// ReadRequest implements [engine.Upload] with the route's function.
func (t *transport) ReadRequest() (proto.Message, error) {
	if m := t.route.target.Rules; m != nil {
		if err := adapt.CheckKey(m, t.request.Header.Values(httpapi.KeyHeader)); err != nil {
			return nil, err
		}
	}
	copied := t.request.WithContext(t.request.Context()) // so that the handler parses forms afresh
	copied.Body = &t.body
	defer removeFiles(copied, t.request)
	request, err := t.route.build(copied)
	if t.body.err != nil { // even if the function has swallowed it, as FormValue does
		err = t.body.err
	}
	if err != nil {
		return nil, badRequest(err)
	}
	if err := t.route.target.CheckRequest(request); err != nil {
		return nil, status.Error(codes.Internal, "the route's function built the wrong request: "+err.Error())
	}
	return request, nil
}

// ReadRest implements [engine.Upload]. It finds a broken upload before the key is claimed,
// so the handler never sees half a request, and the retry that brings the whole one runs.
func (t *transport) ReadRest() error {
	if err := t.body.readRest(t.route.maxUploadSize); err != nil {
		return err
	}
	if t.body.err != nil {
		return badRequest(t.body.err)
	}
	t.complete = true
	return nil
}

// Fingerprint implements [engine.Upload].
func (t *transport) Fingerprint(ofMessage string) (string, error) {
	t.messageFingerprint = ofMessage
	sum, err := digest(t.request, &t.body)
	return ofMessage + string(sum), err
}

// A tooLargeError is answered with 413, for which there is no code.
type tooLargeError struct{ status *status.Status }

func (e *tooLargeError) Error() string              { return e.status.Message() }
func (e *tooLargeError) GRPCStatus() *status.Status { return e.status }

func badRequest(err error) error {
	if tooLarge, ok := errors.AsType[*http.MaxBytesError](err); ok {
		return &tooLargeError{status.New(codes.InvalidArgument, fmt.Sprintf("the request body is larger than %d bytes", tooLarge.Limit))}
	}
	if codedStatus(err) == nil {
		return status.Error(codes.InvalidArgument, err.Error())
	}
	return err
}

// removeFiles cleans up after a form that was parsed on a copy of a request. The server does so only for its own.
func removeFiles(copied, original *http.Request) {
	if form := copied.MultipartForm; form != nil && form != original.MultipartForm {
		_ = form.RemoveAll()
	}
}
