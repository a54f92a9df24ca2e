-- The last number of each of the sequences $1, or null if it is gone or not ours to read. One that is locked is left out.
SELECT id::int8, CASE WHEN has_sequence_privilege(id, 'SELECT, USAGE') THEN coalesce(pg_sequence_last_value(id), 0) END
FROM unnest($1::oid[]) id
WHERE id <> ALL(ARRAY(
    SELECT relation FROM pg_locks
    WHERE locktype = 'relation' AND mode IN ('ShareLock', 'ShareRowExclusiveLock', 'ExclusiveLock', 'AccessExclusiveLock')
      AND database = (SELECT oid FROM pg_database WHERE datname = current_database())
))
