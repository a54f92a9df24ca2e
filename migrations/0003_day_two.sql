-- Relays of schema versions 1 and 2 go on working beside these, but heed no pause and send no replay.

CREATE TABLE {schema}.pauses (
    number    bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    -- Null pauses every exchange.
    exchange  text,
    paused_at timestamptz NOT NULL DEFAULT now(),
    paused_by text NOT NULL DEFAULT session_user,
    reason    text
);

CREATE UNIQUE INDEX pauses_by_exchange ON {schema}.pauses ((exchange IS NULL), coalesce(exchange, ''));

-- What the broker refused of [topology] when a relay last connected.
CREATE TABLE {schema}.refusals (refusal text NOT NULL);

CREATE SEQUENCE {schema}.replay_numbers;

-- The filter that chose a replay's rows is not kept, as it may name a customer who is later erased.
CREATE TABLE {schema}.replays (
    number      bigint PRIMARY KEY,
    to_queue    text,
    rows        bigint NOT NULL,
    sent        bigint NOT NULL DEFAULT 0,
    -- Deleted from the table before their turn.
    gone        bigint NOT NULL DEFAULT 0,
    started_at  timestamptz NOT NULL DEFAULT now(),
    started_by  text NOT NULL DEFAULT session_user,
    ended_at    timestamptz,
    was_stopped boolean NOT NULL DEFAULT false,
    failed_id   bigint,
    last_error  text
);

-- The rows that each replay has yet to send.
CREATE TABLE {schema}.replay_rows (
    replay bigint,
    id     bigint,
    -- Tells the row from a later one with its id, as in `failures`.
    stamp  bigint NOT NULL,
    PRIMARY KEY (replay, id)
) WITH (vacuum_truncate = false);

-- Where `failed retry` sent an adopted table's rows instead. Their failure records end with their marks.
CREATE TABLE {schema}.corrections (id bigint PRIMARY KEY, stamp bigint NOT NULL, exchange text, routing_key text);

-- Of these rows, those that retention may delete. It is volatile, so it sees a replay that was stored
-- after its caller began.
CREATE FUNCTION {schema}.unless_owed(ids bigint[]) RETURNS bigint[] LANGUAGE plpgsql AS $$
BEGIN
    IF NOT pg_try_advisory_xact_lock_shared('{schema}.replays'::regclass::oid::integer, 0) THEN
        RETURN ARRAY[]::bigint[];
    END IF;
    RETURN ARRAY(
        SELECT unnest(ids) EXCEPT
        SELECT id FROM {schema}.replay_rows
        WHERE replay = ANY(ARRAY(SELECT number FROM {schema}.replays WHERE ended_at IS NULL)) AND id = ANY(ids));
END
$$;

-- It is volatile, so it sees what was committed while the renewal that calls it waited for the lock on
-- the leases. `pause` takes that lock too: a replica either learns of the pause, or is waited for.
CREATE FUNCTION {schema}.orders() RETURNS json LANGUAGE plpgsql AS $$
BEGIN
    RETURN json_build_object(
        'pauses', ARRAY(SELECT p FROM {schema}.pauses p ORDER BY number),
        'replays', ARRAY(SELECT number FROM {schema}.replays WHERE ended_at IS NULL ORDER BY number));
END
$$;

-- A retrying row that has been moved to a later time is scheduled.
CREATE OR REPLACE FUNCTION {schema}.row_state(has_record boolean, next_attempt_at timestamptz, available_at timestamptz)
RETURNS text LANGUAGE sql STABLE
RETURN CASE WHEN has_record AND next_attempt_at IS NULL THEN 'dead'
            WHEN available_at > now() THEN 'scheduled'
            WHEN has_record THEN 'retrying'
            ELSE 'pending' END;

