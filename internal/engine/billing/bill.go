package billing

import (
	"context"
	"crypto/rand"
	"slices"
	"sync"
	"time"

	"github.com/protoguard/protoguard/internal/count"
	"github.com/protoguard/protoguard/internal/engine/rate"
	"github.com/protoguard/protoguard/internal/engine/telemetry"
	"github.com/protoguard/protoguard/internal/expr"
	"github.com/protoguard/protoguard/internal/journal"
	"github.com/protoguard/protoguard/internal/limiter"
)

// An Account is one rule of one call, with what was read of the call before its handler could change it.
type Account struct {
	limit  *rate.Limit
	key    []string
	labels map[string]string
	// totals are the running totals of its rows. The Bill's mutex guards them.
	totals []total
}

type total struct {
	period         count.Period
	units, overage int64
}

// NewAccount evaluates l's key and labels for a call.
func NewAccount(l *rate.Limit, input expr.Call) (a *Account, err error) {
	a = &Account{limit: l}
	if a.key, err = l.KeyValues(input); err == nil {
		a.labels, err = l.LabelValues(input)
	}
	return a, err
}

// A Line is a final charge to an account.
type Line struct {
	*Account
	limiter.Item
}

// A Bill is the charges of one call. It is safe for concurrent use.
type Bill struct {
	books  *Books
	method string

	mu     sync.Mutex
	callID string
	ticket *journal.Ticket // of the latest rows
	unsent []Line          // for the hooks

	sending sync.Mutex // keeps a call's events in order
}

// Open begins the Bill of a call.
func (b *Books) Open(method string) *Bill { return &Bill{books: b, method: method} }

// Post hands lines to the ledger, and keeps them for Send. It waits for nothing. With ownRows they
// do not add to the call's rows, and have an ID of their own.
func (b *Bill) Post(lines []Line, ownRows bool) {
	b.mu.Lock()
	defer b.mu.Unlock()
	var rows []journal.Row
	var items []limiter.Item
	for _, line := range lines {
		if line.Units > 0 && b.books.Records(line.limit) {
			rows, items = append(rows, b.row(line, ownRows)), append(items, line.Item)
		}
		b.keep(line)
	}
	if len(rows) > 0 {
		posted := time.Now()
		b.ticket = new(b.books.ledger.Write(rows, func(i int, seq, total int64) { b.books.limiter.Committed(&items[i], seq, total, posted) }))
	}
}

func (b *Bill) row(line Line, own bool) journal.Row {
	if b.callID == "" {
		b.callID = journal.NewCallID()
	}
	a, id, period := line.Account, b.callID, line.Statement.Period
	if own {
		id += "/" + rand.Text()
	}
	i := slices.IndexFunc(a.totals, func(t total) bool { return t.period == period })
	if i < 0 {
		i, a.totals = len(a.totals), append(a.totals, total{period: period})
	}
	t := &a.totals[i]
	t.units, t.overage = t.units+line.Units, t.overage+line.Overage
	row := journal.Row{
		Counter: b.books.counter(a.limit, line.Counter(), a.key), CallID: id, Method: b.method, Period: period,
		Units: t.units, Overage: t.overage, Labels: a.labels, Time: line.Time,
	}
	if b.books.limiter.NeedsCheckpoint(&line.Item) {
		row.Checkpoint = line.Statement.Checkpoint
	}
	return row
}

// keep adds a line to one that still waits, so that a slow hook gets fewer events and no backlog.
func (b *Bill) keep(line Line) {
	if !b.books.isEvent(line) && len(line.limit.NotifyAt) == 0 {
		return
	}
	i := slices.IndexFunc(b.unsent, func(waiting Line) bool {
		return waiting.Account == line.Account && waiting.PeriodEnd.Equal(line.PeriodEnd) && waiting.Statement.Period == line.Statement.Period
	})
	if i < 0 {
		i, b.unsent = len(b.unsent), append(b.unsent, Line{})
	}
	waiting := b.unsent[i]
	if b.books.isEvent(line) {
		if b.books.units.Add(line.Units); waiting.Units == 0 {
			b.books.events.Add(1)
		}
	}
	line.Units, line.Overage = line.Units+waiting.Units, line.Overage+waiting.Overage
	b.unsent[i] = line
}

// isEvent is false for a line that only tells of the key's use.
func (b *Books) isEvent(line Line) bool { return line.Units > 0 && b.telemetry.WantsUsage() }

// Commit waits until the ledger has the rows. While that is down it returns early, and they wait there.
func (b *Bill) Commit() {
	b.mu.Lock()
	ticket := b.ticket
	b.mu.Unlock()
	if ticket != nil {
		_ = ticket.Wait() // the ledger reports its own failures
	}
}

// Send gives the hooks what has been posted. It returns once they have it all.
func (b *Bill) Send(ctx context.Context) {
	b.sending.Lock()
	defer b.sending.Unlock()
	b.send(ctx)
}

// SendSoon is Send in the background, for a call that is still running.
func (b *Bill) SendSoon(ctx context.Context) {
	b.mu.Lock()
	waiting := len(b.unsent) > 0
	b.mu.Unlock()
	if waiting && b.sending.TryLock() {
		go func() {
			defer b.sending.Unlock()
			b.send(ctx)
		}()
	}
}

func (b *Bill) send(ctx context.Context) {
	b.mu.Lock()
	lines := b.unsent
	b.unsent = nil
	b.mu.Unlock()
	for _, line := range lines {
		if b.books.isEvent(line) {
			b.books.telemetry.Usage(ctx, telemetry.UsageEvent{
				ID: rand.Text(), Method: b.method, Rule: line.limit.Name, Key: line.key, Units: line.Units, Overage: line.Overage,
				Labels: line.labels, PeriodEnd: line.PeriodEnd, Time: line.Time,
			})
			b.books.events.Add(-1)
			b.books.units.Add(-line.Units)
		}
		if line.Current {
			b.books.notify(ctx, b.method, line.limit, b.books.counter(line.limit, line.Counter(), line.key), &line.Statement)
		}
	}
}
