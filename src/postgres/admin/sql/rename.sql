-- Has the relay's functions and wake-up triggers use the new name of their schema, for its tables, channel and locks.
DO $$
DECLARE
    definition text;
BEGIN
    FOR definition IN
        SELECT pg_get_functiondef(oid) FROM pg_proc WHERE pronamespace = '"{new}"'::regnamespace AND proname = ANY({functions})
        UNION ALL
        SELECT 'CREATE OR REPLACE' || substr(pg_get_triggerdef(t.oid), 7) FROM pg_trigger t JOIN pg_class c ON c.oid = tgrelid
        WHERE tgfoid = '"{new}".wake_relay'::regproc AND tgname = 'outbox_wake_relay' AND tgparentid = 0 AND tgenabled = 'O'
          AND pg_has_role(relowner, 'USAGE')
    LOOP
        EXECUTE regexp_replace(replace(definition, '"{old}".', '"{new}".'),
                               '(hashtextextended|pg_notify)[(]''{old}''', E'\\1(''{new}''', 'g');
    END LOOP;
END $$;
