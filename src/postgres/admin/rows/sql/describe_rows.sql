SELECT _id, _state,
       CASE WHEN _defect IS NULL THEN left({message_id}, 1024) END,
       CASE WHEN _defect IS NULL THEN left({ordering_key}, 1024) END,
       coalesce(_new_exchange, _record._exchange), coalesce(_new_routing_key, _record._routing_key),
       coalesce(_attempts, 0), _reason, _record._last_error,
       date_part('epoch', _record._failed_at), date_part('epoch', _due_at)
FROM ({candidates}) t
LEFT JOIN LATERAL (
    SELECT f.exchange AS _exchange, f.routing_key AS _routing_key, f.last_error AS _last_error, f.failed_at AS _failed_at
    FROM {schema}.failures f WHERE f.id = _id AND _attempts IS NOT NULL OFFSET 0
) _record ON true
