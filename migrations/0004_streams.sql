-- Relays of earlier schema versions go on working beside these, and send a stream's rows over AMQP.

-- The names under which relays publish to streams. For each stream, a slot has at most one.
CREATE TABLE {schema}.stream_writers (
    name    text PRIMARY KEY,
    stream  text NOT NULL,
    slots   bigint NOT NULL,
    history text NOT NULL,
    -- The last number that it gave out, and the last up to which all rows are marked.
    last    bigint NOT NULL DEFAULT 0,
    settled bigint NOT NULL DEFAULT 0
) WITH (fillfactor = 50);

-- Which rows have which numbers, up to `last`. A null id is a number that has been struck out.
CREATE TABLE {schema}.stream_batches (
    writer      text,
    last        bigint,
    stream      text NOT NULL,
    slots       bigint NOT NULL,
    history     text NOT NULL,
    numbered_at timestamptz NOT NULL DEFAULT now(),
    ids         bigint[] NOT NULL,
    versions    xid[] NOT NULL,
    PRIMARY KEY (writer, last)
) WITH (
    autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 2000, vacuum_truncate = false, toast_tuple_target = 8160
);

ALTER TABLE {schema}.stream_batches ALTER ids SET STORAGE EXTERNAL, ALTER versions SET STORAGE EXTERNAL;

-- Changes with a restore from a dump, a recovery to a point in time and a promotion, and with no restart.
CREATE FUNCTION {schema}.history() RETURNS text LANGUAGE plpgsql AS $$
DECLARE
    history text := '{schema}.stream_batches'::regclass::oid;
BEGIN
    history := history || ' ' || (SELECT system_identifier FROM pg_control_system());
    RETURN history || ' ' || left(pg_walfile_name(pg_current_wal_lsn()), 8);
-- Some hosted servers do not tell.
EXCEPTION WHEN object_not_in_prerequisite_state OR feature_not_supported OR insufficient_privilege THEN
    RETURN history;
END
$$;

GRANT EXECUTE ON FUNCTION {schema}.history TO PUBLIC;

DO $$
DECLARE
    relay text;
BEGIN
    FOR relay IN
        SELECT CASE acl.grantee WHEN 0 THEN 'PUBLIC' ELSE acl.grantee::regrole::text END
        FROM pg_class c, aclexplode(c.relacl) acl
        WHERE c.oid = '{schema}.replicas'::regclass AND acl.privilege_type = 'INSERT' AND acl.grantee <> c.relowner
    LOOP
        EXECUTE 'GRANT SELECT, INSERT, UPDATE, DELETE ON {schema}.stream_writers, {schema}.stream_batches TO ' || relay;
    END LOOP;
END $$;
