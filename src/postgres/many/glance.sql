-- The outbox's two counters, up to $3 of its unpublished rows, and whether there is other work:
-- a replay, a pause to report, or a row that is older than $2 seconds. $1 is the sequence of its news.
SELECT to_regclass({id_source})::oid::int8,
       CASE WHEN has_sequence_privilege($1::text, 'SELECT, USAGE') THEN to_regclass($1::text)::oid::int8 END,
       (SELECT count(*) FROM (SELECT FROM {table} t WHERE {pending} ORDER BY {position} LIMIT $3::int8) t),
       ((SELECT true FROM {schema}.replays WHERE ended_at IS NULL LIMIT 1) OR (SELECT true FROM {schema}.pauses LIMIT 1)
        OR (SELECT {published_at} < now() - $2::float8 * interval '1 second' FROM {table} t
            WHERE $2::float8 IS NOT NULL ORDER BY {position} LIMIT 1)) IS TRUE
