-- The rows $1, each with its state and the earlier row of its key that it waits for.
SELECT i.id,
       CASE WHEN discarded_at IS NOT NULL THEN 'discarded' WHEN processed_at IS NOT NULL THEN 'processed' WHEN is_dead THEN 'dead'
            WHEN claimed_with IS NOT NULL AND available_at > now() THEN 'claimed' WHEN reason IS NOT NULL THEN 'retrying'
            WHEN ahead.has_failed THEN 'held' ELSE 'pending' END,
       left(message_id, 1024), left(ordering_key, 1024), exchange, routing_key, attempts,
       CASE WHEN processed_at IS NULL THEN reason END, last_error, date_part('epoch', failed_at), date_part('epoch', available_at),
       queue, ahead.id
FROM {schema}.inbox i LEFT JOIN LATERAL (
    SELECT id, has_failed FROM (
        SELECT id, processed_at IS NULL AS waits, reason IS NOT NULL AS has_failed FROM {schema}.inbox
        WHERE lane = ANY(ARRAY[i.lane]) AND id < i.id AND i.processed_at IS NULL ORDER BY lane DESC, id DESC LIMIT 1000
    ) earlier WHERE waits ORDER BY has_failed DESC, id LIMIT 1
) ahead ON true
WHERE i.id = ANY($1::int8[]) ORDER BY i.id
