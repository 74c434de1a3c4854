package billing

import (
	"context"
	"fmt"
	"sync"
	"time"

	"github.com/protoguard/protoguard/internal/count"
	"github.com/protoguard/protoguard/internal/engine/rate"
	"github.com/protoguard/protoguard/internal/engine/telemetry"
	"github.com/protoguard/protoguard/internal/ground/duration"
	"github.com/protoguard/protoguard/internal/ground/keyhash"
	"github.com/protoguard/protoguard/internal/journal"
	"github.com/protoguard/protoguard/internal/limiter"
)

// maxNotices bounds what a process remembers. It only saves asking again.
const maxNotices = 100_000

// notices has the thresholds that some replica is known to have announced.
type notices struct {
	mu    sync.Mutex
	known map[notice]struct{}
}

type notice struct {
	counter keyhash.ID
	period  count.Period
	percent int64
}

func (all *notices) has(n notice) bool {
	all.mu.Lock()
	defer all.mu.Unlock()
	_, known := all.known[n]
	return known
}

func (all *notices) add(n notice) {
	all.mu.Lock()
	defer all.mu.Unlock()
	if all.known == nil || len(all.known) >= maxNotices {
		all.known = map[notice]struct{}{}
	}
	all.known[n] = struct{}{}
}

// notify announces the thresholds that a key's final use has reached, and that no replica has yet.
// One that cannot be claimed now is tried again at the key's next charge.
func (b *Books) notify(ctx context.Context, method string, l *rate.Limit, c journal.Counter, st *count.Statement) {
	ctx = context.WithoutCancel(ctx)
	for _, percent := range l.NotifyAt {
		n := notice{c.ID, st.Period, percent}
		if st.Included <= 0 || st.Period.End == 0 || st.Used*100 < st.Included*percent || b.notices.has(n) {
			continue
		}
		first, err := b.claim(ctx, l, c, n)
		if err != nil {
			b.telemetry.Incident(ctx, telemetry.ThresholdDelayed, method, l.Name, err)
			return
		}
		if b.notices.add(n); first {
			b.telemetry.Threshold(ctx, telemetry.ThresholdEvent{
				Method: method, Rule: l.Name, Key: c.Key, Percent: int(percent), Used: st.Used, Included: st.Included,
				PeriodEnd: time.UnixMicro(st.Period.End).UTC(),
			})
		}
	}
}

// claimLives outlast each kind of period.
var claimLives = map[string]time.Duration{
	duration.Hour: 3 * time.Hour, duration.Day: 2 * day, duration.Week: 8 * day, duration.Month: 32 * day, duration.Year: 367 * day, duration.Billing: 800 * day,
}

const day = 24 * time.Hour

// claim reports whether this replica is the first to ask. Without a ledger, a limit of one call decides that.
func (b *Books) claim(ctx context.Context, l *rate.Limit, c journal.Counter, n notice) (bool, error) {
	name := fmt.Sprintf("%d%% of %d-%d", n.percent, n.period.Start, n.period.End)
	if b.ledger != nil {
		return b.ledger.Once(ctx, c, name)
	}
	once := &limiter.Rule{
		Name: l.Name, Scope: "notify_at", Store: l.Bound.Store, OnStoreError: limiter.OnStoreErrorRefuse,
		Limits: []count.Limit{{Count: 1, Per: claimLives[l.Longest().Period]}},
	}
	d, err := b.limiter.Allow(ctx, once, c.ID.String()+" "+name)
	return err == nil && d.Allowed, err
}
