// Package nethttp puts plain net/http routes under the rules of a guard's methods.
package nethttp

import (
	"errors"
	"fmt"
	"net/http"

	"google.golang.org/protobuf/proto"

	"github.com/protoguard/protoguard/interceptor"
	"github.com/protoguard/protoguard/internal/engine"
)

// An Option configures [Middleware].
type Option func(*route)

// WithMaxBodySize sets how many bytes of a body the function that builds the request
// may read. They are kept in memory for the handler, which may read any number. The
// default is 4 MiB. Beyond it the caller gets 413.
func WithMaxBodySize(bytes int64) Option { return func(r *route) { r.maxBodySize = bytes } }

// WithMaxUploadSize sets the largest body of a request with an idempotency key. Such a
// body is read whole before the handler runs, and what exceeds [WithMaxBodySize] waits
// in a temporary file. The default is 1 GiB. Beyond it the caller gets 413.
func WithMaxUploadSize(bytes int64) Option { return func(r *route) { r.maxUploadSize = bytes } }

// Middleware puts a handler under the rules of a unary method such as
// "/shop.v1.Orders/Create". Put it inside middleware that logs, recovers,
// authenticates or compresses. Expressions see the handler's HTTP status as a code.
//
// Put [http.TimeoutHandler] outside it too. Inside, it returns while the handler still runs,
// and the call's locks and reservations end then.
//
// request builds the message that the rules read. It may read the body, and the handler
// still gets all of it. Its error is sent to the caller: with its code if it has one,
// and otherwise as a 400.
//
// A retry with an idempotency key must repeat that message, and the request's method, URL
// and body, unless the rule's fingerprint narrows that. See also [NoEffect].
//
// Middleware fails for a method that [interceptor.Guard.Do] would not run, and for one
// whose rules read response, since a plain handler has no such message.
func Middleware(guard *interceptor.Guard, fullMethod string, request func(*http.Request) (proto.Message, error), opts ...Option) (func(http.Handler) http.Handler, error) {
	rt := &route{build: request, maxBodySize: 4 << 20, maxUploadSize: 1 << 30}
	for _, opt := range opts {
		opt(rt)
	}
	var err error
	switch rt.target, err = engine.Of(guard).FindUnary(fullMethod); {
	case err != nil:
	case request == nil:
		err = errors.New("the function that builds the request is nil")
	case rt.maxBodySize <= 0:
		err = fmt.Errorf("WithMaxBodySize: %d is not above zero", rt.maxBodySize)
	case rt.maxUploadSize <= 0:
		err = fmt.Errorf("WithMaxUploadSize: %d is not above zero", rt.maxUploadSize)
	case rt.target.Rules != nil && rt.target.Rules.Reads.Response:
		err = fmt.Errorf("the rules of %s read response, which a plain route does not have; call Guard.Do in the handler instead", fullMethod)
	}
	if err != nil {
		return nil, fmt.Errorf("protoguard: nethttp.Middleware: %w", err)
	}
	if m := rt.target.Rules; m != nil {
		rt.rules = m.ForUploads()
	}
	return func(next http.Handler) http.Handler {
		return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) { rt.serve(w, r, next) })
	}, nil
}

type route struct {
	target                     engine.Target
	rules                      *engine.UploadMethod // nil if the method has none
	build                      func(*http.Request) (proto.Message, error)
	maxBodySize, maxUploadSize int64
}
