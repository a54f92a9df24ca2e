SELECT exchange, routing_key, reason, retrying, dead, all_retrying, all_dead
FROM (
    SELECT *, sum(retrying) OVER () AS all_retrying, sum(dead) OVER () AS all_dead
    FROM (
        SELECT coalesce(new_exchange, exchange) AS exchange, coalesce(new_routing_key, routing_key) AS routing_key, reason,
               count(next_attempt_at) AS retrying, count(*) - count(next_attempt_at) AS dead
        FROM (SELECT * FROM {schema}.failures WHERE NOT discarded LIMIT $1::int8) failures
        GROUP BY 1, 2, 3
    ) groups
) totals
ORDER BY retrying + dead DESC, 1, 2, 3
LIMIT 20
