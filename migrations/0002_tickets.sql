-- Relays of schema version 1 go on working beside these, and the grants that they had are enough.

-- A relay takes this table before the others, and so must this, or the two could deadlock.
DO $$ BEGIN LOCK TABLE {schema}.messages IN SHARE ROW EXCLUSIVE MODE; END $$;

-- A record outlives its row's version, so it names the row by its own columns: `identity` has a
-- hash for each of a few that do not change. Two identities agree if they do on the columns that they
-- share, which lets a mapping change. A record of version 1 has only `stamp` until it is next tidied.
ALTER TABLE {schema}.failures
    ADD COLUMN identity jsonb,
    -- The column that `id` is a value of.
    ADD COLUMN position_column text,
    -- Set if the row was confirmed, in this version, and only its mark has failed.
    ADD COLUMN delivered_version bigint;

CREATE FUNCTION {schema}.is_same_row(recorded jsonb, recorded_stamp bigint, identity jsonb, stamp bigint)
RETURNS boolean LANGUAGE sql IMMUTABLE
RETURN CASE WHEN recorded IS NULL THEN recorded_stamp = stamp ELSE recorded || identity = identity || recorded END;

-- An unpublished row's state, but for `held`, which depends on the rows before it.
CREATE FUNCTION {schema}.row_state(has_record boolean, next_attempt_at timestamptz, available_at timestamptz)
RETURNS text LANGUAGE sql STABLE
RETURN CASE WHEN has_record AND next_attempt_at IS NULL THEN 'dead'
            WHEN has_record THEN 'retrying'
            WHEN available_at > now() THEN 'scheduled'
            ELSE 'pending' END;

CREATE OR REPLACE VIEW {schema}.unpublished AS
SELECT m.id,
       CASE WHEN own.state = 'pending' AND m.ordering_key IS NOT NULL
                 AND bool_or(own.state <> 'pending' AND f.delivered_version IS NULL) OVER earlier
            THEN 'held' ELSE own.state END AS state,
       m.message_id, m.exchange, m.routing_key, m.ordering_key, m.created_at, m.available_at,
       coalesce(f.attempts, 0) AS attempts, f.next_attempt_at, f.reason, f.last_error
FROM {schema}.messages m
LEFT JOIN {schema}.failures f ON f.id = m.id AND coalesce(f.delivered_version = m.xmin::text::bigint, true)
    AND {schema}.is_same_row(
        f.identity, f.stamp,
        jsonb_build_object('message_id', hashtextextended(m.message_id, 0),
                           'created_at', hashtextextended(extract(epoch FROM m.created_at)::text, 0)),
        hashtextextended(m.message_id, 0))
CROSS JOIN LATERAL (SELECT {schema}.row_state(f.id IS NOT NULL, f.next_attempt_at, m.available_at) AS state) own
WHERE m.published_at IS NULL
WINDOW earlier AS (PARTITION BY m.ordering_key ORDER BY m.id);

-- What a replica says of itself: why it cannot publish, and which destinations it has shut.
ALTER TABLE {schema}.replicas ADD COLUMN report jsonb;

CREATE FUNCTION {schema}.renew_lease(
    replica bigint, replica_name text, wanted_partitions integer, is_ready boolean, wanted bigint, lease interval, news jsonb
) RETURNS SETOF {schema}.replicas LANGUAGE plpgsql AS $$
BEGIN
    PERFORM {schema}.heartbeat(replica, replica_name, wanted_partitions, is_ready, wanted, lease);
    UPDATE {schema}.replicas SET report = news WHERE id = replica AND report IS DISTINCT FROM news;
    RETURN QUERY SELECT * FROM {schema}.replicas WHERE expires_at > clock_timestamp();
END
$$;

-- A transaction with synchronous_commit off is visible before it is durable. A read calls this, so
-- that its own commit waits for the log. Setting a sequence is the least write that makes it wait.
CREATE SEQUENCE {schema}.flushes;

CREATE FUNCTION {schema}.flush_log() RETURNS boolean LANGUAGE plpgsql AS $$
BEGIN
    BEGIN
        IF pg_current_wal_insert_lsn() <= pg_current_wal_flush_lsn() THEN
            RETURN true;
        END IF;
    -- Some hosted servers do not tell.
    EXCEPTION WHEN object_not_in_prerequisite_state OR feature_not_supported OR insufficient_privilege THEN
    END;
    PERFORM set_config('synchronous_commit', 'local', true), setval('{schema}.flushes', 1);
    RETURN true;
