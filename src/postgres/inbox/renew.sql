-- Gives the queue $1 to the owner $2 for $4 microseconds, if it is free or theirs. $7 is a new count of fruitless
-- subscriptions, which must outlive a crash. The rest are the retry settings.
INSERT INTO {schema}.inbox_queues AS old (queue, owner, owner_name, expires_at, problem, max_attempts, initial_backoff, max_backoff)
VALUES ($1::text, $2::int8, $3::text, clock_timestamp() + $4::int8 * interval '1 microsecond', $6::text,
        $8::int, $9::int8 * interval '1 microsecond', $10::int8 * interval '1 microsecond')
ON CONFLICT (queue) DO UPDATE SET
    (owner, owner_name, expires_at, problem, max_attempts, initial_backoff, max_backoff) = (
        excluded.owner, excluded.owner_name, excluded.expires_at, excluded.problem,
        excluded.max_attempts, excluded.initial_backoff, excluded.max_backoff),
    is_taking = $5::bool, fruitless = coalesce($7::int, old.fruitless)
WHERE old.owner = excluded.owner OR old.expires_at <= clock_timestamp()
RETURNING is_paused, last_batch, bookmark, fruitless,
          CASE WHEN $7::int IS NULL THEN set_config('synchronous_commit', 'off', true)
               ELSE {commit_durably} END
