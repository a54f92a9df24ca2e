-- A page of rows, after a heading that describes the snapshot. Only due rows bring their bodies.
-- $1 the slots, $2 the sorted keys that need no body, $3 the most rows to return, $4 the scan's position.
-- Large rows count outbox_relay.room down, and the page ends with the row that takes it below zero.
-- A window function could not stop the later bodies from being loaded.
{heading}
UNION ALL
(SELECT _id, _key, _version, _standing, date_part('epoch', _due_at), _attempts, _defect, date_part('epoch', _created_at),
        CASE WHEN _body_size > {inline_size} THEN _body_size END,
        CASE WHEN _headers_size > {inline_size} THEN _headers_size END,
        CASE WHEN _body_size <= {inline_size} THEN _json WHEN _json IS NOT NULL THEN '' END,
        CASE WHEN _body_size <= {inline_size} THEN encode(_bytes, 'hex') ELSE '' END,
        CASE WHEN _headers_size <= {inline_size} THEN _headers END,
        {texts}, _priority, _ttl_ms, _partition_key,
        CASE WHEN _standing <> 'due' OR NOT ({is_for_a_stream} OR (SELECT {schema}.flush_log())) THEN NULL
             WHEN _body_size + _headers_size > {small} AND _body_size <= {max_size} AND _headers_size <= {inline_size}
             THEN set_config('outbox_relay.room', (current_setting('outbox_relay.room')::int8 - _body_size - _headers_size)::text, true) END
FROM (
    SELECT t.*,
           CASE WHEN current_setting('outbox_relay.room')::int8 < 0 THEN NULL
                WHEN _discarded OR NOT {is_ours} THEN 'not ours'
                WHEN _delivered THEN 'unmarked'
                WHEN _dead OR _due_at > clock_timestamp() THEN _state
                WHEN _key = ($2::int8[])[width_bucket(_key, $2::int8[])] THEN 'passed'
                WHEN {is_withdrawn} THEN 'withdrawn'
                ELSE 'due'
           END AS _standing
    FROM {source}
    LIMIT $3::int8
) t
LEFT JOIN LATERAL (
    SELECT {payload} AS _json, {payload_bytes} AS _bytes, {headers} AS _headers,
           coalesce(_new_exchange, {exchange}) AS _exchange, coalesce(_new_routing_key, {routing_key}) AS _routing_key, {properties}
    WHERE _standing = 'due' AND _defect IS NULL
    OFFSET 0
) _body ON true
CROSS JOIN LATERAL (
    SELECT coalesce(octet_length(_json), octet_length(_bytes), 0)::int8 AS _body_size,
           coalesce(octet_length(_headers), 0)::int8 AS _headers_size
) _sized
WHERE _standing IS NOT NULL)
