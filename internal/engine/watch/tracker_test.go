package watch

import (
	"context"
	"sync/atomic"
	"testing"

	"github.com/protoguard/protoguard/internal/engine/top"
	"github.com/protoguard/protoguard/internal/testing/expect"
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
	store := &flushedTop{}
	tracker := Start(Config{Top: store, Trials: &TrialStores{}, CloseTimeout: 1})
	tracker.trials.mu.Lock()
	stuck := tracker.trials.judging
	tracker.trials.mu.Unlock()
	stuck.Enter()
	defer stuck.Leave()
	expect.Eventually(t, store.flushed.Load)

	var closed atomic.Bool
	go func() { closed.Store(tracker.Close() == nil) }()
	expect.Eventually(t, closed.Load)
}
