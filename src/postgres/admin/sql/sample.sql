-- The first $3 unpublished rows of each span. If the spans leave rows out ($4), each row's key is
-- looked up for an earlier row that holds it, and during a pause ($7) for the exchange of its first row.
-- Routing keys are given only if some destination is shut ($5).
SELECT _span, _id, _key, _state, _delivered IS TRUE,
       date_part('epoch', now()) - date_part('epoch', greatest(_created_at, _available_at)),
       CASE WHEN $4::bool AND _key IS NOT NULL THEN least(
           (SELECT f.id FROM {schema}.failures f
            WHERE f.key_hash = ANY(ARRAY[_key]) AND f.id < _id AND NOT f.discarded AND f.delivered_version IS NULL
            ORDER BY f.key_hash, f.id LIMIT 1),
           {scheduled_head}
       ) END,
       CASE WHEN _state IN ('pending', 'retrying') AND _defect IS NULL THEN ARRAY[
           left(coalesce(_new_exchange, {exchange}, $6::text), 256),
           CASE WHEN $5::bool THEN left(coalesce(_new_routing_key, {routing_key}, ''), 256) ELSE '' END
       ] END,
       CASE WHEN $4::bool AND $7::bool AND _key IS NOT NULL THEN {head_exchange} END
FROM unnest($1::int8[], $2::int8[]) WITH ORDINALITY AS _spans(_low, _high, _span)
CROSS JOIN LATERAL (SELECT * FROM ({candidates}) t LIMIT $3::int8) t
