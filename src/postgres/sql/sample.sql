-- The first $3 unpublished rows of each span. If the spans leave rows out ($4), each row's key is
-- looked up for an earlier row that holds it.
SELECT _span, _id, _key,
       CASE WHEN _discarded THEN 'discarded' WHEN _dead THEN 'dead' WHEN _attempts IS NOT NULL THEN 'retrying'
            WHEN _available_at > now() THEN 'scheduled' ELSE 'pending' END,
       date_part('epoch', now()) - date_part('epoch', greatest(_created_at, _available_at)),
       CASE WHEN $4::bool AND _key IS NOT NULL THEN least(
           (SELECT f.id FROM {schema}.failures f
            WHERE f.key_hash = ANY(ARRAY[_key]) AND f.id < _id AND NOT f.discarded ORDER BY f.key_hash, f.id LIMIT 1),
           {scheduled_head}
       ) END
FROM unnest($1::int8[], $2::int8[]) WITH ORDINALITY AS _spans(_low, _high, _span)
CROSS JOIN LATERAL (SELECT * FROM ({candidates}) t LIMIT $3::int8) t
