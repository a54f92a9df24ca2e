-- Of the $2 failure records after the id $1, deletes those whose rows were deleted or marked by hand.
WITH page AS MATERIALIZED (
    SELECT id AS _id, stamp AS _stamp FROM {schema}.failures WHERE id > $1::int8 ORDER BY id LIMIT $2::int8
), orphans AS (
    DELETE FROM {schema}.failures WHERE id = ANY(ARRAY(
        SELECT _id FROM page
        WHERE NOT EXISTS (SELECT FROM {table} t WHERE {position} = _id AND ({pending}) AND {stamp} = _stamp OFFSET 0)
    ))
)
SELECT CASE WHEN count(*) = $2::int8 THEN max(_id) END FROM page
