-- The next $3 rows that the replay $1 owes after the id $2. A replay that owes none at all ends here.
WITH page AS MATERIALIZED (
    SELECT id, stamp FROM {schema}.replay_rows WHERE replay = $1::int8 AND id > $2::int8 ORDER BY id LIMIT $3::int8
), ended AS (
    UPDATE {schema}.replays SET ended_at = now(), failed_id = NULL, last_error = NULL
    WHERE number = $1::int8 AND ended_at IS NULL AND CASE WHEN EXISTS (SELECT FROM page) THEN false
        ELSE NOT EXISTS (SELECT FROM {schema}.replay_rows WHERE replay = $1::int8) END
    RETURNING 1
)
SELECT {server}, r.number IS NULL OR EXISTS (SELECT FROM ended), r.to_queue,
       ARRAY(SELECT id FROM page WHERE r.number IS NOT NULL), ARRAY(SELECT stamp FROM page)
FROM (SELECT) once
LEFT JOIN {schema}.replays r ON r.number = $1::int8 AND r.ended_at IS NULL
