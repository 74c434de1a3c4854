package proxy

import (
	"context"
	"errors"
	"sync/atomic"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/connectivity"
)

// dialGrace is how long a probe waits for a connection that is being made.
const dialGrace = 250 * time.Millisecond

// Ready fails unless the upstream and the identity service can be reached, and [Proxy.CheckIdentity] passes.
func (p *Proxy) Ready(ctx context.Context) error {
	if !p.upstream.first.reachable(ctx) {
		return errors.New("the upstream is not connected")
	}
	if p.identity != nil && !p.identity.conn.reachable(ctx) {
		return errors.New("the identity service is not connected")
	}
	return p.CheckIdentity(ctx)
}

// CheckIdentity fails if the identity service answers, and is surely set up wrongly.
func (p *Proxy) CheckIdentity(ctx context.Context) error {
	plans := p.guard.Engine.Rules.Plans()
	if p.identity == nil || len(plans) == 0 {
		return nil
	}
	return p.identity.check(ctx, plans[0].FullMethod)
}

// A watched connection remembers whether it was last seen to work.
type watched struct {
	*grpc.ClientConn
	worked atomic.Bool
}

// reachable has an idle connection dial again. Healthy servers close old connections, so
// the last verdict holds until that dial has failed.
func (w *watched) reachable(ctx context.Context) bool {
	ctx, cancel := context.WithTimeout(ctx, dialGrace)
	defer cancel()
	for {
		state := w.GetState()
		if state != connectivity.Idle && state != connectivity.Connecting {
			w.worked.Store(state == connectivity.Ready)
			return state == connectivity.Ready
		}
		if w.Connect(); !w.WaitForStateChange(ctx, state) {
			return w.worked.Load()
		}
	}
}
