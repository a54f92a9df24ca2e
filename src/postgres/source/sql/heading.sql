-- A page's first row, which describes its snapshot. $4 is the scan's position.
SELECT NULL::int8, NULL::int8, (SELECT t.xmin FROM {table} t WHERE {position} = $4::int8 AND ({pending}) LIMIT 1),
       CASE WHEN NOT pg_is_in_recovery() THEN concat_ws(' ', {server}, {files}, {drawn}, pg_current_snapshot()) END,
       date_part('epoch', clock_timestamp()),
       NULL::int, NULL::text, NULL::float8, NULL::int8, NULL::int8, NULL, NULL, NULL, NULL, NULL,
       NULL, NULL, NULL, NULL, NULL, NULL, NULL::int8, NULL::int8, NULL, NULL
