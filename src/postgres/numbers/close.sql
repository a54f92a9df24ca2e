-- Closes the writers of the stream $2 that have any of the slots $4, and opens the writer $3. A numbering
-- that is under way has its writer's row locked, so it ends first, and the next statement sees its batch.
WITH closed AS (
    DELETE FROM {schema}.stream_writers WHERE stream = $2::text AND slots & $4::int8 <> 0 AND {server} = $1::int8 RETURNING *
), opened AS (
    INSERT INTO {schema}.stream_writers (name, stream, slots, history)
    SELECT $3::text, $2::text, $4::int8, {schema}.history() WHERE {server} = $1::int8
    RETURNING history
)
SELECT (SELECT bool_or(closed.history <> opened.history) IS TRUE FROM closed),
       ARRAY(SELECT name FROM closed), ARRAY(SELECT last FROM closed), ARRAY(SELECT settled FROM closed),
       {commit_durably}
FROM opened
