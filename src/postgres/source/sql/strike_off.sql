-- Takes the rows $3 off the replay $1 on the server $2, as sent ($4) or as gone. $5 is a row that failed with
-- the error $6. The error that is shown stays until its row has gone.
WITH struck AS (
    DELETE FROM {schema}.replay_rows WHERE replay = $1::int8 AND id = ANY($3::int8[]) AND {server} = $2::int8 RETURNING id
), counted AS (
    UPDATE {schema}.replays
    SET sent = sent + (SELECT count(*) FROM struck WHERE $4::bool),
        gone = gone + (SELECT count(*) FROM struck WHERE NOT $4::bool),
        failed_id = coalesce($5::int8, CASE WHEN failed_id <> ALL($3::int8[]) THEN failed_id END),
        last_error = coalesce($6::text, CASE WHEN failed_id <> ALL($3::int8[]) THEN last_error END)
    WHERE number = $1::int8 AND {server} = $2::int8
)
SELECT {server}, {commit_durably}
