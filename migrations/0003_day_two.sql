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

-- It is volatile, so it sees what was committed while the renewal that calls it waited for the lock on
-- the leases. `pause` takes that lock too: a replica either learns of the pause, or is waited for.
CREATE FUNCTION {schema}.orders() RETURNS json LANGUAGE plpgsql AS $$
BEGIN
    RETURN json_build_object(
        'pauses', ARRAY(SELECT p FROM {schema}.pauses p ORDER BY number));
END
$$;

GRANT EXECUTE ON FUNCTION {schema}.orders TO PUBLIC;

-- Each role gets what its duty now needs. The duty shows in a privilege that it has already.
DO $$
DECLARE
    statement text;
BEGIN
    FOR statement IN
        SELECT format('GRANT %s TO %s', duty.needs, CASE acl.grantee WHEN 0 THEN 'PUBLIC' ELSE acl.grantee::regrole::text END)
        FROM (VALUES
            ('{schema}.replicas', 'INSERT', 'SELECT ON {schema}.pauses'),
            ('{schema}.discarded', 'INSERT', 'SELECT, INSERT, DELETE ON {schema}.pauses')
        ) duty (object, privilege, needs)
        JOIN pg_class c ON c.oid = duty.object::regclass
        JOIN aclexplode(c.relacl) acl ON acl.privilege_type = duty.privilege AND acl.grantee <> c.relowner
    LOOP
        EXECUTE statement;
    END LOOP;
END $$;
