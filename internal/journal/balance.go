package journal

import (
	"context"
	"database/sql"
	"sync"

	"github.com/protoguard/protoguard/internal/count"
	"github.com/protoguard/protoguard/internal/ground/keyhash"
)

// balanceSQL returns the parts of several balances, one to a row. A key's period may come to end
// earlier than a former one, so its latest periods are those last used among the last to end.
const balanceSQL = `
SELECT asked.n, part.* FROM unnest($1::text::text[], $2::text::bytea[]) WITH ORDINALITY AS asked (namespace, counter, n)
CROSS JOIN LATERAL (
    SELECT 'seq' AS kind, seq, 0::bigint AS units, 0::bigint AS number, NULL::timestamptz AS since, NULL::timestamptz AS until, NULL::bytea AS value
    FROM protoguard_counters WHERE counter = asked.counter AND namespace = asked.namespace
    UNION ALL (
        SELECT 'use', 0, units, 0, period_start, period_end, NULL FROM (
            SELECT * FROM protoguard_balances WHERE counter = asked.counter AND namespace = asked.namespace
            ORDER BY period_end DESC, period_start DESC LIMIT 8
        ) AS last ORDER BY used_at DESC, period_end DESC, period_start DESC LIMIT 2
    )
    UNION ALL
    SELECT 'checkpoint', seq, 0, taken_at, NULL, NULL, value
    FROM protoguard_checkpoints WHERE counter = asked.counter AND namespace = asked.namespace
    UNION ALL
    SELECT kind, seq, units, grant_id, made_at, expires_at, NULL
    FROM protoguard_adjustments WHERE counter = asked.counter AND namespace = asked.namespace AND seq > coalesce(
        (SELECT seq FROM protoguard_checkpoints WHERE counter = asked.counter AND namespace = asked.namespace), 0)
    OFFSET 0 -- keeps the look-ups by index, whatever the planner thinks of the tables' sizes
) AS part ORDER BY part.seq`

type balancePart struct {
	n                  int
	kind               string
	seq, units, number int64
	since, until       sql.NullTime
	value              []byte
}

// A reader gathers the callers of Balance while a query runs.
type reader struct {
	mu      sync.Mutex
	waiting []*reading
	busy    bool
}

// A reading is one query.
type reading struct {
	counters []counterID
	balances []count.Balance
	err      error
	done     chan struct{}
}

// Balance reads one consistent snapshot. Concurrent calls share a query, which begins after the call does.
// It fails at once while PostgreSQL is known to be down, and is bounded in time. An unknown counter has a zero Balance.
func (l *Ledger) Balance(ctx context.Context, namespace string, id keyhash.ID) (count.Balance, error) {
	if err := l.down(); err != nil {
		return count.Balance{}, err
	}
	r := &l.reader
	r.mu.Lock()
	if n := len(r.waiting); n == 0 || len(r.waiting[n-1].counters) == maxBatch {
		r.waiting = append(r.waiting, &reading{done: make(chan struct{})})
	}
	mine := r.waiting[len(r.waiting)-1]
	index := len(mine.counters)
	mine.counters = append(mine.counters, counterID{namespace, id})
	if !r.busy {
		r.busy = true
		go l.readAll()
	}
	r.mu.Unlock()

	select {
	case <-ctx.Done():
		return count.Balance{}, ctx.Err()
	case <-mine.done:
	}
	if mine.err != nil {
		return count.Balance{}, mine.err
	}
	return mine.balances[index], nil
}

func (l *Ledger) readAll() {
	for next := l.reader.take(); next != nil; next = l.reader.take() {
		if next.err = l.down(); next.err == nil {
			if next.balances, next.err = l.balances(context.Background(), next.counters); next.err != nil {
				l.failed(next.err)
			}
		}
		close(next.done)
	}
}

func (r *reader) take() *reading {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.busy = len(r.waiting) > 0; !r.busy {
		return nil
	}
	next := r.waiting[0]
	r.waiting[0], r.waiting = nil, r.waiting[1:]
	return next
}

func (l *Ledger) balances(ctx context.Context, counters []counterID) ([]count.Balance, error) {
	var namespaces, ids array
	for _, c := range counters {
		namespaces.text(c.namespace)
		ids.bytes(c.id[:])
	}
	parts, err := query(ctx, l, balanceSQL, []any{namespaces.String(), ids.String()}, func(rows *sql.Rows) (p balancePart, err error) {
		err = rows.Scan(&p.n, &p.kind, &p.seq, &p.units, &p.number, &p.since, &p.until, &p.value)
		return p, err
	})
	if err != nil {
		return nil, err
	}
	balances := make([]count.Balance, len(counters))
	for _, p := range parts {
		switch b := &balances[p.n-1]; p.kind {
		case "seq":
			b.Seq = p.seq
		case "use":
			b.Use = append(b.Use, count.PeriodUse{Period: count.Period{Start: micros(p.since), End: micros(p.until)}, Units: p.units})
		case "checkpoint":
			b.Checkpoint = count.Checkpoint{Seq: p.seq, At: p.number, Value: string(p.value)}
		default:
			b.Pending = append(b.Pending, count.Adjustment{
				Seq: p.seq, At: micros(p.since), Change: changeOf(p.kind), Units: p.units, Grant: p.number, Expires: micros(p.until),
			})
		}
	}
	return balances, nil
}
