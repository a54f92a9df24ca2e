SELECT {position}::int8 FROM {table} t
WHERE {position} = ANY($1::int8[]) AND ({pending})
  AND {stamp} = ($2::int8[])[width_bucket({position}::int8, $1::int8[])]
