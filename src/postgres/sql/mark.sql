-- $1 the sorted ids, $2 their stamps, $3 the ids that have a failure record.
-- A join on the arrays could be planned badly; a binary search in them cannot.
WITH _marked AS (
    {change}
    WHERE {position} = ANY({ids}) AND ({pending})
      AND {stamp} = ($2::int8[])[width_bucket({position}::int8, $1::int8[])]
    RETURNING {is_still_pending} AS _is_still_pending
), _cleared AS (
    DELETE FROM {schema}.failures WHERE id = ANY($3::int8[])
)
SELECT count(*) FROM _marked WHERE _is_still_pending IS NOT TRUE
