-- What page.sql gives for a scan of all slots if each row is small, due, untouched and newer than every
-- failure, at half of the cost. A row that is anything else has no standing, and voids the page.
{heading}
UNION ALL
(SELECT _id, _key, _version,
        CASE WHEN _is_plain AND coalesce(octet_length(_json), octet_length(_bytes)) + coalesce(octet_length(_headers), 0) <= {small}
             THEN 'due' END,
        _due_at, NULL, NULL, _created_at, NULL, NULL,
        CASE WHEN octet_length(_json) <= {small} THEN _json END,
        CASE WHEN octet_length(_bytes) <= {small} THEN encode(_bytes, 'hex') END,
        CASE WHEN octet_length(_headers) <= {small} THEN _headers END,
        {texts}, _priority, _ttl_ms, _partition_key,
        CASE WHEN {is_for_a_stream} OR (SELECT {schema}.flush_log()) THEN NULL::text END
FROM unnest($5::int8[], $6::int8[]) AS _spans(_low, _high)
CROSS JOIN LATERAL (
    SELECT {position}::int8 AS _id, {key_hash} AS _key, t.xmin AS _version,
           date_part('epoch', {available_at}) AS _due_at, date_part('epoch', {created_at}) AS _created_at,
           t.xmax = '0' AND {available_at} > now() IS NOT TRUE AND {is_stored_small}
               AND {position} <= (SELECT max(id) FROM {schema}.failures) IS NOT TRUE AS _is_plain,
           CASE WHEN {is_stored_small} THEN {payload} END AS _json, CASE WHEN {is_stored_small} THEN {payload_bytes} END AS _bytes,
           CASE WHEN {is_stored_small} THEN {headers} END AS _headers,
           {exchange} AS _exchange, {routing_key} AS _routing_key, {properties}
    FROM {table} t
    WHERE ({pending}) AND {position} BETWEEN _low AND _high AND $1::int8 = -1 AND cardinality($2::int8[]) = 0
    ORDER BY {position}
    OFFSET 0
) t
LIMIT $3::int8)
