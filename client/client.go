// Package client is the calling side of protoguard: a gRPC interceptor that gives
// each unary call an idempotency key, and retries it where that is safe.
//
// A call is repeated in two cases only. Either the server's guard refused it and
// said when to come back, so its handler has not run. Or it failed with
// UNAVAILABLE or a RetryInfo, and the method's descriptor proves a repeat
// harmless: by its idempotency_level, or by an idempotency rule that surely
// covers this very call.
//
// A call that an overloaded server has shed is retried at most twice, and all such
// retries together add at most a tenth to the calls that succeed.
//
// The package links neither CEL nor Redis.
package client

import (
	"context"
	"slices"
	"sync"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/reflect/protoregistry"

	"github.com/protoguard/protoguard/internal/ground/retry"
)

const defaultAttempts = 5

// An Option configures [UnaryClientInterceptor].
type Option func(*retrier)

// WithMaxAttempts bounds how often a call is sent, the first time included.
// The default is 5. With 1 or less, calls get a key but are never retried.
func WithMaxAttempts(n int) Option { return func(r *retrier) { r.attempts = n } }

// WithFiles gives the descriptors of the methods, for a program that has no
// generated code for them. The default, and nil, is [protoregistry.GlobalFiles].
func WithFiles(files *protoregistry.Files) Option {
	return func(r *retrier) {
		if files != nil {
			r.files = files
		}
	}
}

// UnaryClientInterceptor returns the interceptor, which is safe for concurrent
// use. It never changes the caller's request, and keeps a key that the caller set.
//
// It does not begin a wait that would outlast the call's deadline, or that is over a minute if the
// call has no deadline. The caller then gets the error at once.
func UnaryClientInterceptor(opts ...Option) grpc.UnaryClientInterceptor {
	r := &retrier{attempts: defaultAttempts, files: protoregistry.GlobalFiles}
	for _, opt := range opts {
		opt(r)
	}
	return r.intercept
}

type retrier struct {
	attempts  int
	files     *protoregistry.Files
	contracts sync.Map // full method name to *contract
	budget    budget
}

func (r *retrier) intercept(ctx context.Context, method string, req, reply any,
	conn *grpc.ClientConn, invoke grpc.UnaryInvoker, opts ...grpc.CallOption,
) error {
	contract := r.contract(method)
	ctx, req, keyed := contract.key.attach(ctx, req)
	start := time.Now()
	var doubt error // the error of the latest attempt that may have run the handler
	shed := 0
	for attempt := 1; ; attempt++ {
		var trailer metadata.MD
		err := invoke(ctx, method, req, reply, conn, append(slices.Clip(opts), grpc.Trailer(&trailer))...)
		if err == nil {
			r.budget.earn()
			return nil
		}
		f := readFailure(method, err, trailer)
		switch {
		case !f.refused:
			doubt = err
		case doubt != nil && f.aboutKey:
			err = withEarlier(err, doubt)
		case doubt != nil:
			err = doubt // the refusal would tell the caller that nothing has happened
		}
		wait, ok := f.pause(ctx, attempt)
		safe := doubt == nil || contract.repeatable(keyed, time.Since(start)+wait)
		if !ok || !safe || attempt >= r.attempts {
			return err
		}
		if f.overloaded {
			if shed++; shed > maxShedRetries || !r.budget.spend() {
				return err
			}
		}
		if !retry.Sleep(ctx, wait) {
			return status.FromContextError(ctx.Err()).Err()
		}
	}
}

func (r *retrier) contract(method string) *contract {
	cached, _ := r.contracts.Load(method)
	if c, ok := cached.(*contract); ok {
		return c
	}
	c := readContract(r.files, method)
	if c == nil {
		return &contract{key: defaultKey} // not cached: a proxy's callers choose the names
	}
	r.contracts.Store(method, c)
	return c
}
