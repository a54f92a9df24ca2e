-- The schemas like one of $1 that are a relay's or have no tables yet, the oldest first, and whether relays can meet there.
SELECT n.oid::int8, n.nspname::text,
       has_schema_privilege(n.oid, 'USAGE') AND (
           SELECT has_table_privilege(c.oid, 'INSERT') FROM pg_class c WHERE c.relname = 'members' AND c.relnamespace = n.oid
       ) IS TRUE AND is_relays
FROM pg_namespace n
CROSS JOIN LATERAL (
    SELECT (SELECT true FROM pg_class c WHERE c.relname = 'messages_pending_by_key' AND c.relnamespace = n.oid
            UNION ALL SELECT true FROM pg_class c WHERE c.relname = 'failures_by_key' AND c.relnamespace = n.oid LIMIT 1) IS TRUE AS is_relays
    OFFSET 0
) known
WHERE n.nspname LIKE ANY($1::text[]) AND (is_relays OR n.nspname !~ '^pg_' AND n.nspname <> 'public' AND (
    SELECT true FROM pg_depend WHERE refclassid = 'pg_namespace'::regclass AND refobjid = n.oid AND classid = 'pg_class'::regclass LIMIT 1
) IS NULL)
ORDER BY n.oid
