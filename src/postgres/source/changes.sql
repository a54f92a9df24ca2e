-- Takes up to $2 notes about rows of the slots $1.
DELETE FROM {schema}.changes WHERE ctid = ANY(ARRAY(
    SELECT ctid FROM (SELECT ctid, id AS _id, key_hash AS _key FROM {schema}.changes) notes WHERE {is_ours} LIMIT $2::int8
))
RETURNING id, key_hash