-- Deletes the unpublished rows with a message id, or moves them to another time. It waits for no lock: a
-- row that is locked, or was changed after the caller's snapshot, is being marked or changed by someone else.
CREATE FUNCTION {schema}.withdraw(wanted text, is_cancel boolean, new_time timestamptz) RETURNS boolean
LANGUAGE plpgsql SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off AS $$
DECLARE
    adopted text := (SELECT adopted FROM {schema}.control);
    ids bigint[];
    changed bigint;
BEGIN
    IF adopted IS NOT NULL THEN
        RAISE EXCEPTION 'this schema relays %; DELETE or UPDATE its rows directly', adopted USING ERRCODE = 'feature_not_supported';
    END IF;
    -- Two statements, so that the choice of index does not depend on statistics.
    IF (SELECT indisvalid FROM pg_index WHERE indexrelid = to_regclass('{schema}.messages_by_message_id')) THEN
        ids := ARRAY(SELECT id FROM {schema}.messages
                     WHERE hashtextextended(message_id, 0) = hashtextextended(wanted, 0) AND message_id = wanted);
    ELSE
        ids := ARRAY(SELECT id FROM {schema}.messages WHERE published_at IS NULL AND message_id = wanted);
    END IF;
    IF cardinality(ids) = 0 THEN
        RETURN false;
    END IF;
    -- See is_withdrawn. Nobody takes this lock in another mode.
    PERFORM pg_advisory_xact_lock_shared(hashtextextended({channel}, 3));
    BEGIN
        WITH chosen AS MATERIALIZED (
            SELECT id, hashtextextended(ordering_key, 0) AS key_hash FROM {schema}.messages m
            WHERE id = ANY(ids) AND published_at IS NULL
              AND NOT EXISTS (SELECT FROM {schema}.failures f WHERE f.id = m.id AND f.delivered_version = m.xmin::text::bigint)
            FOR UPDATE SKIP LOCKED
        ), deleted AS (
            DELETE FROM {schema}.messages WHERE is_cancel AND id = ANY(ARRAY(SELECT id FROM chosen))
        ), moved AS (
            UPDATE {schema}.messages SET available_at = new_time WHERE NOT is_cancel AND id = ANY(ARRAY(SELECT id FROM chosen))
        )
        SELECT count({schema}.note_change(id, key_hash)) INTO changed FROM chosen;
    EXCEPTION WHEN serialization_failure THEN
        RETURN false;
    END;
    IF changed > 0 AND current_setting('max_prepared_transactions') = '0'
        AND current_setting('outbox_relay.news', true) IS DISTINCT FROM 'noted'
    THEN
        PERFORM set_config('outbox_relay.news', 'noted', true);
        INSERT INTO {schema}.doorbell DEFAULT VALUES;
    END IF;
    RETURN changed > 0;
END
$$;

CREATE FUNCTION {schema}.cancel(message_id text) RETURNS boolean
LANGUAGE sql SECURITY DEFINER SET search_path = pg_catalog, pg_temp
RETURN {schema}.withdraw(message_id, true, NULL);

CREATE FUNCTION {schema}.reschedule(message_id text, at timestamptz) RETURNS boolean
LANGUAGE sql SECURITY DEFINER SET search_path = pg_catalog, pg_temp
RETURN {schema}.withdraw(message_id, false, at);

CREATE OR REPLACE FUNCTION {schema}.notify_relay() RETURNS trigger
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET enable_seqscan = off SET enable_tidscan = on AS $$
BEGIN
    DELETE FROM {schema}.doorbell WHERE ctid = NEW.ctid;
    IF pg_try_advisory_xact_lock(hashtextextended({channel}, 1)) AND pg_notification_queue_usage() < 0.01 THEN
        PERFORM pg_notify({channel}, CASE WHEN current_setting('outbox_relay.news', true) = 'noted' THEN 'noted' ELSE '' END);
    END IF;
    RETURN NULL;
END
$$;

