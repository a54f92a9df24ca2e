-- The unpublished rows that meet a condition, with their failure records and their states.
-- Our own names start with an underscore, since the user's expressions share their scope.
-- OFFSET 0 keeps the planner from reshaping a query whatever the statistics say.
SELECT t.*, _failure.*, {key} AS _key, {available_at} AS _available_at, {created_at} AS _created_at,
       greatest(_next_attempt_at, {available_at}) AS _due_at,
       CASE WHEN _discarded THEN 'discarded'
            ELSE {schema}.row_state(_attempts IS NOT NULL, _next_attempt_at, {available_at}) END AS _state
FROM (
    SELECT t.*, {position}::int8 AS _id, t.xmin AS _version, t.xmax AS _toucher, {defect} AS _defect
    FROM {table} t
    WHERE ({pending}) AND {condition}
    ORDER BY {order}
    OFFSET 0
) t
LEFT JOIN LATERAL (
    SELECT f.attempts AS _attempts, f.next_attempt_at AS _next_attempt_at, f.next_attempt_at IS NULL AS _dead,
           f.key_hash AS _failed_key, f.reason AS _reason, f.discarded AS _discarded,
           f.delivered_version IS NOT NULL AS _delivered,
           f.new_exchange AS _new_exchange, f.new_routing_key AS _new_routing_key
    FROM {schema}.failures f
-- Most rows are newer than every failure, and are spared the lookup.
    WHERE _id <= (SELECT max(id) FROM {schema}.failures) AND f.id = _id AND {is_its_record}
      AND coalesce(f.delivered_version = _version::text::int8, true)
    OFFSET 0
) _failure ON true
OFFSET 0
