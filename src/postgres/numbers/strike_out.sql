-- Of the numbers that closed writers gave out for the stream $2 and the slots $4, keeps and returns those that
-- can be sent as they were. The rest are struck out for good: all of the writers $5 or of another history, those
-- whose rows are gone or changed, and those behind a changed row of their key, which must go first.
WITH _batches AS MATERIALIZED (
    SELECT writer, last, ids, versions, history = (SELECT {schema}.history()) AND writer <> ALL($5::text[]) AS is_trusted
    FROM {schema}.stream_batches WHERE stream = $2::text AND slots & $4::int8 <> 0 AND {server} = $1::int8
), _rows AS MATERIALIZED (
    SELECT _id, _key, _version, _state <> 'dead' AND _due_at > clock_timestamp() IS NOT TRUE AND NOT {is_withdrawn} AS _is_due
    FROM ({candidates}) t WHERE _state <> 'discarded' AND _delivered IS NOT TRUE
), _numbers AS (
    SELECT writer, last, last - cardinality(ids) + place AS number, id, version, _key,
           is_trusted AND _is_due AND _version = version AS is_sound
    FROM _batches CROSS JOIN LATERAL unnest(ids, versions) WITH ORDINALITY AS entry (id, version, place)
    LEFT JOIN _rows ON _id = id
), _judged AS MATERIALIZED (
    SELECT *, is_sound AND (_key IS NULL OR bool_and(is_sound) OVER (PARTITION BY writer, _key ORDER BY number)) AS is_kept
    FROM _numbers
), _rewritten AS MATERIALIZED (
    SELECT writer, last, array_agg(CASE WHEN is_kept THEN id END ORDER BY number) AS ids, bool_or(is_kept) IS TRUE AS has_any
    FROM _judged GROUP BY writer, last
), _updated AS (
    UPDATE {schema}.stream_batches b SET ids = r.ids FROM _rewritten r WHERE (b.writer, b.last) = (r.writer, r.last) AND has_any
), _deleted AS (
    DELETE FROM {schema}.stream_batches b USING _rewritten r WHERE (b.writer, b.last) = (r.writer, r.last) AND NOT has_any
)
SELECT writer, array_agg(number ORDER BY number), array_agg(id ORDER BY number), array_agg(version::text::int8 ORDER BY number)
FROM _judged WHERE is_kept GROUP BY writer
