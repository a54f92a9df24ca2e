CREATE TABLE {schema}.inbox (
    id               bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    received_at      timestamptz NOT NULL DEFAULT now(),
    processed_at     timestamptz,
    created_at       timestamptz,
    -- When its claim runs out, or its next attempt is due.
    available_at     timestamptz,
    failed_at        timestamptz,
    discarded_at     timestamptz,
    -- Of the body. It tells a copy from another message with the same id.
    digest           bigint,
    -- The rows that go in order. A discarded one is out of the line.
    lane             bigint GENERATED ALWAYS AS (
        CASE WHEN discarded_at IS NULL THEN hashtextextended(ordering_key, hashtextextended(queue, 0)) END) STORED,
    ttl_ms           bigint,
    attempts         integer NOT NULL DEFAULT 0,
    -- How many rows its claim was for, while it has one.
    claimed_with     integer,
    priority         smallint,
    is_dead          boolean NOT NULL DEFAULT false,
    queue            text NOT NULL,
    message_id       text,
    exchange         text,
    routing_key      text,
    ordering_key     text,
    content_type     text,
    content_encoding text,
    message_type     text,
    correlation_id   text,
    reply_to         text,
    app_id           text,
    user_id          text,
    reason           text,
    last_error       text,
    headers          jsonb,
    payload          json,
    payload_bytes    bytea
) WITH (
    autovacuum_vacuum_scale_factor = 0.01, autovacuum_vacuum_threshold = 50000, vacuum_index_cleanup = on, vacuum_truncate = false
);

-- The default method is two thirds of the cost of storing a large body.
DO $$
BEGIN
    ALTER TABLE {schema}.inbox ALTER payload SET COMPRESSION lz4, ALTER payload_bytes SET COMPRESSION lz4;
EXCEPTION WHEN feature_not_supported THEN
END $$;

CREATE INDEX inbox_by_message_id ON {schema}.inbox (hashtextextended(message_id, 0)) WHERE message_id IS NOT NULL;
-- Processed rows stay in it, so a row's predecessor is always the entry beside it.
CREATE INDEX inbox_lanes ON {schema}.inbox (lane, id) WHERE lane IS NOT NULL;
CREATE INDEX inbox_unprocessed ON {schema}.inbox (queue, id) WHERE processed_at IS NULL;
CREATE INDEX inbox_timers ON {schema}.inbox (queue, num_nonnulls(claimed_with), available_at) WHERE available_at IS NOT NULL;
CREATE INDEX inbox_failed ON {schema}.inbox (id) WHERE reason IS NOT NULL AND processed_at IS NULL;

-- Who takes each queue, and how far it has got. The relay also leaves its retry settings here, for the workers.
CREATE TABLE {schema}.inbox_queues (
    queue           text PRIMARY KEY,
    owner           bigint,
    owner_name      text,
    expires_at      timestamptz NOT NULL DEFAULT '-infinity',
    is_taking       boolean NOT NULL DEFAULT false,
    problem         text,
    is_paused       boolean NOT NULL DEFAULT false,
    -- Who paused it, when and why.
    pause           text,
    last_batch      bigint NOT NULL DEFAULT 0,
    -- For a stream: the offset and a digest of the last message that is stored, and the same of its first.
    bookmark        bigint[] NOT NULL DEFAULT ARRAY[]::bigint[],
    -- Subscriptions in a row that may each have cost a message one of its deliveries, and stored nothing.
    fruitless       integer NOT NULL DEFAULT 0,
    max_attempts    integer NOT NULL,
    initial_backoff interval NOT NULL,
    max_backoff     interval NOT NULL
) WITH (fillfactor = 10, vacuum_truncate = false);

-- A turn says that the first unprocessed row of a lane, from this id on, may have become claimable. Whatever
-- could make it so adds one, and only a claim judges it. So the intake and the workers share no lock, and a
-- claim never walks past held rows.
CREATE TABLE {schema}.inbox_turns (
    added_in     xid8 NOT NULL DEFAULT pg_current_xact_id(),
    from_id      bigint NOT NULL,
    lane         bigint,
    -- Otherwise it is a new row's. Claims merge the two kinds by id.
    is_successor boolean NOT NULL DEFAULT true,
    queue        text NOT NULL
) WITH (autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 20000, vacuum_index_cleanup = on, vacuum_truncate = false);

