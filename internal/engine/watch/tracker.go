// Package watch follows calls for operators. It counts the busiest keys of the rules with
// track_top, and has trials judge calls by candidate limits. Neither changes a call's answer.
package watch

import (
	"cmp"
	"context"
	"time"

	"github.com/protoguard/protoguard/internal/engine/telemetry"
	"github.com/protoguard/protoguard/internal/engine/top"
)

const flushInterval = 2 * time.Second

// Config says where a [Tracker] keeps its counts.
type Config struct {
	Top          top.Store
	Trials       *TrialStores // nil if there can be no trials
	Telemetry    *telemetry.Reporter
	CloseTimeout time.Duration
}

// A Tracker collects what watches count, and stores it in the background, on request and at Close.
type Tracker struct {
	config Config
	trials *trials // nil if there can be none

	requests        chan chan struct{} // each is closed once it is served
	stopping, ended chan struct{}
	giveUp          context.CancelFunc
}

// Start returns a Tracker that runs until it is closed.
func Start(c Config) *Tracker {
	ctx, giveUp := context.WithCancel(context.Background())
	t := &Tracker{config: c, requests: make(chan chan struct{}), stopping: make(chan struct{}), ended: make(chan struct{}), giveUp: giveUp}
	if c.Trials != nil {
		t.trials = newTrials(*c.Trials, c.Telemetry)
	}
	go t.run(ctx)
	return t
}

func (t *Tracker) run(ctx context.Context) {
	defer close(t.ended)
	ticker := time.NewTicker(flushInterval)
	defer ticker.Stop()
	for {
		select {
		case <-ticker.C: // without waiting for the trials, so that a slow one delays no other count
			t.store(ctx)
		case served := <-t.requests:
			t.trials.await(ctx)
			t.store(ctx)
			close(served)
		case <-t.stopping:
			t.trials.await(ctx)
			t.store(ctx)
			return
		}
	}
}

func (t *Tracker) store(ctx context.Context) {
	if err := cmp.Or(t.trials.flush(ctx), t.config.Top.Flush(ctx)); err != nil {
		t.config.Telemetry.Incident(ctx, telemetry.CountsNotStored, "", "", err)
	}
}

// Flush returns once all that has been counted is stored, or ctx has ended.
func (t *Tracker) Flush(ctx context.Context) {
	served := make(chan struct{})
	select {
	case t.requests <- served:
	case <-t.ended:
		return
	case <-ctx.Done():
	}
	select {
	case <-served:
	case <-ctx.Done():
	}
}

// Close stores the last counts, and gives up on them after CloseTimeout. Call it once.
func (t *Tracker) Close() error {
	defer t.giveUp()
	defer time.AfterFunc(t.config.CloseTimeout, t.giveUp).Stop()
	t.trials.stopWaiting()
	close(t.stopping)
	<-t.ended
	return nil
}