CREATE FUNCTION {schema}.withdrawals_are_open() RETURNS boolean LANGUAGE sql
RETURN EXISTS (
    SELECT FROM pg_locks WHERE locktype = 'advisory' AND objsubid = 1
        AND (classid::bigint << 32 | objid::bigint) = hashtextextended({channel}, 3));

-- A row's xmax is a transaction's number or, if several have it locked, that of their group. Nothing says which.
CREATE FUNCTION {schema}.is_open(toucher xid) RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE
    recent bigint := pg_snapshot_xmax(pg_current_snapshot())::text::bigint;
    candidates xid[] := ARRAY[toucher];
    candidate xid;
BEGIN
    BEGIN
        candidates := candidates || ARRAY(SELECT xid FROM pg_get_multixact_members(toucher));
    EXCEPTION WHEN internal_error OR invalid_parameter_value OR data_corrupted THEN
    END;
    FOREACH candidate IN ARRAY candidates LOOP
        BEGIN
            IF pg_xact_status(greatest(recent + (candidate::text::bigint - recent)::bit(32)::integer, 3)::text::xid8) = 'in progress' THEN
                RETURN true;
            END IF;
        EXCEPTION WHEN invalid_parameter_value THEN
        END;
    END LOOP;
    RETURN false;
END
$$;

-- Whether a row that some transaction has touched must not be sent yet: that transaction is open and may
-- have cancelled it, or has ended since the caller's snapshot and did.
CREATE FUNCTION {schema}.is_withdrawn(row_id bigint, version xid, toucher xid, withdrawals_are_open boolean)
RETURNS boolean LANGUAGE plpgsql AS $$
BEGIN
    IF withdrawals_are_open AND {schema}.is_open(toucher) THEN
        RETURN true;
    END IF;
    RETURN NOT EXISTS (SELECT FROM {schema}.messages WHERE id = row_id AND xmin = version);
END
$$;

REVOKE EXECUTE ON FUNCTION {schema}.withdraw, {schema}.cancel, {schema}.reschedule FROM PUBLIC;
GRANT EXECUTE ON FUNCTION {schema}.orders, {schema}.unless_owed, {schema}.withdrawals_are_open, {schema}.is_open,
    {schema}.is_withdrawn TO PUBLIC;

-- Each role gets what its duty now needs. The duty shows in a privilege that it has already.
DO $$
DECLARE
    statement text;
BEGIN
    FOR statement IN
        SELECT format('GRANT %s TO %s', duty.needs, CASE acl.grantee WHEN 0 THEN 'PUBLIC' ELSE acl.grantee::regrole::text END)
        FROM (VALUES
            ('{schema}.messages', 'INSERT', 'EXECUTE ON FUNCTION {schema}.cancel, {schema}.reschedule'),
            ('{schema}.replicas', 'INSERT', 'SELECT ON {schema}.pauses'),
            ('{schema}.replicas', 'INSERT', 'SELECT, INSERT, DELETE ON {schema}.refusals'),
            ('{schema}.replicas', 'INSERT', 'SELECT, UPDATE, DELETE ON {schema}.replays, {schema}.replay_rows'),
            ('{schema}.discarded', 'INSERT', 'SELECT, INSERT, DELETE ON {schema}.pauses, {schema}.replays, {schema}.replay_rows'),
            ('{schema}.discarded', 'INSERT', 'USAGE ON SEQUENCE {schema}.replay_numbers'),
            ('{schema}.replicas', 'INSERT', 'SELECT, DELETE ON {schema}.corrections'),
            ('{schema}.discarded', 'INSERT', 'INSERT, UPDATE ON {schema}.corrections'),
            ('{schema}.discarded', 'INSERT', 'DELETE ON {schema}.discarded')
        ) duty (object, privilege, needs)
        JOIN pg_class c ON c.oid = duty.object::regclass
        JOIN aclexplode(c.relacl) acl ON acl.privilege_type = duty.privilege AND acl.grantee <> c.relowner
    LOOP
        EXECUTE statement;
    END LOOP;
END $$;
