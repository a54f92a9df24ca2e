-- Returns the numbers that closed writers gave out for the stream $2 and the slots $4, each with whether its row
-- can be sent as it was. It strikes out for good those whose rows are gone or delivered, all of another history,
-- and those of each of the writers $5 from its number in $6 on.
WITH _batches AS MATERIALIZED (
    SELECT writer, last, ids, versions,
           CASE WHEN history <> (SELECT {schema}.history()) THEN 0
                ELSE (SELECT min(first) FROM unnest($5::text[], $6::int8[]) AS cut (name, first) WHERE name = writer) END AS cut_at
    FROM {schema}.stream_batches WHERE stream = $2::text AND slots & $4::int8 <> 0 AND {server} = $1::int8
), _rows AS MATERIALIZED (
    SELECT _id, _version, _state <> 'dead' AND _due_at > clock_timestamp() IS NOT TRUE AS _is_due
    FROM ({candidates}) t WHERE _state <> 'discarded' AND _delivered IS NOT TRUE
), _numbers AS MATERIALIZED (
    SELECT writer, last, number, id, version, _is_due AND _version = version AS is_sound,
           _id IS NOT NULL AND number >= cut_at IS NOT TRUE AS is_kept
    FROM _batches CROSS JOIN LATERAL (
        SELECT id, version, last - cardinality(ids) + place AS number FROM unnest(ids, versions) WITH ORDINALITY AS entry (id, version, place)
    ) entry
    LEFT JOIN _rows ON _id = id
), _rewritten AS MATERIALIZED (
    SELECT writer, last, array_agg(CASE WHEN is_kept THEN id END ORDER BY number) AS ids, bool_or(is_kept) AS has_any
    FROM _numbers GROUP BY writer, last
), _updated AS (
    UPDATE {schema}.stream_batches b SET ids = r.ids FROM _rewritten r WHERE (b.writer, b.last) = (r.writer, r.last) AND has_any
), _deleted AS (
    DELETE FROM {schema}.stream_batches b USING _rewritten r WHERE (b.writer, b.last) = (r.writer, r.last) AND NOT has_any
)
SELECT writer, json_agg(json_build_array(number, id, version::text::int8, is_sound) ORDER BY number)
FROM _numbers WHERE is_kept GROUP BY writer
