-- Of the $3 unpublished rows after the id $1, the lanes that are due within $4 seconds. The first
-- row returned says how far the page went.
WITH page AS MATERIALIZED (
    SELECT _id, _key, _attempts IS NOT NULL AS is_retry, greatest(_next_attempt_at, _available_at) AS due_at,
           _dead IS NOT TRUE AND ($5::int8 >> (coalesce(_key, _id) & 63)::int) & 1 = 1 AS is_ours
    FROM ({candidates}) t
    LIMIT $3::int8
)
SELECT CASE WHEN count(*) = $3::int8 THEN max(_id) END, NULL::int8, NULL::bool, NULL::float8 FROM page
UNION ALL
SELECT min(_id), _key, is_retry, date_part('epoch', CASE WHEN is_retry OR due_at > now() THEN due_at END) AS due
FROM page
WHERE is_ours AND coalesce(due_at < now() + $4::int8 * interval '1 second', true)
GROUP BY _key, CASE WHEN _key IS NULL THEN _id END, is_retry, due
