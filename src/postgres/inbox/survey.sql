-- Each queue, or only $1, as JSON. The oldest $2 unprocessed rows stand for the rest, but failed ones are counted.
SELECT to_json(report)::text FROM (
    SELECT q.queue, CASE WHEN expires_at > now() THEN owner_name END AS taken_by, is_taking AND expires_at > now() AS is_taking,
           CASE WHEN expires_at > now() THEN problem END AS problem, is_paused, pause,
           backlog - retrying - dead - held AS pending, retrying, held, dead, backlog > $2::int8 AS is_estimated, oldest_age_seconds
    FROM {schema}.inbox_queues q
    CROSS JOIN LATERAL (SELECT count(*) AS backlog FROM {schema}.inbox WHERE queue = q.queue AND processed_at IS NULL) all_rows
    CROSS JOIN LATERAL (
        SELECT count(*) FILTER (WHERE NOT is_dead) AS retrying, count(*) FILTER (WHERE is_dead) AS dead
        FROM (SELECT queue, is_dead FROM {schema}.inbox WHERE reason IS NOT NULL AND processed_at IS NULL OFFSET 0) failed
        WHERE queue = q.queue
    ) failed
    CROSS JOIN LATERAL (
        SELECT least(count(*) FILTER (WHERE is_held) * backlog / greatest(count(*), 1), backlog - retrying - dead) AS held,
               date_part('epoch', now() - min(received_at) FILTER (WHERE NOT (is_held OR is_dead))) AS oldest_age_seconds
        FROM (
            SELECT received_at, is_dead,
                   reason IS NULL AND lane IS NOT NULL AND bool_or(reason IS NOT NULL) OVER (PARTITION BY lane ORDER BY id) AS is_held
            FROM (SELECT id, lane, reason, is_dead, received_at FROM {schema}.inbox
                  WHERE queue = q.queue AND processed_at IS NULL ORDER BY id LIMIT $2::int8) oldest
        ) sample
    ) sample
    WHERE q.queue = $1::text IS NOT FALSE
    ORDER BY q.queue
) report
