-- A large body in pieces, so that the relay never holds it in hex. $1 to $3 are the row's ticket.
-- The `||` has a stored value unpacked once, and not for each piece.
SELECT encode(substring(_body FROM _start FOR 1048576), 'hex')
FROM (
    SELECT coalesce(convert_to({payload}, 'UTF8'), {payload_bytes} || ''::bytea) AS _body
    FROM {table} t
    WHERE {position} = $1::int8 AND ({pending}) AND t.xmin = $2::xid AND {server} = $3::int8
    OFFSET 0
) t
CROSS JOIN LATERAL generate_series(1, octet_length(_body), 1048576) _start
