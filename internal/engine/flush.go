package engine

import (
	"cmp"
	"context"
	"slices"
	"time"

	"github.com/protoguard/protoguard/rules"
)

const flushInterval = 2 * time.Second

// A flusher stores what watches have counted: in the background, on request, and at Close.
type flusher struct {
	requests        chan chan struct{} // each is closed once it is served
	stopping, ended chan struct{}
}

// startWatching opens what track_top and trials need, where the rules allow either.
func (e *Engine) startWatching() (err error) {
	tracks := func(p *rules.Plan) bool {
		return slices.ContainsFunc(p.RateLimits, func(l *rules.RateLimit) bool { return l.TrackTop })
	}
	if e.Watcher != nil {
		if e.trials, err = newTrials(e); err != nil {
			return err
		}
	} else if !slices.ContainsFunc(e.Rules.Plans(), tracks) {
		return nil
	}
	f := &flusher{requests: make(chan chan struct{}), stopping: make(chan struct{}), ended: make(chan struct{})}
	ctx, giveUp := context.WithCancel(context.Background())
	go f.run(func() { e.trials.await(ctx) }, func() {
		if err := cmp.Or(e.trials.flush(ctx), e.Top.Flush(ctx)); err != nil {
			e.telemetry.incident(ctx, countsNotStored, "", "", err)
		}
	})
	e.flusher, e.closers = f, append(e.closers, func() error {
		defer giveUp()
		defer time.AfterFunc(e.config.CloseTimeout, giveUp).Stop()
		e.trials.stopWaiting()
		close(f.stopping)
		<-f.ended
		return nil
	})
	return nil
}

// run does not await the trials on a tick, so that a slow one delays no other count.
func (f *flusher) run(awaitTrials, flush func()) {
	defer close(f.ended)
	ticker := time.NewTicker(flushInterval)
	defer ticker.Stop()
	for {
		select {
		case <-ticker.C:
			flush()
		case served := <-f.requests:
			awaitTrials()
			flush()
			close(served)
		case <-f.stopping:
			awaitTrials()
			flush()
			return
		}
	}
}

// Flush makes what this replica has counted for top and for trials visible to operators.
func (e *Engine) Flush(ctx context.Context) {
	if e.flusher == nil {
		return
	}
	served := make(chan struct{})
	select {
	case e.flusher.requests <- served:
	case <-e.flusher.ended:
		return
	case <-ctx.Done():
	}
	select {
	case <-served:
	case <-ctx.Done():
	}
}
