-- Of $2 unpublished rows, the lanes of the slots $1 that are due within $3 seconds, each with its
-- first row. The heading has the last id, the number of rows, and the first time that is further off.
WITH page AS MATERIALIZED (
    SELECT _id, _key, _version, _state, _due_at, _state NOT IN ('dead', 'discarded') AND {is_ours} AS is_live,
           _due_at > now() + $3::int8 * interval '1 second' IS TRUE AS is_far
    FROM ({candidates}) t
    LIMIT $2::int8
)
SELECT ARRAY[max(_id), count(*)], NULL::int8, NULL::bool, date_part('epoch', min(_due_at) FILTER (WHERE is_live AND is_far))
FROM page
UNION ALL
SELECT min(ARRAY[_id, _version::text::int8]), _key, _state = 'retrying' AS is_retry,
       date_part('epoch', CASE WHEN _state <> 'pending' THEN _due_at END) AS due
FROM page
WHERE is_live AND NOT is_far
GROUP BY _key, CASE WHEN _key IS NULL THEN _id END, is_retry, due
