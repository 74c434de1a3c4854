package override

import (
	"context"
	"errors"
	"log/slog"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/protoguard/protoguard/internal/redislink"
)

const (
	pollInterval = 250 * time.Millisecond
	// In an outage, which the link logs, only the first poll is sent. This many
	// failures in a row have another cause, such as an ACL.
	suspectFailures = 3
)

// unknown stands for the table until the first poll has ended.
var unknown = &Table{}

// A Watcher keeps a replica's copy of the overrides. While Redis is away the copy
// stays, and its timed overrides end by the local clock. Nil watches nothing.
type Watcher struct {
	table atomic.Pointer[Table]
	store *Store

	stop           context.CancelFunc
	started, ended chan struct{}

	polling  sync.Mutex // keeps an old reply from following a newer one
	version  string
	failures int

	mu        sync.Mutex
	overrides []*Override
	redisTime time.Time // as of localTime
	localTime time.Time
	nextEnd   *time.Timer
}

// Watch starts polling, and does not wait for Redis.
func Watch(store *Store) *Watcher {
	ctx, stop := context.WithCancel(context.Background())
	w := &Watcher{store: store, stop: stop, started: make(chan struct{}), ended: make(chan struct{})}
	w.table.Store(unknown)
	go w.run(ctx)
	return w
}

// Table returns the overrides in force, for the price of one atomic load. Only a
// call that overtakes the first poll waits, so that a restart opens no gap. If
// that poll times out, the link's breaker spares the call a second timeout.
func (w *Watcher) Table(ctx context.Context) *Table {
	if w == nil {
		return nil
	}
	if t := w.table.Load(); t != unknown {
		return t
	}
	select {
	case <-w.started:
		return w.table.Load()
	case <-ctx.Done():
		return nil
	}
}

// Close stops polling.
func (w *Watcher) Close() error {
	w.stop()
	<-w.ended
	w.mu.Lock()
	defer w.mu.Unlock()
	w.stopTimer()
	return nil
}

func (w *Watcher) run(ctx context.Context) {
	defer close(w.ended)
	w.Poll(ctx)
	w.table.CompareAndSwap(unknown, nil)
	close(w.started)
	ticker := time.NewTicker(pollInterval)
	defer ticker.Stop()
	for {
		select {
		case <-ticker.C:
			w.Poll(ctx)
		case <-ctx.Done():
			return
		}
	}
}

// Poll brings the copy up to date. A failure leaves it as it is.
func (w *Watcher) Poll(ctx context.Context) {
	if w == nil {
		return
	}
	w.polling.Lock()
	defer w.polling.Unlock()
	l, err := w.store.run(ctx, false, "read", w.version)
	if err != nil {
		w.failed(err)
		return
	}
	w.failures = 0
	w.mu.Lock()
	defer w.mu.Unlock()
	// Taken after the reply, so that the estimate of Redis's time is never ahead.
	w.redisTime, w.localTime = l.Now, time.Now()
	if l.status != w.version {
		w.version = l.status
		w.adopt(l.Overrides)
	}
	w.expire()
}

func (w *Watcher) failed(err error) {
	if errors.Is(err, redislink.ErrNotSent) {
		return
	}
	if w.failures++; w.failures == suspectFailures {
		w.store.link.Logger().Warn("protoguard: overrides cannot be read, so changes to them do not reach this server", "error", err)
	}
}

func (w *Watcher) now() time.Time { return w.redisTime.Add(time.Since(w.localTime)) }

// expire drops what has ended, and sets the timer for the next. It does not rely
// on the polls, one of which may hang for the whole store timeout.
func (w *Watcher) expire() {
	now := w.now()
	ended := func(o *Override) bool { return o.endedBy(now) }
	if slices.ContainsFunc(w.overrides, ended) {
		w.adopt(slices.DeleteFunc(slices.Clone(w.overrides), ended))
	}
	var next time.Time
	for _, o := range w.overrides {
		if !o.Ends.IsZero() && (next.IsZero() || o.Ends.Before(next)) {
			next = o.Ends
		}
	}
	w.stopTimer()
	if !next.IsZero() {
		w.nextEnd = time.AfterFunc(next.Sub(now), func() {
			w.mu.Lock()
			defer w.mu.Unlock()
			if w.nextEnd != nil {
				w.expire()
			}
		})
	}
}

func (w *Watcher) stopTimer() {
	if w.nextEnd != nil {
		w.nextEnd.Stop()
		w.nextEnd = nil
	}
}

// adopt puts overrides in force, and logs each difference.
func (w *Watcher) adopt(overrides []*Override) {
	before := map[string]*Override{}
	for _, o := range w.overrides {
		before[o.ID] = o
	}
	w.overrides = overrides
	w.table.Store(NewTable(overrides))

	logger := w.store.link.Logger()
	for _, o := range overrides {
		old := before[o.ID]
		delete(before, o.ID)
		switch {
		case old != nil && old.Set.Equal(o.Set):
		case o.Unreadable:
			logger.Warn("protoguard: override is unreadable, and ignored", "id", o.ID)
		default:
			logger.LogAttrs(context.Background(), slog.LevelInfo, "protoguard: override applied", o.attributes()...)
		}
	}
	for _, o := range before {
		cause := "cleared"
		if o.endedBy(w.now()) {
			cause = "ended"
		}
		logger.LogAttrs(context.Background(), slog.LevelInfo, "protoguard: override dropped", append(o.attributes(), slog.String("cause", cause))...)
	}
}

func (o *Override) attributes() []slog.Attr {
	attributes := []slog.Attr{
		slog.String("id", o.ID), slog.String("rule", o.Rule), slog.String("effect", o.Effect()),
		slog.String("method", o.Method), slog.String("key_hash", o.Key), slog.String("note", o.Note),
	}
	if !o.Ends.IsZero() {
		attributes = append(attributes, slog.String("ends", o.Ends.Format(time.RFC3339)))
	}
	return slices.DeleteFunc(attributes, func(a slog.Attr) bool { return a.Value.String() == "" })
}
