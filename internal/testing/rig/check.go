package rig

import (
	"context"
	"fmt"
	"runtime"
	"sync/atomic"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/protoguard/protoguard/internal/testing/conformance"
	"github.com/protoguard/protoguard/internal/testing/expect"
	"github.com/protoguard/protoguard/internal/testing/redistest"
)

// EachTopology runs f on the shared single node, Cluster and Sentinel deployment.
func EachTopology(t *testing.T, f func(t *testing.T, redis redistest.Endpoint)) {
	t.Helper()
	for _, name := range []string{"redis", "cluster", "sentinel"} {
		t.Run(name, func(t *testing.T) { f(t, redistest.Shared(t, name)) })
	}
}

// OverridePoll is in the keys that a guard polls for overrides.
const OverridePoll = ":o1:"

// Through is [redistest.Through] with a proxy that counts only what calls send,
// and not a guard's polls for overrides.
func Through(t testing.TB, e redistest.Endpoint) (*redistest.Proxy, redis.UniversalClient) {
	t.Helper()
	proxy, client := redistest.Through(t, e)
	proxy.Ignore(OverridePoll)
	return proxy, client
}

// A Tally counts outcomes.
type Tally map[string]int

// Flood makes n calls at once.
func Flood(n int, call func(i int) Result) Tally {
	results := make([]Result, n)
	conformance.AtOnce(n, func(i int) { results[i] = call(i) })
	tally := Tally{}
	for _, r := range results {
		tally[r.Outcome]++
	}
	return tally
}

// A Backend is a handler that counts its runs and answers "run <number>", or fails
// with the code in the request's N. A call with the header "hold" first waits for
// Release, or for the end of its context.
type Backend struct {
	runs    atomic.Int64
	release chan struct{}
	ended   <-chan struct{}
}

// NewBackend returns a Backend whose held calls end with the test.
func NewBackend(t testing.TB) *Backend {
	return &Backend{release: make(chan struct{}), ended: t.Context().Done()}
}

// Handle is a [Handler].
func (b *Backend) Handle(ctx context.Context, req *Request) (*Response, error) {
	run := b.runs.Add(1)
	if Header(ctx, "hold") != "" {
		select {
		case <-b.release:
		case <-b.ended:
		case <-ctx.Done():
			return nil, ctx.Err()
		}
	}
	return &Response{Text: fmt.Sprint("run ", run)}, status.Error(codes.Code(req.GetN()), "on request")
}

// Runs returns how often the handler has begun.
func (b *Backend) Runs() int { return int(b.runs.Load()) }

// AwaitRuns waits until the handler has begun n times.
func (b *Backend) AwaitRuns(t testing.TB, n int) {
	t.Helper()
	expect.Await(t, fmt.Sprint("run ", n), func() bool { return b.Runs() >= n })
}

// Release lets one held call go on.
func (b *Backend) Release(t testing.TB) {
	t.Helper()
	select {
	case b.release <- struct{}{}:
	case <-time.After(expect.Timeout):
		t.Fatal("no call is held")
	}
}

// Compute keeps a core busy for d, and then lets other goroutines run.
func Compute(d time.Duration) {
	for began := time.Now(); time.Since(began) < d; { //nolint:revive // spinning is the work
	}
	runtime.Gosched()
}