CREATE INDEX inbox_turns_in_order ON {schema}.inbox_turns (queue, is_successor, added_in, from_id);

-- Where a claim starts to look. An old snapshot keeps every spent turn and timer in its index.
CREATE UNLOGGED TABLE {schema}.inbox_floors (
    queue      text NOT NULL,
    set_at     timestamptz NOT NULL,
    -- A restore brings other transactions' numbers.
    server     timestamptz NOT NULL,
    new_rows   xid8 NOT NULL,
    successors xid8 NOT NULL,
    -- Earlier transactions that may still have turns, or add some.
    stragglers xid8[] NOT NULL,
    timers     timestamptz NOT NULL
) WITH (autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 2000, vacuum_truncate = false);

CREATE INDEX inbox_floors_by_time ON {schema}.inbox_floors (queue, set_at);

CREATE FUNCTION {schema}.inbox_add_turns() RETURNS trigger
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    INSERT INTO {schema}.inbox_turns (queue, is_successor, lane, from_id)
    SELECT queue, TG_OP = 'DELETE', lane, min(id) FROM changed WHERE processed_at IS NULL AND lane IS NOT NULL GROUP BY queue, lane
    UNION ALL
    SELECT queue, false, NULL, id FROM changed WHERE processed_at IS NULL AND lane IS NULL AND TG_OP = 'INSERT';
    RETURN NULL;
END
$$;

CREATE TRIGGER add_turns_on_insert AFTER INSERT ON {schema}.inbox REFERENCING NEW TABLE AS changed
    FOR EACH STATEMENT EXECUTE FUNCTION {schema}.inbox_add_turns();
CREATE TRIGGER add_turns_on_delete AFTER DELETE ON {schema}.inbox REFERENCING OLD TABLE AS changed
    FOR EACH STATEMENT EXECUTE FUNCTION {schema}.inbox_add_turns();

-- The queue's floor, raised five times a second at most.
CREATE FUNCTION {schema}.inbox_floor(wanted text) RETURNS {schema}.inbox_floors
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp
SET enable_seqscan = off SET enable_bitmapscan = off SET enable_sort = off SET jit = off SET plan_cache_mode = force_generic_plan AS $$
DECLARE
    old {schema}.inbox_floors;
    new {schema}.inbox_floors;
BEGIN
    SELECT * INTO old FROM {schema}.inbox_floors WHERE queue = wanted ORDER BY set_at DESC LIMIT 1;
    IF (old.server = pg_postmaster_start_time() AND old.set_at <= clock_timestamp()) IS NOT TRUE THEN
        old := ROW(wanted, coalesce(old.set_at, '-infinity'), NULL, '0', '0', ARRAY[]::xid8[], '-infinity');
    ELSIF old.set_at > clock_timestamp() - interval '200 ms' THEN
        RETURN old;
    END IF;
    IF current_setting('transaction_isolation') <> 'read committed'
        OR NOT pg_try_advisory_xact_lock('{schema}.inbox_floors'::regclass::oid::integer, hashtext(wanted))
    THEN
        RETURN old;
    END IF;
    WITH gone AS (DELETE FROM {schema}.inbox_floors WHERE queue = wanted AND set_at >= old.set_at)
    INSERT INTO {schema}.inbox_floors
    SELECT wanted, clock_timestamp(), pg_postmaster_start_time(),
           least(pg_snapshot_xmax(seen), (SELECT added_in FROM {schema}.inbox_turns
                WHERE queue = wanted AND NOT is_successor AND added_in >= old.new_rows ORDER BY added_in LIMIT 1)),
           least(pg_snapshot_xmax(seen), (SELECT added_in FROM {schema}.inbox_turns
                WHERE queue = wanted AND is_successor AND added_in >= old.successors ORDER BY added_in LIMIT 1)),
           ARRAY(SELECT pg_snapshot_xip(seen) UNION SELECT pg_current_xact_id() UNION
                 SELECT straggler FROM unnest(old.stragglers) straggler, unnest(ARRAY[false, true]) is_it WHERE EXISTS (
                     SELECT FROM {schema}.inbox_turns WHERE queue = wanted AND is_successor = is_it AND added_in = straggler OFFSET 0)),
           least(clock_timestamp() - interval '200 ms', (
                SELECT min(first) FROM unnest(ARRAY[0, 1]) claims, LATERAL (
                    SELECT available_at AS first FROM {schema}.inbox
                    WHERE queue = wanted AND num_nonnulls(claimed_with) = claims AND available_at BETWEEN old.timers AND now()
                    ORDER BY available_at LIMIT 1) timer))
    FROM pg_current_snapshot() seen
    RETURNING * INTO new;
    RETURN new;
