-- The ends of the unpublished ids, and the table's size: counted up to $1 rows, else estimated.
SELECT (SELECT min({position})::int8 FROM {table} t WHERE {pending}),
       (SELECT max({position})::int8 FROM {table} t WHERE {pending}),
       CASE WHEN estimate <= $1::int8 THEN (SELECT count(*) FROM (SELECT FROM {table} t LIMIT $1::int8 + 1) counted) END,
       estimate
FROM (
    SELECT coalesce(nullif(pg_stat_get_live_tuples(oid), 0), reltuples::int8) AS estimate
    FROM pg_class WHERE oid = to_regclass({table_name})
) size
