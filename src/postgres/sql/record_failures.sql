INSERT INTO {schema}.failures AS old
    (id, stamp, key_hash, attempts, next_attempt_at, caution, reason, last_error, exchange, routing_key)
SELECT id, stamp, key, attempts, to_timestamp(next_attempt_at / 1e6), caution, reason, error, exchange, routing_key
FROM json_to_recordset($1::json) AS failure(
    id int8, stamp int8, key int8, attempts int, next_attempt_at int8, caution int2,
    reason text, error text, exchange text, routing_key text
)
ON CONFLICT (id) DO UPDATE SET
    (stamp, key_hash, attempts, next_attempt_at, caution, reason, last_error, exchange, routing_key, failed_at) = (
        excluded.stamp, excluded.key_hash, excluded.attempts, excluded.next_attempt_at, excluded.caution,
        excluded.reason, excluded.last_error, excluded.exchange, excluded.routing_key, now()
    ),
    discarded = old.discarded AND old.stamp = excluded.stamp,
    new_exchange = CASE WHEN old.stamp = excluded.stamp THEN old.new_exchange END,
    new_routing_key = CASE WHEN old.stamp = excluded.stamp THEN old.new_routing_key END