END
$$;

CREATE FUNCTION {schema}.inbox_claim(queue text, most integer DEFAULT 1, lease interval DEFAULT '1 minute')
RETURNS SETOF {schema}.inbox
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp
SET enable_seqscan = off SET enable_bitmapscan = off SET enable_sort = off SET jit = off SET plan_cache_mode = force_generic_plan AS $$
#variable_conflict use_column
DECLARE
    wanted text := inbox_claim.queue;
    floor {schema}.inbox_floors;
    moment timestamptz := clock_timestamp();
    ids bigint[] := ARRAY[]::bigint[];
    more bigint[];
    spent bigint;
    -- Claimable but for another transaction's lock. Their turns stay, and are passed over.
    locked bigint[] := ARRAY[]::bigint[];
    passed bigint := 0;
    passed_before bigint;
    page integer := most;
    lost record;
BEGIN
    IF (wanted IS NOT NULL AND most BETWEEN 1 AND 10000 AND lease > interval '0') IS NOT TRUE THEN
        RAISE EXCEPTION 'inbox_claim takes a queue, from 1 to 10000 rows, and a lease above zero' USING ERRCODE = 'invalid_parameter_value';
    END IF;
    floor := {schema}.inbox_floor(wanted);

    -- A row whose claim ran out may have killed its worker. It goes alone, and only then can it die of that.
    LOOP
        SELECT id, attempts, claimed_with INTO lost FROM {schema}.inbox
        WHERE queue = wanted AND num_nonnulls(claimed_with) = 1 AND available_at BETWEEN floor.timers AND moment
        ORDER BY available_at LIMIT 1 FOR UPDATE SKIP LOCKED;
        EXIT WHEN NOT FOUND;
        UPDATE {schema}.inbox
        SET reason = 'abandoned', last_error = 'its claim ran out: the worker died, or was too slow', failed_at = moment,
            claimed_with = NULL, available_at = NULL,
            is_dead = lost.claimed_with = 1
                AND attempts >= coalesce((SELECT max_attempts FROM {schema}.inbox_queues WHERE queue = wanted), 100)
        WHERE id = lost.id
        RETURNING CASE WHEN is_dead THEN ids ELSE ARRAY[id] END INTO ids;
        EXIT WHEN cardinality(ids) > 0;
    END LOOP;

    WHILE lost.id IS NULL AND cardinality(ids) < most LOOP
        passed_before := passed;
        WITH turns AS MATERIALIZED (
            SELECT turn.* FROM (VALUES (false, floor.new_rows), (true, floor.successors)) kind (is_it, lowest)
            CROSS JOIN LATERAL (
                SELECT ctid AS place, lane, from_id FROM {schema}.inbox_turns
                WHERE queue = wanted AND is_successor = is_it AND added_in >= lowest
                ORDER BY added_in, from_id LIMIT page FOR UPDATE SKIP LOCKED
            ) turn
            UNION ALL
            -- Before PostgreSQL 17, a list for a later column of an index may be used as a mere filter.
            SELECT late.* FROM unnest(floor.stragglers) straggler, unnest(ARRAY[false, true]) is_it, LATERAL (
                SELECT ctid, lane, from_id FROM {schema}.inbox_turns
                WHERE queue = wanted AND is_successor = is_it AND added_in = straggler
                LIMIT page FOR UPDATE SKIP LOCKED
            ) late
            UNION ALL
            SELECT * FROM (
                SELECT NULL::tid, NULL::bigint, id FROM {schema}.inbox
                WHERE queue = wanted AND num_nonnulls(claimed_with) = 0 AND available_at BETWEEN floor.timers AND moment
                ORDER BY available_at LIMIT page
            ) due
        ), judged AS MATERIALIZED (
            SELECT place, from_id, head.id, head.id <> ALL(ids) AND is_free IS TRUE AS is_claimable
            FROM turns LEFT JOIN LATERAL (
                SELECT i.id, i.queue = wanted AND i.processed_at IS NULL AND NOT i.is_dead AND i.claimed_with IS NULL
                       AND i.available_at > moment IS NOT TRUE
                       AND (SELECT processed_at IS NULL FROM {schema}.inbox
                            WHERE lane = ANY(ARRAY[i.lane]) AND id < i.id ORDER BY lane DESC, id DESC LIMIT 1) IS NOT TRUE AS is_free
                FROM {schema}.inbox i
                WHERE i.id = CASE WHEN turns.lane IS NULL THEN from_id ELSE (
                    SELECT id FROM {schema}.inbox WHERE lane = ANY(ARRAY[turns.lane]) AND id >= from_id ORDER BY lane, id LIMIT 1) END
                OFFSET 0
            ) head ON true
        ), oldest AS MATERIALIZED (
            SELECT DISTINCT id FROM judged WHERE is_claimable AND id <> ALL(locked) ORDER BY id LIMIT most - cardinality(ids)
        ), chosen AS MATERIALIZED (
            SELECT id FROM {schema}.inbox
            WHERE id = ANY(ARRAY(SELECT id FROM oldest))
              AND (processed_at IS NULL AND NOT is_dead AND claimed_with IS NULL AND available_at > moment IS NOT TRUE) IS TRUE
            FOR UPDATE SKIP LOCKED
        ), used AS (
            DELETE FROM {schema}.inbox_turns
            WHERE ctid = ANY(ARRAY(SELECT place FROM judged WHERE is_claimable IS NOT TRUE OR id = ANY(ARRAY(SELECT id FROM chosen))))
            RETURNING 1
        ), behind_others AS (
            -- Its time has come, so its predecessor's turn is all that it still needs.
            UPDATE {schema}.inbox SET available_at = NULL WHERE id = ANY(ARRAY(
                SELECT id FROM {schema}.inbox
                WHERE id = ANY(ARRAY(SELECT id FROM judged WHERE place IS NULL AND NOT is_claimable AND id <> ALL(ids)))
                  AND (claimed_with IS NULL AND available_at <= moment) IS TRUE
                FOR UPDATE SKIP LOCKED))
            RETURNING 1
        )
        SELECT ARRAY(SELECT id FROM chosen), (SELECT count(*) FROM used) + (SELECT count(*) FROM behind_others),
               locked || ARRAY(SELECT id FROM oldest EXCEPT SELECT id FROM chosen),
               (SELECT count(*) FROM judged WHERE is_claimable) - (SELECT count(*) FROM chosen)
        INTO more, spent, locked, passed;
        ids := ids || more;
        passed := passed + cardinality(locked);
        -- Only turns that led nowhere, or to a locked row, can have hidden further rows.
        EXIT WHEN spent <= cardinality(more) AND passed <= passed_before;
        page := least(2 * page, 10000);
    END LOOP;

    RETURN QUERY WITH claimed AS (
        UPDATE {schema}.inbox SET attempts = attempts + 1, claimed_with = cardinality(ids), available_at = moment + lease
        WHERE id = ANY(ids) RETURNING *
    ) SELECT * FROM claimed ORDER BY id;
