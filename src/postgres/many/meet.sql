-- Renews the member $1 for $5 microseconds, and lists the others that serve the same schemas $3.
WITH expired AS (
    DELETE FROM {schema}.members WHERE id = ANY(ARRAY(
        SELECT id FROM {schema}.members WHERE expires_at < now() - interval '1 minute' AND id <> $1::int8 FOR UPDATE SKIP LOCKED))
), renewed AS (
    INSERT INTO {schema}.members VALUES ($1::int8, $2::text, $3::text[], $4::jsonb, clock_timestamp() + $5::int8 * interval '1 microsecond')
    ON CONFLICT (id) DO UPDATE SET report = excluded.report, expires_at = excluded.expires_at
)
SELECT report::text FROM {schema}.members WHERE id <> $1::int8 AND schemas = $3::text[] AND expires_at > now()
