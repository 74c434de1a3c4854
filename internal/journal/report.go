package journal

import (
	"context"
	"database/sql"
	"encoding/json"
	"time"

	"github.com/protoguard/protoguard/internal/count"
	"github.com/protoguard/protoguard/internal/ground/keyhash"
)

// A Query is as ledger.Query.
type Query struct {
	Namespace, Rule         string
	Key                     []string
	Since, Until            time.Time
	PeriodFrom, PeriodUntil time.Time
	Labels                  []string
}

// A Line is as ledger.Line.
type Line struct {
	Namespace, Scope, Rule string
	Key                    []string
	PeriodStart, PeriodEnd time.Time
	Labels                 map[string]string
	Calls, Units, Overage  int64
}

const reportSQL = `
SELECT namespace, scope, rule, to_json(key)::text, period_start, period_end, shown::text,
       count(*) FILTER (WHERE kind = 'call'), sum(units)::bigint, sum(overage)::bigint
FROM protoguard_usage CROSS JOIN LATERAL (
    SELECT CASE WHEN $8::text IS NULL THEN labels ELSE (
        SELECT coalesce(jsonb_object_agg(name, labels -> name), '{}') FROM unnest($8::text::text[]) AS name WHERE labels -> name IS NOT NULL
    ) END AS shown
) AS chosen
WHERE ($1::text = '' OR namespace = $1) AND ($2::text = '' OR lower(rule) = lower($2))
  AND key[1:cardinality($3::text::text[])] = $3::text::text[]
  AND ($4::timestamptz IS NULL OR used_at >= $4) AND ($5::timestamptz IS NULL OR used_at < $5)
  AND ($6::timestamptz IS NULL OR period_end > $6 OR period_end IS NULL AND used_at >= $6)
  AND ($7::timestamptz IS NULL OR period_end <= $7 OR period_end IS NULL AND used_at < $7)
GROUP BY namespace, rule, scope, key, period_end, period_start, shown
ORDER BY namespace, rule, scope, key, period_end, period_start, shown::text COLLATE "C"`

// Report is as ledger.Postgres.Report. Only ctx bounds it.
func (l *Ledger) Report(ctx context.Context, q Query) ([]Line, error) {
	bound := func(t time.Time) sql.NullTime { return sql.NullTime{Time: t, Valid: !t.IsZero()} }
	rows, err := l.db.QueryContext(ctx, reportSQL, escape(q.Namespace), escape(q.Rule), textArray(q.Key),
		bound(q.Since), bound(q.Until), bound(q.PeriodFrom), bound(q.PeriodUntil), sql.NullString{String: textArray(q.Labels), Valid: q.Labels != nil})
	lines, err := collect(rows, err, func(rows *sql.Rows) (line Line, err error) {
		var key, labels []byte
		var start, end sql.NullTime
		if err := rows.Scan(&line.Namespace, &line.Scope, &line.Rule, &key, &start, &end, &labels, &line.Calls, &line.Units, &line.Overage); err != nil {
			return line, err
		}
		line.PeriodStart, line.PeriodEnd = start.Time.UTC(), end.Time.UTC()
		if err := json.Unmarshal(key, &line.Key); err != nil {
			return line, err
		}
		err = json.Unmarshal(labels, &line.Labels)
		return line, err
	})
	return lines, unavailable(err)
}

const periodEndsSQL = `
WITH ends AS (
    SELECT DISTINCT period_end FROM protoguard_usage
    WHERE ($1::text = '' OR namespace = $1) AND ($2::text = '' OR lower(rule) = lower($2))
      AND key[1:cardinality($3::text::text[])] = $3::text::text[]
)
(SELECT period_end FROM ends WHERE period_end <= $4 ORDER BY 1 DESC LIMIT 3)
UNION ALL
(SELECT period_end FROM ends WHERE period_end > $4 ORDER BY 1 LIMIT 3)
ORDER BY 1`

