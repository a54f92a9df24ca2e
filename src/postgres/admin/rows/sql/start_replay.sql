-- Retention deletes nothing while this lock is held, and then sees the list.
DO 'BEGIN PERFORM pg_advisory_xact_lock(''{schema}.replays''::regclass::oid::integer, 0); END';
WITH _drawn AS MATERIALIZED (
    SELECT nextval('{schema}.replay_numbers') AS _number
), _listed AS (
    INSERT INTO {schema}.replay_rows (replay, id, stamp) SELECT (SELECT _number FROM _drawn), _id, _stamp FROM ({chosen}) t
    RETURNING 1
)
INSERT INTO {schema}.replays (number, to_queue, rows)
SELECT (SELECT _number FROM _drawn), {to_queue}, count(*) FROM _listed HAVING count(*) > 0
RETURNING number, rows
