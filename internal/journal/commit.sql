-- Writes a batch. Every writer locks usage rows, then balances, then checkpoints, each in
-- sorted order, so that none deadlocks. There is no join, whose plan could go wrong.
WITH written AS (
    INSERT INTO protoguard_usage AS u (id, namespace, counter, scope, rule, key, kind, call_id, method, labels,
                                       period_start, period_end, used_at, updated_at, units, overage, last_added)
    SELECT id, namespace, counter, scope, rule, key::text[], 'call', call_id, method, labels,
           period_start, period_end, used_at, now(), units, overage, units
    FROM unnest($1::text::bytea[], $2::text::text[], $3::text::bytea[], $4::text::text[], $5::text::text[],
                $6::text::text[], $7::text::text[], $8::text::text[], $9::text::jsonb[], $10::text::timestamptz[],
                $11::text::timestamptz[], $12::text::timestamptz[], $13::text::bigint[], $14::text::bigint[])
         AS r (id, namespace, counter, scope, rule, key, call_id, method, labels, period_start, period_end, used_at, units, overage)
    ON CONFLICT (id) DO UPDATE SET
        units      = greatest(u.units, excluded.units),
        overage    = greatest(u.overage, excluded.overage),
        last_added = greatest(excluded.units - u.units, 0),
        labels     = CASE WHEN excluded.units > u.units THEN excluded.labels ELSE u.labels END,
        updated_at = CASE WHEN excluded.units > u.units THEN excluded.updated_at ELSE u.updated_at END
    RETURNING namespace, counter, scope, rule, key, period_start, period_end, used_at, last_added
), checkpoints AS (
    INSERT INTO protoguard_checkpoints AS c (namespace, counter, seq, taken_at, value)
    SELECT * FROM unnest($15::text::text[], $16::text::bytea[], $17::text::bigint[], $18::text::bigint[], $19::text::bytea[])
    ORDER BY 2, 1
    ON CONFLICT (counter, namespace) DO UPDATE SET seq = excluded.seq, taken_at = excluded.taken_at, value = excluded.value
    WHERE (excluded.seq, excluded.taken_at) > (c.seq, c.taken_at)
)
INSERT INTO protoguard_balances AS b (counter, namespace, period_end, period_start, scope, rule, key, used_at, units, seq)
SELECT counter, namespace, period_end, coalesce(period_start, 'epoch'), min(scope), min(rule), min(key), max(used_at),
       least(sum(last_added), 4000000000000000000),
       coalesce((SELECT seq FROM protoguard_counters c WHERE c.counter = w.counter AND c.namespace = w.namespace), 0)
FROM written w WHERE period_end IS NOT NULL
GROUP BY 1, 2, 3, 4 ORDER BY 1, 2, 3, 4
-- An adjustment that is newer than this statement's snapshot has left its seq in any balance that it changed.
ON CONFLICT (counter, namespace, period_end, period_start) DO UPDATE SET
    units   = least(b.units + excluded.units, 4000000000000000000),
    seq     = greatest(b.seq, excluded.seq),
    used_at = greatest(b.used_at, excluded.used_at)
RETURNING namespace, counter, period_start, period_end, seq, units