// PeriodEndsNear returns the three ends of periods up to q.PeriodFrom and the three after it,
// among the rows of q's namespace, rule and key. Only ctx bounds it.
func (l *Ledger) PeriodEndsNear(ctx context.Context, q Query) ([]time.Time, error) {
	rows, err := l.db.QueryContext(ctx, periodEndsSQL, escape(q.Namespace), escape(q.Rule), textArray(q.Key), q.PeriodFrom)
	ends, err := collect(rows, err, func(rows *sql.Rows) (end time.Time, err error) {
		err = rows.Scan(&end)
		return end, err
	})
	return ends, unavailable(err)
}

// A KeyPeriod is one period of one counter.
type KeyPeriod struct {
	Counter keyhash.ID
	Period  count.Period
}

// An Overage is that of a period's rows since the key's last reset. Least leaves out the
// calls that ran across the reset, whose rows do not say how much came after it.
type Overage struct{ Least, Most int64 }

const overagesSQL = `
SELECT counter, period_start, period_end,
       coalesce(sum(overage) FILTER (WHERE reset_at IS NULL OR least(used_at, updated_at) > reset_at), 0)::bigint,
       coalesce(sum(overage) FILTER (WHERE reset_at IS NULL OR updated_at > reset_at), 0)::bigint
FROM protoguard_usage LEFT JOIN (
    SELECT counter, max(made_at) AS reset_at FROM protoguard_adjustments WHERE namespace = $1 AND kind = 'reset' GROUP BY counter
) AS resets USING (counter)
WHERE namespace = $1 AND period_end > $2 AND overage <> 0
GROUP BY counter, period_start, period_end`

// Overages returns the periods of a namespace that have overage and end after the given time. It reads
// them all at once, because the rows have no index by counter. Only ctx bounds it.
func (l *Ledger) Overages(ctx context.Context, namespace string, endsAfter time.Time) (map[KeyPeriod]Overage, error) {
	overages := map[KeyPeriod]Overage{}
	rows, err := l.db.QueryContext(ctx, overagesSQL, escape(namespace), endsAfter)
	_, err = collect(rows, err, func(rows *sql.Rows) (none struct{}, err error) {
		var (
			id         []byte
			start, end sql.NullTime
			o          Overage
		)
		err = rows.Scan(&id, &start, &end, &o.Least, &o.Most)
		key := KeyPeriod{Period: count.Period{Start: micros(start), End: micros(end)}}
		copy(key.Counter[:], id)
		overages[key] = o
		return none, err
	})
	return overages, unavailable(err)
}

const countersSQL = `
SELECT DISTINCT ON (counter) counter, scope, rule, to_json(key)::text FROM (
    (SELECT DISTINCT ON (counter) counter, scope, rule, key FROM protoguard_balances
     WHERE counter > $2 AND namespace = $1 AND period_end > $3 ORDER BY counter LIMIT $4)
    UNION ALL
    (SELECT counter, scope, rule, key FROM protoguard_counters WHERE counter > $2 AND namespace = $1 ORDER BY counter LIMIT $4)
) AS known ORDER BY counter LIMIT $4`

// Counters calls visit with the counters of a namespace that have adjustments, or a period
// that ends after the given time, a page at a time. Only ctx bounds it.
func (l *Ledger) Counters(ctx context.Context, namespace string, endsAfter time.Time, visit func([]Counter) error) error {
	for after := []byte{}; ; {
		rows, err := l.db.QueryContext(ctx, countersSQL, escape(namespace), after, endsAfter, maxBatch)
		page, err := collect(rows, err, scanCounter)
		if err != nil || len(page) == 0 {
			return unavailable(err)
		}
		for i := range page {
			page[i].Namespace = namespace
		}
		last := page[len(page)-1].ID
		after = last[:]
		if err := visit(page); err != nil {
			return err
		}
	}
}

func scanCounter(rows *sql.Rows) (c Counter, err error) {
	var id, key []byte
	if err := rows.Scan(&id, &c.Scope, &c.Rule, &key); err != nil {
		return c, err
	}
	copy(c.ID[:], id)
	err = json.Unmarshal(key, &c.Key)
	for i := range c.Key {
		c.Key[i] = unescape(c.Key[i])
	}
	return c, err
}
