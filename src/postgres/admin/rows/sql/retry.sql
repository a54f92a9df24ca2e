-- $2 and $3 correct the exchange and the routing key: in the row if it is ours, else in its record.
WITH retried AS (
    UPDATE {schema}.failures
    SET attempts = 0, next_attempt_at = now(),
        exchange = coalesce($2::text, exchange), routing_key = coalesce($3::text, routing_key),
        new_exchange = CASE WHEN {is_adopted} THEN coalesce($2::text, new_exchange) END,
        new_routing_key = CASE WHEN {is_adopted} THEN coalesce($3::text, new_routing_key) END
    WHERE id = ANY($1::int8[]) AND NOT discarded AND (delivered_version IS NULL OR coalesce($2::text, $3::text) IS NULL)
    RETURNING *
), {correction}
SELECT count(*), (SELECT count({schema}.note_change(id, key_hash)) FROM notes) FROM retried
