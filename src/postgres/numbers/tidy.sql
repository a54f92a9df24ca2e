-- Batches that no numbering will come back to: a closed writer's, and an idle one's last.
DELETE FROM {schema}.stream_batches WHERE ctid = ANY(ARRAY(
    SELECT _place FROM (SELECT ctid AS _place, ids AS _ids FROM {schema}.stream_batches WHERE numbered_at < now() - interval '1 second') b
    WHERE NOT EXISTS (SELECT FROM {table} t WHERE {position} = ANY(_ids) AND ({pending}) OFFSET 0)
    LIMIT 2000
))
