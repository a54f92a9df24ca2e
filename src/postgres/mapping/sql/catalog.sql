-- What the catalogs say of the table $1 and its position's sequence $2.
SELECT relname::text, coalesce(has_sequence_privilege($2::text, 'SELECT, USAGE'), false),
       format('%s.%I', relnamespace::regnamespace, relname), relnamespace::regnamespace::text,
       ARRAY(SELECT i.relname::text FROM pg_index JOIN pg_class i ON i.oid = indexrelid WHERE indrelid = c.oid AND indisvalid),
       ARRAY(SELECT tgname::text FROM pg_trigger
             WHERE tgrelid = c.oid AND tgenabled <> 'D' AND tgqual IS NOT NULL AND (relkind <> 'p' OR tgtype & 1 = 1)),
       relkind = 'p', current_setting('server_encoding') IN ('UTF8', 'SQL_ASCII')
FROM pg_class c WHERE oid = to_regclass($1::text)