END
$$;

-- Waiting for a row's lock would only end in this error, so it comes at once.
CREATE FUNCTION {schema}.inbox_done(id bigint) RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET enable_seqscan = off SET enable_bitmapscan = off AS $$
DECLARE
    done record;
BEGIN
    UPDATE {schema}.inbox i SET processed_at = now(), available_at = NULL, claimed_with = NULL, is_dead = false
    WHERE i.id = (SELECT own.id FROM {schema}.inbox own WHERE own.id = inbox_done.id
                  AND (own.processed_at IS NULL AND own.attempts > 0) IS TRUE FOR UPDATE SKIP LOCKED)
    RETURNING i.queue, i.lane INTO done;
    IF NOT FOUND THEN
        RAISE EXCEPTION 'inbox row % %', id, coalesce((
            SELECT CASE WHEN i.processed_at IS NOT NULL THEN 'is processed already'
                        WHEN i.attempts = 0 THEN 'has not been claimed'
                        ELSE 'is being processed by another worker' END
            FROM {schema}.inbox i WHERE i.id = inbox_done.id), 'does not exist')
            USING ERRCODE = 'object_not_in_prerequisite_state', HINT = 'Roll the work back, and claim the next row.';
    END IF;
    IF done.lane IS NOT NULL THEN
        INSERT INTO {schema}.inbox_turns (queue, lane, from_id) VALUES (done.queue, done.lane, id + 1);
    END IF;
