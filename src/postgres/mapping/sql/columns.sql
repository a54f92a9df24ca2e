-- The columns of the table $1, each with the sequence that fills it and what indexes lead with it.
SELECT a.attname, quote_ident(a.attname), coalesce(nullif(t.typbasetype, 0), t.oid)::regtype::text, a.attnotnull,
       coalesce(pg_get_serial_sequence($1::text, a.attname), (
           SELECT d.refobjid::regclass::text
           FROM pg_attrdef def
           JOIN pg_depend d ON d.classid = 'pg_attrdef'::regclass AND d.objid = def.oid
           JOIN pg_class s ON s.oid = d.refobjid AND s.relkind = 'S'
           WHERE def.adrelid = a.attrelid AND def.adnum = a.attnum LIMIT 1
       )),
       coalesce(bool_or(i.indisunique AND i.indnkeyatts = 1), false), count(i.indexrelid) > 0
FROM pg_attribute a
JOIN pg_type t ON t.oid = a.atttypid
LEFT JOIN pg_index i ON i.indrelid = a.attrelid AND i.indkey[0] = a.attnum AND i.indisvalid AND i.indpred IS NULL
WHERE a.attrelid = to_regclass($1::text) AND a.attnum > 0 AND NOT a.attisdropped
GROUP BY a.attrelid, a.attnum, a.attname, a.attnotnull, t.oid, t.typbasetype
ORDER BY a.attnum
