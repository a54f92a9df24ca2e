-- Has the functions of a schema that was renamed use its new name, for its tables, its channel and its locks.
-- The lock 2 keeps its old key, as the triggers have that in their conditions.
DO $$
DECLARE
    definition text;
BEGIN
    FOR definition IN SELECT pg_get_functiondef(oid) FROM pg_proc WHERE pronamespace = '"{new}"'::regnamespace AND prokind = 'f' LOOP
        EXECUTE regexp_replace(replace(definition, '"{old}".', '"{new}".'),
                               '(hashtextextended|pg_notify)[(]''{old}''(?!, 2[)])', E'\\1(''{new}''', 'g');
    END LOOP;
END $$
