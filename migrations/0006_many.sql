-- Counts the commands and notes that a relay must hear of. One that has many outboxes lets the quiet ones
-- rest, and looks only at this and at the table's own sequence.
CREATE SEQUENCE {schema}.news;

GRANT USAGE ON SEQUENCE {schema}.news TO PUBLIC;

CREATE OR REPLACE FUNCTION {schema}.note_change(id bigint, key_hash bigint) RETURNS boolean
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    INSERT INTO {schema}.changes VALUES (note_change.id, note_change.key_hash);
    PERFORM nextval('{schema}.news');
    RETURN false;
END
$$;

-- The relays that share out many outboxes of this database. They meet in the oldest of those schemas.
CREATE UNLOGGED TABLE {schema}.members (
    id         bigint PRIMARY KEY,
    name       text NOT NULL,
    -- The names and patterns of the schemas that it serves.
    schemas    text[] NOT NULL,
    report     jsonb NOT NULL,
    expires_at timestamptz NOT NULL
);

DO $$
DECLARE
    relay text;
BEGIN
    FOR relay IN
        SELECT CASE acl.grantee WHEN 0 THEN 'PUBLIC' ELSE acl.grantee::regrole::text END
        FROM pg_class c, aclexplode(c.relacl) acl
        WHERE c.oid = '{schema}.replicas'::regclass AND acl.privilege_type = 'INSERT' AND acl.grantee <> c.relowner
    LOOP
        EXECUTE 'GRANT SELECT, INSERT, UPDATE, DELETE ON {schema}.members TO ' || relay;
    END LOOP;
END $$;
