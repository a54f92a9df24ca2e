-- The highest unpublished id that was drawn, then the open transactions that may hold an id that is not visible.
-- A transaction draws its id before it has an xid, so a snapshot cannot list them; its lock on the
-- sequence can. Whoever only looks at the sequence takes that lock too. So pg_dump is passed over,
-- and once gaps pile up ($2), so is any holder with neither an xid nor a write lock on the table.
SELECT {server},
       (SELECT least(CASE WHEN NOT $2::bool THEN {drawn} END,
                     greatest($1::int8, (SELECT max({position}) FROM {table} t WHERE ({pending}) AND {position} > $1::int8)))),
       pg_snapshot_xmax(pg_current_snapshot())::text::int8, writer.found, writer.name, writer.xid
FROM (SELECT) once
LEFT JOIN (
    SELECT true AS found, CASE WHEN pid IS NOT NULL THEN virtualtransaction END AS name,
           (array_agg(transactionid ORDER BY age(transactionid) DESC) FILTER (WHERE locktype = 'transactionid'))[1]::text::int8 AS xid
    FROM pg_locks
    WHERE (locktype = 'transactionid' AND mode = 'ExclusiveLock')
       OR (pid IS DISTINCT FROM pg_backend_pid() AND locktype = 'relation' AND mode = 'RowExclusiveLock'
           AND relation IN (to_regclass({table_name}), to_regclass({id_source}))
           AND database = (SELECT oid FROM pg_database WHERE datname = current_database()))
    GROUP BY virtualtransaction, pid
    HAVING bool_or(relation = to_regclass({id_source}))
       AND (bool_or(relation = to_regclass({table_name}) OR locktype = 'transactionid')
            OR NOT $2::bool AND pid NOT IN (SELECT pid FROM pg_stat_activity WHERE application_name = 'pg_dump'))
) writer ON true
