-- Deletes what has expired among the $2 rows after the id $1, and says where to go on, if anywhere.
-- A row is published after it is created, and ids follow creation, so the walk can stop at the
-- first page of young rows. That spares every mark the upkeep of an index on published_at.
WITH _page AS MATERIALIZED (
    SELECT {position} AS _id, least({created_at}, {published_at}) AS _since,
           ({pending}) IS NOT TRUE AND {published_at} < now() - $3::float8 * interval '1 second' AS _expired
    FROM {table} t WHERE {position} > $1::int8 ORDER BY {position} LIMIT $2::int8
), _deleted AS (
    DELETE FROM {table} t WHERE {position} = ANY(ARRAY(
        SELECT {position} FROM {table} t
        WHERE {position} = ANY((SELECT {unless_owed}(ARRAY(SELECT _id::int8 FROM _page WHERE _expired)))::int8[])
          AND ({pending}) IS NOT TRUE
        FOR UPDATE SKIP LOCKED
    )) AND ({pending}) IS NOT TRUE
    RETURNING {position}::int8 AS _id
), _corrections AS (
    DELETE FROM {schema}.corrections WHERE {is_adopted} AND id = ANY(ARRAY(SELECT _id FROM _deleted))
)
SELECT CASE WHEN count(*) = $2::int8 AND coalesce(min(_since) < now() - $3::float8 * interval '1 second', true)
            THEN max(_id)::int8 END,
       (SELECT count(*) FROM _deleted)
FROM _page
