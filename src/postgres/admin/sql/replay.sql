-- Of the $2 rows after the id $1 and up to $3, finds the published ones that pass the filters, and
-- unmarks them unless this is a dry run ($8).
WITH _page AS MATERIALIZED (
    SELECT {position} AS _id,
           CASE WHEN ({pending}) IS NOT TRUE THEN
               ($4::timestamptz IS NULL OR {published_at} >= $4::timestamptz)
               AND ($5::timestamptz IS NULL OR {published_at} < $5::timestamptz)
               AND ($6::text IS NULL OR {ordering_key} = $6::text)
               AND ($7::text IS NULL OR {routing_key} = $7::text)
           END AS _chosen
    FROM {table} t WHERE {position} > $1::int8 AND {position} <= $3::int8 ORDER BY {position} LIMIT $2::int8
), _unmarked AS (
    UPDATE {table} t SET {unmark}
    WHERE {position} = ANY(ARRAY(SELECT _id FROM _page WHERE _chosen AND NOT $8::bool)) AND ({pending}) IS NOT TRUE
    RETURNING {position} AS _id, {key} AS _key
), _notes AS (
    SELECT min(_id) AS _id, _key FROM _unmarked GROUP BY _key, CASE WHEN _key IS NULL THEN _id END
), _cleared AS (
    DELETE FROM {schema}.failures WHERE id = ANY(ARRAY(SELECT _id::int8 FROM _page WHERE _chosen AND NOT $8::bool))
)
SELECT CASE WHEN count(*) = $2::int8 THEN max(_id)::int8 END, count(*) FILTER (WHERE _chosen),
       (SELECT count({schema}.note_change(_id, _key)) FROM _notes)
FROM _page
