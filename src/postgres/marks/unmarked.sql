SELECT {position}::int8, t.xmin FROM {table} t WHERE {position} = ANY($1::int8[]) AND ({pending}) ORDER BY {position}
