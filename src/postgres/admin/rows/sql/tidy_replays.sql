-- The list of a stopped replay goes a page at a time. An ended replay is remembered for thirty days.
WITH struck AS (
    DELETE FROM {schema}.replay_rows WHERE ctid = ANY(ARRAY(
        SELECT owed.ctid FROM {schema}.replays r
        CROSS JOIN LATERAL (SELECT ctid FROM {schema}.replay_rows WHERE replay = r.number LIMIT 10000) owed
        WHERE r.was_stopped LIMIT 10000
    ))
    RETURNING 1
), forgotten AS (
    DELETE FROM {schema}.replays WHERE ended_at < now() - interval '30 days' AND NOT EXISTS (SELECT FROM struck)
)
SELECT EXISTS (SELECT FROM struck)
