-- $1 the sorted ids, $2 their versions, $3 the server that they were read from.
-- A join on the arrays could be planned badly; a binary search in them cannot.
-- A mark that a crash could undo would break the bound on duplicates, unless its row has a number.
WITH _marked AS (
    {change}
    WHERE {chosen} AND ({pending}) AND {server} = $3::int8 AND t.xmin = ($2::xid[])[{place}]
    RETURNING {position}::int8 AS _id, {is_still_pending} IS TRUE AS _is_still_pending
), _cleared AS (
    DELETE FROM {schema}.failures
    WHERE (SELECT max(id) FROM {schema}.failures) >= ($1::int8[])[1]
      AND id = ANY(ARRAY(SELECT _id FROM _marked WHERE NOT _is_still_pending))
)
SELECT {server}, count(*) FILTER (WHERE NOT _is_still_pending),
       coalesce(array_agg(_id) FILTER (WHERE _is_still_pending), '{empty}') AS still_pending,
       CASE WHEN current_setting('outbox_relay.numbered', true) = 'on' THEN set_config('synchronous_commit', 'off', true)
            ELSE {commit_durably} END
FROM _marked
