-- The ids of up to $2 retrying or dead rows after the id $1. A null filter lets all through.
SELECT f.id FROM (
    SELECT * FROM {schema}.failures
    WHERE id > $1::int8 AND NOT discarded
      AND ($3::int8[] IS NULL OR id = ANY($3::int8[]))
      AND ($4::text IS NULL OR key_hash = hashtextextended($4::text, 0))
      AND ($5::text IS NULL OR coalesce(new_exchange, exchange) = $5::text)
      AND ($6::text IS NULL OR coalesce(new_routing_key, routing_key) = $6::text)
      AND ($7::text IS NULL OR reason = $7::text)
      AND ($8::bool IS NULL OR (next_attempt_at IS NULL) = $8::bool)
    ORDER BY id
    OFFSET 0
) f
WHERE EXISTS (
    SELECT FROM {table} t WHERE {position} = f.id AND ({pending}) AND {is_its_record}
-- A row whose key raises an error has no hash.
      AND CASE WHEN $9::text IS NULL THEN true WHEN f.key_hash IS NOT NULL THEN starts_with({ordering_key}, $9::text) END
    OFFSET 0
)
LIMIT $2::int8