END
$$;

-- False if the row has no claim any more, or another worker is finishing it, or its claim is not that of this attempt.
CREATE FUNCTION {schema}.inbox_fail(id bigint, error text, attempt integer DEFAULT NULL) RETURNS boolean
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET enable_seqscan = off SET enable_bitmapscan = off AS $$
BEGIN
    WITH failing AS (
        SELECT own.id, own.attempts >= coalesce(q.max_attempts, 100) AS dies,
               least(coalesce(q.initial_backoff, '1s') * (1::bigint << least(own.attempts - 1, 20)), coalesce(q.max_backoff, '1m')) AS step
        FROM {schema}.inbox own LEFT JOIN {schema}.inbox_queues q ON q.queue = own.queue
        WHERE own.id = inbox_fail.id AND (own.claimed_with > 0 AND own.attempts = coalesce(attempt, own.attempts)) IS TRUE
        FOR UPDATE OF own SKIP LOCKED
    ), failed AS (
        UPDATE {schema}.inbox i
        SET reason = 'failed', last_error = left(coalesce(error, ''), 1024), failed_at = clock_timestamp(), claimed_with = NULL, is_dead = dies,
            available_at = CASE WHEN NOT dies THEN clock_timestamp() + step * (1 - random() / 4) END
        FROM failing WHERE i.id = inbox_fail.id
        RETURNING i.queue
    )
    -- The caller may commit after that time has passed the floor.
    INSERT INTO {schema}.inbox_turns (queue, from_id) SELECT failed.queue, inbox_fail.id FROM failed;
    RETURN FOUND;
END
$$;

REVOKE EXECUTE ON FUNCTION {schema}.inbox_floor, {schema}.inbox_claim, {schema}.inbox_done, {schema}.inbox_fail FROM PUBLIC;

-- The relays' and the operators' roles. A worker's is new, and gets its grants from `migrate --grants`.
DO $$
DECLARE
    statement text;
BEGIN
    FOR statement IN
        SELECT format('GRANT %s TO %s', duty.needs, CASE acl.grantee WHEN 0 THEN 'PUBLIC' ELSE acl.grantee::regrole::text END)
        FROM (VALUES
            ('SELECT, INSERT, UPDATE, DELETE ON {schema}.inbox, {schema}.inbox_queues'),
            ('SELECT, INSERT ON {schema}.inbox_turns'),
            ('EXECUTE ON FUNCTION {schema}.inbox_floor')
        ) duty (needs), pg_class c, aclexplode(c.relacl) acl
        WHERE c.oid = '{schema}.replicas'::regclass AND acl.privilege_type = 'INSERT' AND acl.grantee <> c.relowner
    LOOP
        EXECUTE statement;
    END LOOP;
END $$;
