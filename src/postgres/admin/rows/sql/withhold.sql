-- Makes the rows $1 dead, so that no relay reads them as due from now on.
UPDATE {schema}.failures SET next_attempt_at = NULL, failed_at = now()
WHERE id = ANY($1::int8[]) AND next_attempt_at IS NOT NULL AND delivered_version IS NULL
