-- Stores the batch $3 of the queue $1, if $2 is its owner and has not stored it before. A row with a known id
-- and a known body is a copy. A discarded row outlives inbox.keep, so nothing conflicts with it.
-- $7 has the digests, and $8 says which rows conflict within the batch.
WITH advanced AS (
    UPDATE {schema}.inbox_queues SET last_batch = $3::int8, bookmark = $4::int8[], fruitless = 0
    WHERE queue = $1::text AND owner = $2::int8 AND last_batch < $3::int8
    RETURNING 1
), inserted AS (
    INSERT INTO {schema}.inbox (
        queue, created_at, digest, payload, payload_bytes, headers, message_id, exchange, routing_key, ordering_key, content_type,
        content_encoding, message_type, correlation_id, reply_to, app_id, user_id, priority, ttl_ms, is_dead, reason, last_error, failed_at
    )
    SELECT $1::text, to_timestamp(created_at), digest, payload::json, payload_bytes, headers::jsonb, message_id, exchange, routing_key,
           ordering_key, content_type, content_encoding, message_type, correlation_id, reply_to, app_id, user_id, priority, ttl_ms,
           is_conflict, CASE WHEN is_conflict THEN 'conflict' END,
           CASE WHEN is_conflict THEN 'an earlier message has this id and another body' END, CASE WHEN is_conflict THEN now() END
    FROM unnest(
        $5::int8[], $6::int8[], $7::int8[], $8::int8[], $9::int8[], $10::bytea[], $11::text[], $12::text[], $13::text[], $14::text[], $15::text[],
        $16::text[], $17::text[], $18::text[], $19::text[], $20::text[], $21::text[], $22::text[], $23::text[]
    ) AS given (
        created_at, priority, digest, conflicts, ttl_ms, payload_bytes, payload, headers, message_id, exchange, routing_key,
        ordering_key, content_type, content_encoding, message_type, correlation_id, reply_to, app_id, user_id
    )
    CROSS JOIN LATERAL (
        SELECT bool_or(known.digest = given.digest) AS is_copy, bool_or(known.discarded_at IS NULL) IS TRUE OR conflicts IS NOT NULL AS is_conflict
        FROM {schema}.inbox known
        WHERE hashtextextended(known.message_id, 0) = hashtextextended(given.message_id, 0) AND known.message_id IS NOT NULL
          AND (known.message_id = given.message_id AND known.queue = $1::text) IS TRUE
    ) earlier
    WHERE is_copy IS NOT TRUE AND EXISTS (SELECT FROM advanced)
    RETURNING 1
)
SELECT EXISTS (SELECT FROM advanced)
       OR EXISTS (SELECT FROM {schema}.inbox_queues WHERE queue = $1::text AND owner = $2::int8 AND last_batch = $3::int8 FOR SHARE),
       (SELECT count(*) FROM inserted),
       {commit_durably}
