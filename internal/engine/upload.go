package engine

import (
	"context"

	"google.golang.org/protobuf/proto"
)

// An Upload is the transport of a call whose request has yet to be read, at a cost that
// the caller chooses, and is more than the message that the rules see.
type Upload interface {
	Transport

	// ReadRequest reads as much as the message needs. Its error has a code, and is the call's answer.
	ReadRequest() (proto.Message, error)
	// ReadRest reads what is left, for a call with an idempotency key. An error with a code
	// is the call's answer, and any other is the server's failure.
	ReadRest() error
	// Fingerprint extends the fingerprint of the message to all of the request.
	Fingerprint(ofMessage string) (string, error)
}

var uploadNotKept = incident{"upload_not_kept", "a request's body could not be kept"}

// An UploadMethod runs calls that come as an [Upload].
type UploadMethod struct{ method *Method }

// ForUploads returns m for calls that come as an [Upload].
func (m *Method) ForUploads() *UploadMethod { return &UploadMethod{m} }

// Run is [Method.Unary] for an Upload.
func (u *UploadMethod) Run(ctx context.Context, t Upload, handler func(ctx context.Context, record bool) Reply) (any, error) {
	request, err := t.ReadRequest()
	if err != nil {
		return nil, err
	}
	return u.method.Unary(ctx, t, request, handler)
}

// readRest reads all of an Upload before its key is claimed.
func (c *call) readRest() error {
	upload, ok := c.transport.(Upload)
	if !ok {
		return nil
	}
	err := upload.ReadRest()
	if _, _, coded := c.transport.Status(err); err == nil || coded {
		return err
	}
	c.incident(uploadNotKept, c.method.Idempotency.Name, err)
	return c.storeFailed(&c.method.Idempotency.Rule, err)
}
