-- What `doctor` asks about the server and the table $1.
SELECT current_setting('server_version_num')::int AS version, current_setting('server_version') AS version_name,
       pg_is_in_recovery() AS is_standby,
       coalesce((SELECT ssl FROM pg_stat_ssl WHERE pid = pg_backend_pid()), false) AS uses_tls,
       quote_ident(current_user) AS role,
       coalesce(row_security_active(to_regclass($1::text)), false) AS hides_rows,
       (SELECT date_part('epoch', now() - min(xact_start)) FROM pg_stat_activity
        WHERE datname = current_database() AND backend_type = 'client backend'
          AND (backend_xmin IS NOT NULL OR backend_xid IS NOT NULL)) AS oldest_transaction_seconds,
       coalesce(s.n_live_tup, 0) AS live_rows, coalesce(s.n_dead_tup, 0) AS dead_tuples,
       coalesce(s.n_tup_del, 0) AS deleted_rows, coalesce(s.n_tup_upd, 0) AS updated_rows
FROM (SELECT) once
LEFT JOIN pg_stat_all_tables s ON s.relid = to_regclass($1::text)
