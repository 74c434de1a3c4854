-- One row for each call, rule and period, and for each charge and refund. sum(units) is the invoice.
CREATE TABLE IF NOT EXISTS protoguard_usage (
    units        bigint      NOT NULL, -- negative for a refund
    overage      bigint      NOT NULL, -- the part of units beyond the count and the grants
    last_added   bigint      NOT NULL, -- what the latest write added to units, and so to the balance
    used_at      timestamptz NOT NULL, -- of the first write
    updated_at   timestamptz NOT NULL, -- of the latest
    period_start timestamptz,          -- NULL unless the rule has starts_at
    period_end   timestamptz,          -- NULL if the rule has no period
    id           bytea       PRIMARY KEY,
    namespace    text COLLATE "C" NOT NULL,
    counter      bytea       NOT NULL, -- hash of the scope, the rule and the key
    scope        text        NOT NULL, -- the method, or empty for a shared rule
    rule         text        NOT NULL,
    key          text[]      NOT NULL,
    kind         text        NOT NULL, -- call, charge or refund
    call_id      text        NOT NULL, -- or the adjustment's ID
    method       text        NOT NULL,
    labels       jsonb       NOT NULL
);

CREATE INDEX IF NOT EXISTS protoguard_usage_times ON protoguard_usage USING brin (used_at, period_end);

-- What counts against a key in a period: its rows, less what resets forgave.
CREATE TABLE IF NOT EXISTS protoguard_balances (
    units        bigint      NOT NULL,
    seq          bigint      NOT NULL, -- units includes the key's adjustments up to this one
    used_at      timestamptz NOT NULL, -- the latest use
    period_start timestamptz NOT NULL, -- the start of 1970 if it is unknown
    period_end   timestamptz NOT NULL,
    namespace    text COLLATE "C" NOT NULL,
    counter      bytea       NOT NULL,
    scope        text        NOT NULL,
    rule         text        NOT NULL,
    key          text[]      NOT NULL,
    PRIMARY KEY (counter, namespace, period_end, period_start)
) WITH (fillfactor = 70);

-- Every grant, revocation, charge, refund and reset.
CREATE TABLE IF NOT EXISTS protoguard_adjustments (
    namespace   text COLLATE "C" NOT NULL,
    counter     bytea       NOT NULL,
    seq         bigint      NOT NULL, -- orders a key's adjustments
    id          text        NOT NULL, -- for a revocation, that of its grant
    id_hash     bytea       NOT NULL,
    scope       text        NOT NULL,
    rule        text        NOT NULL,
    key         text[]      NOT NULL,
    kind        text        NOT NULL, -- grant, lasting grant, revocation, charge, refund or reset
    units_asked bigint      NOT NULL,
    units       bigint      NOT NULL, -- less than units_asked if a refund was cut, and for a revocation what it took
    grant_id    bigint      NOT NULL, -- joins a revocation to its grant
    expires_at  timestamptz,
    period_end  timestamptz,
    made_at     timestamptz NOT NULL,
    PRIMARY KEY (counter, namespace, seq),
    UNIQUE (counter, namespace, id_hash)
);

-- The keys that have adjustments. The lock on a row puts them in order.
CREATE TABLE IF NOT EXISTS protoguard_counters (
    namespace text COLLATE "C" NOT NULL,
    counter   bytea  NOT NULL,
    scope     text   NOT NULL,
    rule      text   NOT NULL,
    key       text[] NOT NULL,
    seq       bigint NOT NULL, -- of the latest adjustment
    PRIMARY KEY (counter, namespace)
);

-- A copy of a key's stored value, from which its grants are restored.
CREATE TABLE IF NOT EXISTS protoguard_checkpoints (
    namespace text COLLATE "C" NOT NULL,
    counter   bytea  NOT NULL,
    seq       bigint NOT NULL,
    taken_at  bigint NOT NULL, -- in microseconds since 1970
    value     bytea  NOT NULL,
    PRIMARY KEY (counter, namespace)
) WITH (fillfactor = 70);

-- The thresholds that have been announced.
CREATE TABLE IF NOT EXISTS protoguard_notices (
    namespace text COLLATE "C" NOT NULL,
    counter   bytea       NOT NULL,
    name      text        NOT NULL,
    token     text        NOT NULL, -- lets the first to ask recognize its own row after a lost reply
    made_at   timestamptz NOT NULL DEFAULT now(),
    PRIMARY KEY (counter, namespace, name)
);

-- One row, which tells this ledger from others with the same tables.
CREATE TABLE IF NOT EXISTS protoguard_identity (
    id      uuid    NOT NULL DEFAULT gen_random_uuid(),
    the_row boolean PRIMARY KEY DEFAULT true CHECK (the_row)
);

INSERT INTO protoguard_identity DEFAULT VALUES ON CONFLICT DO NOTHING;
