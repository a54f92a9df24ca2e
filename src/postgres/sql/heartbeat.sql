-- The epoch changes whenever what a relay has read may no longer be true: on an operator's
-- command, a failover, a TRUNCATE or a restarted sequence.
SELECT id, name, partitions, ready, slots, date_part('epoch', expires_at - clock_timestamp()),
       CASE WHEN id = $1::int8 THEN (
           SELECT concat_ws(' ', revision, pg_postmaster_start_time(), {generation})
           FROM {schema}.control
       ) END,
       date_part('epoch', since)
FROM {schema}.heartbeat($1::int8, $2::text, $3::int, $4::bool, $5::int8, $6::int8 * interval '1 microsecond')
