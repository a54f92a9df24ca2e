WITH _old AS (DELETE FROM {schema}.failures f WHERE position_column = {old_name} RETURNING f)
INSERT INTO {schema}.failures
SELECT (jsonb_populate_record(f, jsonb_build_object('id', t.{position}, 'position_column', {position_name}))).*
FROM unnest(ARRAY(SELECT f FROM _old)) f JOIN {table} t ON t.{old} = f.id AND {is_its_record}
WHERE t.{position} IS NOT NULL