END
$$;

-- Runs a mark for a few rows at a time, and then for each row of a few that failed, so that an error
-- of any kind stays with its row. Returns the rows that it could not mark.
CREATE FUNCTION {schema}.mark_each(mark text, ids bigint[], versions xid[], server bigint)
RETURNS TABLE (id bigint, error text) LANGUAGE plpgsql AS $$
DECLARE
    first integer := 1;
    last integer;
    careful_through integer := 0;
    result record;
BEGIN
    SET CONSTRAINTS ALL IMMEDIATE;
    WHILE first <= cardinality(ids) LOOP
        last := first + CASE WHEN first <= careful_through THEN 0 ELSE 7 END;
        BEGIN
            EXECUTE mark INTO result USING ids[first:last], versions[first:last], server;
            RETURN QUERY SELECT unnest(result.still_pending), NULL::text;
            first := last + 1;
        EXCEPTION WHEN query_canceled THEN
            RETURN QUERY SELECT unnest(ids[first:last]), SQLERRM;
            RETURN;
        WHEN OTHERS OR assert_failure THEN
            IF first = last THEN
                -- What a data error puts in quotes comes from the row.
                RETURN QUERY SELECT ids[first], CASE WHEN SQLSTATE LIKE '22%' THEN split_part(SQLERRM, '"', 1) ELSE SQLERRM END;
                first := first + 1;
            END IF;
            careful_through := greatest(careful_through, last);
        END;
    END LOOP;
END
$$;

-- Rows that a relay should look at again. Losing one only makes it wait for the sweep.
CREATE UNLOGGED TABLE {schema}.changes (id bigint NOT NULL, key_hash bigint)
WITH (autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 1000, vacuum_truncate = false);

-- A trigger calls this from its WHEN, where Postgres keeps track of the columns' names, and where
-- the answer `false` leaves nothing to be done later.
CREATE FUNCTION {schema}.note_change(id bigint, key_hash bigint) RETURNS boolean
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    INSERT INTO {schema}.changes VALUES (note_change.id, note_change.key_hash);
    RETURN false;
END
$$;

CREATE FUNCTION {schema}.take_changes(slots bigint, most bigint) RETURNS SETOF {schema}.changes
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    RETURN QUERY DELETE FROM {schema}.changes WHERE ctid = ANY(ARRAY(
        SELECT ctid FROM {schema}.changes WHERE (slots >> (coalesce(key_hash, id) & 63)::integer) & 1 = 1 LIMIT most
    )) RETURNING *;
END
$$;

-- Any error of an expression is now its row's, but for those that are about the server or the role.
CREATE OR REPLACE FUNCTION {schema}.expression_error(source anyelement, fields text[], expressions text[])
RETURNS text LANGUAGE plpgsql AS $$
DECLARE
    field text;
BEGIN
    FOR i IN 1 .. cardinality(fields) LOOP
        field := fields[i];
        EXECUTE format('SELECT %s FROM (SELECT ($1).*) t', expressions[i]) USING source;
    END LOOP;
    RETURN NULL;
EXCEPTION WHEN connection_exception OR invalid_transaction_state OR transaction_rollback OR insufficient_privilege
    OR insufficient_resources OR object_not_in_prerequisite_state OR operator_intervention OR system_error THEN
    RAISE;
WHEN OTHERS OR assert_failure THEN
    -- What Postgres puts in quotes is the row's own data.
    RETURN format('%s: %s', field, rtrim(split_part(SQLERRM, '"', 1), ': '));
END
$$;

-- Notifying commits take turns on one lock until they end, so at most one transaction may be between
-- its NOTIFY and that end. The gate is taken at commit time, so a long transaction cannot keep it
-- shut. The deferred trigger has a table of its own: pending events would keep the producer from
-- altering or truncating the outbox in the same transaction.
CREATE UNLOGGED TABLE {schema}.doorbell ()
WITH (autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 10000, vacuum_truncate = false);

