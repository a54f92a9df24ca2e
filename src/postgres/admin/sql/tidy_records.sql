-- Of the $2 failure records after the id $1, deletes those whose rows were deleted or marked by hand, and
-- gives those of schema version 1 their identity. A discarded row's record stays until another row has
-- its position, since a later mapping may count the row as pending again.
WITH _page AS MATERIALIZED (
    SELECT f.id AS _id, f.discarded AS _discarded, f.identity IS NULL AS _is_old, _row.*
    FROM (SELECT * FROM {schema}.failures WHERE id > $1::int8 ORDER BY id LIMIT $2::int8) f
    LEFT JOIN LATERAL (
        SELECT {is_its_record} AS _is_same, {identity} AS _identity
        FROM {table} t WHERE {position} = f.id AND ({pending}) LIMIT 1
    ) _row ON true
    WHERE coalesce(f.position_column = {position_name}, true)
), _orphans AS (
    DELETE FROM {schema}.failures f
    WHERE id = ANY(ARRAY(SELECT _id FROM _page WHERE NOT coalesce(_is_same, _discarded))) AND failed_at < now()
), _identified AS (
    UPDATE {schema}.failures f
    SET identity = (SELECT jsonb_object_agg(_id, _identity) FROM _page WHERE _is_same AND _is_old) -> id::text,
        position_column = {position_name}
    WHERE id = ANY(ARRAY(SELECT _id FROM _page WHERE _is_same AND _is_old)) AND identity IS NULL
)
SELECT CASE WHEN count(*) = $2::int8 THEN max(_id) END FROM _page
