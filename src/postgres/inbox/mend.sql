-- Retries the failed rows $1, or discards them if $2. A retry leaves alone a row that a worker has claimed.
-- A discard takes it away, as that worker's inbox_done then raises.
WITH chosen AS MATERIALIZED (
    SELECT id, queue, lane FROM {schema}.inbox
    WHERE id = ANY($1::int8[])
      AND (reason IS NOT NULL AND processed_at IS NULL AND ($2::bool OR claimed_with IS NULL OR available_at <= now())) IS TRUE
    FOR UPDATE SKIP LOCKED
), mended AS (
    UPDATE {schema}.inbox
    SET is_dead = false, available_at = NULL, claimed_with = NULL, attempts = CASE WHEN $2::bool THEN attempts ELSE 0 END,
        processed_at = CASE WHEN $2::bool THEN now() END, discarded_at = CASE WHEN $2::bool THEN now() END
    WHERE id = ANY(ARRAY(SELECT id FROM chosen))
), turns AS (
    INSERT INTO {schema}.inbox_turns (queue, lane, from_id) SELECT queue, lane, id FROM chosen
)
SELECT count(*) FROM chosen
