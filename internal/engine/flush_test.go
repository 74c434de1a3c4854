package engine

import (
	"context"
	"sync/atomic"
	"testing"

	"github.com/protoguard/protoguard/internal/engine/top"
	"github.com/protoguard/protoguard/internal/ground/drain"
	"github.com/protoguard/protoguard/internal/testing/expect"
	"github.com/protoguard/protoguard/internal/testing/prototest"
	"github.com/protoguard/protoguard/ratelimit"
	"github.com/protoguard/protoguard/rules"
)

type flushedTop struct {
	top.Store
	flushed atomic.Bool
}

func (s *flushedTop) Flush(context.Context) error {
	s.flushed.Store(true)
	return nil
}

func TestAStuckTrialHoldsUpNeitherTopNorClose(t *testing.T) {
	set, err := rules.Compile(prototest.File(t, `message M {} service S { rpc Call(M) returns (M) {
		option (protoguard.v1.method).rate_limit = {name: "all" track_top: true limit: {count: 1, per: "1h"}}; } }`), rules.Config{})
	expect.NoError(t, err)
	store, stuck := &flushedTop{}, &drain.Group{}
	stuck.Enter()
	defer stuck.Leave()
	e := &Engine{Backend: &Backend{Rules: set}, Top: store, config: &Config{CloseTimeout: 1}, trials: &trials{
		judging: stuck, limiter: func() *ratelimit.Limiter { return ratelimit.New(nil, ratelimit.Options{}) },
	}}
	e.trials.engine = e
	expect.NoError(t, e.startWatching())
	expect.Eventually(t, store.flushed.Load)

	var closed atomic.Bool
	go func() { closed.Store(e.closeStores() == nil) }()
	expect.Eventually(t, closed.Load)
}
