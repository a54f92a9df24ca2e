-- Records the failures $1 whose rows still match their tickets on the server $2, and returns their ids.
-- A dead row stays so: a command may have made it dead while this attempt was under way.
WITH _recorded AS (
    INSERT INTO {schema}.failures AS old (
        id, stamp, identity, position_column, key_hash, attempts, next_attempt_at, reason, last_error,
        exchange, routing_key, delivered_version
    )
    SELECT _id, _stamp, _identity, {position_name}, _key, _attempts, to_timestamp(_next_attempt_at / 1e6), _reason, _error,
           _row._exchange, _row._routing_key, CASE WHEN _reason = 'unmarked' THEN _version::int8 END
    FROM json_to_recordset($1::json) AS _failure(
        _id int8, _version text, _key int8, _attempts int, _next_attempt_at int8, _reason text, _error text,
        _exchange text, _routing_key text
    )
    CROSS JOIN LATERAL (
        SELECT {stamp} AS _stamp, {identity} AS _identity,
               coalesce(_exchange, left({exchange}, 255), $3::text) AS _exchange,
               coalesce(_routing_key, left({routing_key}, 255), '') AS _routing_key
        FROM {table} t
        WHERE {position} = _id AND ({pending}) AND t.xmin = _version::xid AND {server} = $2::int8
        OFFSET 0
    ) _row
    ON CONFLICT (id) DO UPDATE SET
        (stamp, identity, position_column, key_hash, attempts, next_attempt_at, reason, last_error, exchange,
         routing_key, delivered_version, failed_at, discarded) = (
            excluded.stamp, excluded.identity, excluded.position_column, excluded.key_hash, excluded.attempts,
            excluded.next_attempt_at, excluded.reason, excluded.last_error, excluded.exchange,
            excluded.routing_key, excluded.delivered_version, now(), false
        ),
        new_exchange = CASE WHEN {is_same} THEN old.new_exchange END,
        new_routing_key = CASE WHEN {is_same} THEN old.new_routing_key END
    WHERE old.next_attempt_at IS NOT NULL OR NOT {is_same} OR (excluded.delivered_version IS NOT NULL AND NOT old.discarded)
    RETURNING id
)
SELECT {server}, ARRAY(SELECT id FROM _recorded ORDER BY id),
       {commit_durably}
