-- It must not keep its own locks for long while it waits for another's.
SET LOCAL lock_timeout = 200; SET LOCAL enable_seqscan = off; SET LOCAL enable_bitmapscan = off;
WITH _deleted AS (
    DELETE FROM {table} t WHERE t.ctid = ANY({places}::tid[]) AND ({condition}) IS TRUE
    RETURNING {position}::int8 AS _id, ({pending}) AS _was_pending, {key} AS _key
), _records AS (
    DELETE FROM {schema}.failures WHERE id = ANY(ARRAY(SELECT _id FROM _deleted))
), _corrections AS (
    DELETE FROM {schema}.corrections WHERE id = ANY(ARRAY(SELECT _id FROM _deleted))
), _owed AS (
    DELETE FROM {schema}.replay_rows
    WHERE replay = ANY(ARRAY(SELECT number FROM {schema}.replays)) AND id = ANY(ARRAY(SELECT _id FROM _deleted))
    RETURNING replay
), _replays AS (
    UPDATE {schema}.replays r
    SET gone = gone + (SELECT count(*) FROM _owed WHERE replay = r.number), failed_id = NULL, last_error = NULL
    WHERE number = ANY(ARRAY(SELECT replay FROM _owed)) OR failed_id = ANY(ARRAY(SELECT _id FROM _deleted))
), _notes AS (
    SELECT min(_id) AS _id, _key FROM _deleted WHERE _was_pending AND _id IS NOT NULL
    GROUP BY _key, CASE WHEN _key IS NULL THEN _id END
)
SELECT count(*), (SELECT count({schema}.note_change(_id, _key)) FROM _notes) FROM _deleted
