-- Copies the rows to `discarded`. A table that marks by deleting, or is ours, loses them. Any other
-- keeps them unmarked, and their failure records keep them from being sent.
WITH _chosen AS MATERIALIZED (
    SELECT {position}::int8 AS _id, row_to_json(t.*) AS _original FROM {table} t
    WHERE {position} = ANY(ARRAY(SELECT f.id FROM {schema}.failures f WHERE f.id = ANY($1::int8[]) AND NOT f.discarded))
      AND ({pending})
    FOR UPDATE
), _recorded AS (
    INSERT INTO {schema}.discarded (id, attempts, reason, last_error, original)
    SELECT _id, f.attempts, f.reason, f.last_error, _original
    FROM _chosen CROSS JOIN LATERAL (SELECT * FROM {schema}.failures WHERE id = _id OFFSET 0) f
), {removal}
SELECT count(*) FROM _chosen
