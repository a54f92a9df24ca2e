-- No constraint checks a message's fields: a bad row must fail alone, later, and not fail the
-- producer's transaction. The one exception is a row without exactly one body.
CREATE TABLE {schema}.messages (
    -- Marking adds a second entry for each row. With room for it, no page has to split.
    id               bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY WITH (fillfactor = 48),
    created_at       timestamptz NOT NULL DEFAULT now(),
    available_at     timestamptz,
    published_at     timestamptz,
    ttl_ms           bigint,
    priority         smallint,
    message_id       text NOT NULL DEFAULT gen_random_uuid()::text,
    exchange         text,
    routing_key      text NOT NULL,
    ordering_key     text,
    content_type     text,
    content_encoding text,
    message_type     text,
    correlation_id   text,
    reply_to         text,
    headers          jsonb,
    payload          json,
    payload_bytes    bytea,
    CONSTRAINT set_either_payload_or_payload_bytes CHECK ((payload IS NULL) <> (payload_bytes IS NULL))
) WITH (
    -- Every row dies once or twice, and the indexes below stay short only if vacuum follows the
    -- traffic, not the size of the table.
    autovacuum_vacuum_scale_factor = 0.01,
    autovacuum_vacuum_threshold = 50000,
    autovacuum_analyze_scale_factor = 0.05,
    autovacuum_analyze_threshold = 50000,
    vacuum_index_cleanup = on,
    -- Truncating the file takes a lock that would make producers wait.
    vacuum_truncate = false
);

CREATE INDEX messages_pending ON {schema}.messages (id) WHERE published_at IS NULL;

-- A hash, so that a key of any length can be inserted.
CREATE INDEX messages_pending_by_key ON {schema}.messages (hashtextextended(ordering_key, 0), id)
    WHERE published_at IS NULL AND ordering_key IS NOT NULL;

-- One record for each row that is retrying or dead.
CREATE TABLE {schema}.failures (
    id              bigint PRIMARY KEY,
    -- A hash that tells the row from others: after a TRUNCATE or a failover, an id can name another row.
    stamp           bigint NOT NULL,
    key_hash        bigint,
    attempts        integer NOT NULL,
    -- Null when the row is dead.
    next_attempt_at timestamptz,
    failed_at       timestamptz NOT NULL DEFAULT now(),
    -- 1: the row closed a channel, 2: it closed the connection.
    caution         smallint NOT NULL DEFAULT 0,
    -- A row discarded from an adopted table stays there, and this keeps it from being sent.
    discarded       boolean NOT NULL DEFAULT false,
    reason          text NOT NULL,
    last_error      text NOT NULL,
    exchange        text NOT NULL,
    routing_key     text NOT NULL,
    -- Corrections by `failed retry`, for an adopted table.
    new_exchange    text,
    new_routing_key text
) WITH (autovacuum_vacuum_scale_factor = 0.05, fillfactor = 70);

CREATE INDEX failures_by_key ON {schema}.failures (key_hash, id) WHERE key_hash IS NOT NULL;

CREATE TABLE {schema}.discarded (
    number       bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    id           bigint NOT NULL,
    discarded_at timestamptz NOT NULL DEFAULT now(),
    discarded_by text NOT NULL DEFAULT session_user,
    attempts     integer NOT NULL,
    reason       text NOT NULL,
    last_error   text NOT NULL,
    original     json NOT NULL
);

CREATE TABLE {schema}.control (
    only_row boolean PRIMARY KEY DEFAULT true CHECK (only_row),
    -- The adopted table whose rows the ids in this schema name. Null means the built-in one.
    adopted  text,
    -- Raised by commands that change rows behind the relays' backs, so that they read afresh.
    revision bigint NOT NULL DEFAULT 0
);

INSERT INTO {schema}.control DEFAULT VALUES;

-- Unlogged: a lease means nothing after a crash, and an idle relay should write no WAL.
CREATE UNLOGGED TABLE {schema}.replicas (
    id         bigint PRIMARY KEY,
    name       text NOT NULL,
    partitions integer NOT NULL,
    -- Whether it has a broker, and since when it has or has not.
    ready      boolean NOT NULL,
    since      timestamptz NOT NULL,
    -- The lease: a bit for each of the 64 slots that keys hash to.
    slots      bigint NOT NULL,
    expires_at timestamptz NOT NULL
);

