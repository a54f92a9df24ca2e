SELECT count(*) FILTER (WHERE _is_pending), max(_id), string_agg(_place::text, ' ' ORDER BY _id DESC NULLS LAST)
FROM (
    SELECT t.ctid AS _place, {position}::int8 AS _id, ({pending}) AS _is_pending FROM {table} t WHERE {condition} LIMIT {limit}
) t
