package journal

import (
	"context"
	"database/sql"
	"encoding/json"
	"time"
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
