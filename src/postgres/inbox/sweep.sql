-- The net for rows of the queue $1 that were changed by hand, or claimed in a transaction that outlasted the claim.
WITH overdue AS (
    UPDATE {schema}.inbox SET available_at = clock_timestamp() + interval '1 second' WHERE id = ANY(ARRAY(
        SELECT id FROM unnest(ARRAY[0, 1]) claims, LATERAL (
            SELECT id FROM {schema}.inbox
            WHERE queue = $1::text AND num_nonnulls(claimed_with) = claims
              AND available_at < (SELECT timers FROM {schema}.inbox_floor($1::text))
            LIMIT 10000 FOR UPDATE SKIP LOCKED) overdue))
)
-- While there are turns, these rows may well have theirs.
INSERT INTO {schema}.inbox_turns (queue, from_id)
SELECT $1::text, id FROM (
    SELECT DISTINCT ON (lane, CASE WHEN lane IS NULL THEN id END) id, is_dead, available_at
    FROM (SELECT * FROM {schema}.inbox WHERE queue = $1::text AND processed_at IS NULL ORDER BY id LIMIT 20000) oldest
    ORDER BY lane, CASE WHEN lane IS NULL THEN id END, id
) head
WHERE NOT is_dead AND available_at IS NULL AND NOT EXISTS (SELECT FROM {schema}.inbox_turns WHERE queue = $1::text)