-- Renews a replica's record and gives it those of the wanted slots that no live replica has.
-- It is one call, so a client that freezes cannot keep the lock.
CREATE FUNCTION {schema}.heartbeat(
    replica bigint, replica_name text, wanted_partitions integer, is_ready boolean, wanted bigint, lease interval
) RETURNS SETOF {schema}.replicas LANGUAGE plpgsql AS $$
DECLARE
    taken bigint := 0;
BEGIN
    IF wanted <> 0 THEN
        PERFORM pg_advisory_xact_lock('{schema}.replicas'::regclass::oid::integer, 0);
        DELETE FROM {schema}.replicas WHERE expires_at < clock_timestamp();
        SELECT coalesce(bit_or(slots), 0) INTO taken FROM {schema}.replicas WHERE id <> replica;
    END IF;
    INSERT INTO {schema}.replicas AS old
    VALUES (replica, replica_name, wanted_partitions, is_ready, clock_timestamp(), wanted & ~taken, clock_timestamp() + lease)
    ON CONFLICT (id) DO UPDATE SET
        since = CASE WHEN old.ready = is_ready AND old.expires_at > excluded.since THEN old.since ELSE excluded.since END,
        ready = is_ready, slots = excluded.slots, expires_at = excluded.expires_at;
    RETURN QUERY SELECT * FROM {schema}.replicas WHERE expires_at > clock_timestamp();
END
$$;

-- Notifying commits take turns on one lock, so only the writer that gets through the gate
-- notifies. The gate changes every 20 ms, so a long transaction cannot keep it shut. A
-- transaction passes it once at most, or an import would fill the server's lock table. A
-- notification would fail PREPARE TRANSACTION, and a full notification queue would fail COMMIT.
CREATE FUNCTION {schema}.wake_relay() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    -- One expression, with constants that fold, since every insert pays for it.
    IF current_setting('outbox_relay.woke_' || md5({channel}), true) IS DISTINCT FROM 'yes'
        AND pg_try_advisory_xact_lock(hashtextextended({channel}, 0) # (date_part('epoch', clock_timestamp()) * 50)::bigint)
    THEN
        PERFORM set_config('outbox_relay.woke_' || md5({channel}), 'yes', true);
        IF current_setting('max_prepared_transactions') = '0' AND pg_notification_queue_usage() < 0.01 THEN
            PERFORM pg_notify({channel}, '');
        END IF;
    END IF;
    RETURN NULL;
END
$$;

CREATE TRIGGER outbox_wake_relay AFTER INSERT ON {schema}.messages
    FOR EACH STATEMENT EXECUTE FUNCTION {schema}.wake_relay();

-- Names the first of a table's expressions that raises an error on this row.
CREATE FUNCTION {schema}.expression_error(source anyelement, fields text[], expressions text[])
RETURNS text LANGUAGE plpgsql AS $$
DECLARE
    field text;
BEGIN
    FOR i IN 1 .. cardinality(fields) LOOP
        field := fields[i];
        EXECUTE format('SELECT %s FROM (SELECT ($1).*) t', expressions[i]) USING source;
    END LOOP;
    RETURN NULL;
EXCEPTION WHEN data_exception OR cardinality_violation OR integrity_constraint_violation OR program_limit_exceeded
    OR plpgsql_error THEN
    -- What Postgres puts in quotes is the row's own data.
    RETURN format('%s: %s', field, rtrim(split_part(SQLERRM, '"', 1), ': '));
END
$$;

CREATE VIEW {schema}.unpublished AS
SELECT m.id,
       CASE WHEN f.id IS NOT NULL AND f.next_attempt_at IS NULL THEN 'dead'
            WHEN f.id IS NOT NULL THEN 'retrying'
            WHEN m.available_at > now() THEN 'scheduled'
            WHEN m.ordering_key IS NOT NULL AND bool_or(f.id IS NOT NULL OR m.available_at > now()) OVER earlier THEN 'held'
            ELSE 'pending'
       END AS state,
       m.message_id, m.exchange, m.routing_key, m.ordering_key, m.created_at, m.available_at,
       coalesce(f.attempts, 0) AS attempts, f.next_attempt_at, f.reason, f.last_error
FROM {schema}.messages m
LEFT JOIN {schema}.failures f ON f.id = m.id AND f.stamp = hashtextextended(m.message_id, 0)
WHERE m.published_at IS NULL
WINDOW earlier AS (PARTITION BY m.ordering_key ORDER BY m.id);