-- A scan of the table could fail serializable producers, and a full notification queue their COMMIT.
CREATE FUNCTION {schema}.notify_relay() RETURNS trigger
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET enable_seqscan = off SET enable_tidscan = on AS $$
BEGIN
    DELETE FROM {schema}.doorbell WHERE ctid = NEW.ctid;
    IF pg_try_advisory_xact_lock(hashtextextended({channel}, 1)) AND pg_notification_queue_usage() < 0.01 THEN
        PERFORM pg_notify({channel}, '');
    END IF;
    RETURN NULL;
END
$$;

CREATE CONSTRAINT TRIGGER notify_relay AFTER INSERT ON {schema}.doorbell DEFERRABLE INITIALLY DEFERRED
    FOR EACH ROW EXECUTE FUNCTION {schema}.notify_relay();

-- Of the writers that overlap, one rings: the holder of a lock that changes every 20 ms. It does so
-- once, or an import would fill the server's lock table. A notification would fail PREPARE TRANSACTION.
-- Every insert pays for this, so its names are qualified instead of setting search_path.
CREATE OR REPLACE FUNCTION {schema}.wake_relay() RETURNS trigger LANGUAGE plpgsql SECURITY DEFINER AS $$
BEGIN
    IF (pg_catalog.current_setting(pg_catalog.textcat('outbox_relay.woke_', pg_catalog.to_hex(pg_catalog.hashtextextended({channel}, 0))), true)
            OPERATOR(pg_catalog.=) 'yes') IS NOT TRUE
        AND pg_catalog.pg_try_advisory_xact_lock(pg_catalog.hashtextextended({channel}, 0) OPERATOR(pg_catalog.#)
            (pg_catalog.date_part('epoch', pg_catalog.clock_timestamp()) OPERATOR(pg_catalog.*) 50)::bigint)
        AND pg_catalog.set_config(pg_catalog.textcat('outbox_relay.woke_', pg_catalog.to_hex(pg_catalog.hashtextextended({channel}, 0))), 'yes', true) IS NOT NULL
        AND pg_catalog.current_setting('max_prepared_transactions') OPERATOR(pg_catalog.=) '0'
    THEN
        INSERT INTO {schema}.doorbell DEFAULT VALUES;
    END IF;
    RETURN NULL;
END
$$;

-- A relay that polls all the time has no use for wake-ups. While it holds this lock, or waits for it,
-- the trigger's WHEN fails, which costs the producers far less than calling the function.
CREATE FUNCTION {schema}.hush() RETURNS void LANGUAGE plpgsql SET lock_timeout = 200 AS $$
BEGIN
    PERFORM pg_advisory_xact_lock(hashtextextended({channel}, 2));
    PERFORM pg_sleep(0.2);
EXCEPTION WHEN lock_not_available THEN
END
$$;

-- None of these gives away more of a row than its id and its key's hash, or allows a lock that a
-- producer would wait for. The schema's USAGE guards them.
GRANT UPDATE ON SEQUENCE {schema}.flushes TO PUBLIC;
GRANT SELECT ON SEQUENCE {schema}.messages_id_seq TO PUBLIC;
GRANT EXECUTE ON FUNCTION {schema}.is_same_row, {schema}.row_state, {schema}.renew_lease, {schema}.flush_log,
    {schema}.mark_each, {schema}.note_change, {schema}.take_changes, {schema}.hush TO PUBLIC;

-- A wake-up trigger that was dropped or disabled stays so.
DO $$ BEGIN
    IF EXISTS (SELECT FROM pg_trigger WHERE tgrelid = '{schema}.messages'::regclass AND tgname = 'outbox_wake_relay' AND tgenabled = 'O') THEN
        CREATE OR REPLACE TRIGGER outbox_wake_relay AFTER INSERT ON {schema}.messages FOR EACH STATEMENT
            WHEN (pg_try_advisory_xact_lock_shared(hashtextextended({channel}, 2)))
            EXECUTE FUNCTION {schema}.wake_relay();
    END IF;
END $$;

CREATE TRIGGER outbox_note_change AFTER UPDATE OF available_at OR DELETE ON {schema}.messages FOR EACH ROW
    WHEN (CASE WHEN OLD.available_at > now() THEN {schema}.note_change(OLD.id, hashtextextended(OLD.ordering_key, 0)) END)
    EXECUTE FUNCTION {schema}.wake_relay();
