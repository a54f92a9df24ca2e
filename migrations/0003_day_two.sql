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

GRANT EXECUTE ON FUNCTION {schema}.orders, {schema}.unless_owed TO PUBLIC;

-- Each role gets what its duty now needs. The duty shows in a privilege that it has already.
DO $$
DECLARE
    statement text;
BEGIN
    FOR statement IN
        SELECT format('GRANT %s TO %s', duty.needs, CASE acl.grantee WHEN 0 THEN 'PUBLIC' ELSE acl.grantee::regrole::text END)
        FROM (VALUES
            ('{schema}.replicas', 'INSERT', 'SELECT ON {schema}.pauses'),
            ('{schema}.replicas', 'INSERT', 'SELECT, UPDATE, DELETE ON {schema}.replays, {schema}.replay_rows'),
            ('{schema}.discarded', 'INSERT', 'SELECT, INSERT, DELETE ON {schema}.pauses, {schema}.replays, {schema}.replay_rows'),
            ('{schema}.discarded', 'INSERT', 'USAGE ON SEQUENCE {schema}.replay_numbers'),
            ('{schema}.discarded', 'INSERT', 'DELETE ON {schema}.discarded')
        ) duty (object, privilege, needs)
        JOIN pg_class c ON c.oid = duty.object::regclass
        JOIN aclexplode(c.relacl) acl ON acl.privilege_type = duty.privilege AND acl.grantee <> c.relowner
    LOOP
        EXECUTE statement;
    END LOOP;
END $$;
