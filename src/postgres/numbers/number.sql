-- Commits a batch for each of the writers $2 that is still open on the server $1, and returns those.
-- $3 is each one's first number and $4 what it has settled. Its rows are those of $7 and $8 from the place $5 to $6.
WITH given AS MATERIALIZED (
    SELECT * FROM unnest($2::text[], $3::int8[], $4::int8[], $5::int[], $6::int[]) AS given (writer, first, settled, low, high)
), open AS (
    UPDATE {schema}.stream_writers w
    SET (last, settled) = (SELECT first + high - low, settled FROM given WHERE writer = w.name)
    WHERE name = ANY($2::text[]) AND {server} = $1::int8
    RETURNING *
), numbered AS (
    INSERT INTO {schema}.stream_batches (writer, last, stream, slots, history, ids, versions)
    SELECT writer, last, stream, slots, history, ($7::int8[])[low:high], ($8::xid[])[low:high] FROM given JOIN open ON name = writer
), cleared AS (
-- What was settled before has been deleted, and its dead entries in the index are best not walked over.
    DELETE FROM {schema}.stream_batches WHERE ctid = ANY(ARRAY(
        SELECT batch.ctid FROM open CROSS JOIN LATERAL (
            SELECT b.ctid FROM {schema}.stream_batches b
            WHERE b.writer = open.name AND b.last <= open.settled
              AND b.last > (SELECT settled FROM {schema}.stream_writers WHERE name = open.name)
            OFFSET 0
        ) batch
    ))
)
SELECT ARRAY(SELECT name FROM open),
       {commit_durably}
