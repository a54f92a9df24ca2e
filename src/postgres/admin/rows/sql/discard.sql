-- Copies those of the rows $1 that have been dead since the time $2 to `discarded`. A table that marks by
-- deleting, or is ours, loses them. Any other keeps them unmarked, and their records keep them from being sent.
WITH _dead AS MATERIALIZED (
    SELECT * FROM {schema}.failures
    WHERE id = ANY($1::int8[]) AND NOT discarded AND next_attempt_at IS NULL AND failed_at <= $2::timestamptz
    FOR UPDATE
), _chosen AS MATERIALIZED (
    SELECT f.id AS _id, f.key_hash AS _key, f.attempts, f.reason, f.last_error, _original
    FROM _dead f CROSS JOIN LATERAL (
        SELECT row_to_json(t.*) AS _original FROM {table} t
        WHERE {position} = f.id AND ({pending}) AND {is_its_record}
        FOR UPDATE
    ) _row
), _recorded AS (
    INSERT INTO {schema}.discarded (id, attempts, reason, last_error, original)
    SELECT _id, attempts, reason, last_error, _original FROM _chosen
), {removal}
SELECT count(*), count(CASE WHEN _key IS NOT NULL THEN {schema}.note_change(_id, _key) END) FROM _chosen
